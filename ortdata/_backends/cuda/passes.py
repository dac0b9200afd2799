"""The passes for a GPU."""

from ortdata._backends.cuda.lowering import lower_to_launches
from ortdata._backends.cuda.substitutes import expand_in_order, substitute
from ortdata._backends.draft import Target
from ortdata._backends.portable.fuse import fuse_gemms
from ortdata._backends.portable.matmul_fusion import fuse_matmuls
from ortdata._backends.portable.passes import on_nodes

# Standard operators that the CUDA provider runs exactly, and can capture.
CUDA: Target = (substitute, expand_in_order, on_nodes(fuse_gemms), on_nodes(fuse_matmuls))
# Our own kernels, for a graph with fixed shapes.
NATIVE_CUDA: Target = (substitute, lower_to_launches)
