"""The passes for a GPU."""

from ortdata._backends.compilation import Pipeline
from ortdata._backends.cuda.lowering import lower_to_launches
from ortdata._backends.cuda.strided_matmul import read_operands_in_place
from ortdata._backends.cuda.substitutes import substitute
from ortdata._backends.portable.passes import fuse_for_runtime

# Standard operators that the CUDA provider runs exactly, and can capture.
CUDA: Pipeline = (substitute, read_operands_in_place, fuse_for_runtime)
# Our own kernels, for a graph with fixed shapes.
NATIVE_CUDA: Pipeline = (substitute, lower_to_launches)
