"""What only a GPU needs: its start, its faults, turns for threads, and kernels."""

from ortdata._runtime.cuda.driver import capability, load_kernels, make_current
from ortdata._runtime.cuda.faults import RUNTIME_ERRORS, DeviceError
from ortdata._runtime.cuda.gate import alone, thread_serial, using
from ortdata._runtime.cuda.nvrtc import require_nvrtc
from ortdata._runtime.cuda.startup import CUDA_PROVIDER, start
