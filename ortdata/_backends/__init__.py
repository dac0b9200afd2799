"""Turns a finished graph into the model that one back end runs."""

from ortdata._backends.cuda.passes import CUDA, NATIVE_CUDA
from ortdata._backends.cuda.placement import can_share_arena, warn_of_cpu
from ortdata._backends.cuda.selection import has_fixed_shapes
from ortdata._backends.draft import InPlace, Options
from ortdata._backends.native.commit import BOUNDS, COUNTERS
from ortdata._backends.native.library import Library, check_kernels, choose_library, cuda_headers
from ortdata._backends.native.lowering import NATIVE, STARTS
from ortdata._backends.portable.passes import PORTABLE, STANDARD_CPU
from ortdata._backends.serializing import Serialized, serialize

__all__ = [
    "BOUNDS",
    "COUNTERS",
    "CUDA",
    "NATIVE",
    "NATIVE_CUDA",
    "PORTABLE",
    "STANDARD_CPU",
    "STARTS",
    "InPlace",
    "Library",
    "Options",
    "Serialized",
    "can_share_arena",
    "check_kernels",
    "choose_library",
    "cuda_headers",
    "has_fixed_shapes",
    "serialize",
    "warn_of_cpu",
]
