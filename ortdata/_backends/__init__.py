"""The back ends. Each has its passes, a place for the state, and a way to run a block of steps."""

from ortdata._backends.base import Backend
from ortdata._backends.compilation import CompileOptions
from ortdata._backends.cuda.backend import CudaBackend
from ortdata._backends.cuda.passes import CUDA, NATIVE_CUDA
from ortdata._backends.cuda.placement import warn_of_cpu
from ortdata._backends.native.backend import NativeBackend
from ortdata._backends.native.commit import BOUNDS, COUNTERS
from ortdata._backends.native.library import Library, check_kernels, choose_library
from ortdata._backends.native.lowering import NATIVE, STARTS
from ortdata._backends.native.trace import peak
from ortdata._backends.portable.backend import PortableBackend
from ortdata._backends.portable.passes import PORTABLE
from ortdata._backends.profiler import Call, Profiler
from ortdata._backends.program import GraphFunction
from ortdata._backends.serializing import serialize
from ortdata._backends.state import State
