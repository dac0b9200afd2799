"""Turns a finished graph into the model that one back end runs."""

from ortdata._backends.cuda.selection import has_fixed_shapes
from ortdata._backends.draft import InPlace, Options
from ortdata._backends.native.commit import BOUNDS, COUNTERS
from ortdata._backends.native.library import Library, check_kernels, choose_library, cuda_headers
from ortdata._backends.native.lowering import STARTS
from ortdata._backends.serializing import Serialized, serialize
from ortdata._backends.targets import CUDA, NATIVE, NATIVE_CUDA, STANDARD_CPU

__all__ = [
    "BOUNDS",
    "COUNTERS",
    "CUDA",
    "NATIVE",
    "NATIVE_CUDA",
    "STANDARD_CPU",
    "STARTS",
    "InPlace",
    "Library",
    "Options",
    "Serialized",
    "check_kernels",
    "choose_library",
    "cuda_headers",
    "has_fixed_shapes",
    "serialize",
]
