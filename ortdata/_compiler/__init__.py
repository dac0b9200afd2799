"""Turns a finished graph into the model that one target runs."""

from ortdata._compiler.cuda.selection import has_fixed_shapes
from ortdata._compiler.draft import InPlace, Options
from ortdata._compiler.native.commit import BOUNDS, COUNTERS
from ortdata._compiler.native.lowering import STARTS
from ortdata._compiler.serializing import Serialized, serialize
from ortdata._compiler.targets import CUDA, NATIVE, NATIVE_CUDA, STANDARD_CPU

__all__ = [
    "BOUNDS",
    "COUNTERS",
    "CUDA",
    "NATIVE",
    "NATIVE_CUDA",
    "STANDARD_CPU",
    "STARTS",
    "InPlace",
    "Options",
    "Serialized",
    "has_fixed_shapes",
    "serialize",
]
