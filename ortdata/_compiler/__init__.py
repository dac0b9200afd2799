"""Turns a finished graph into the model that one target runs."""

from ortdata._compiler.capturable import make_capturable
from ortdata._compiler.draft import InPlace, Options
from ortdata._compiler.native.commit import BOUNDS, COUNTERS
from ortdata._compiler.native.lowering import STARTS
from ortdata._compiler.serializing import Serialized, serialize
from ortdata._compiler.targets import CUDA, NATIVE, STANDARD_CPU

__all__ = [
    "BOUNDS",
    "COUNTERS",
    "CUDA",
    "NATIVE",
    "STANDARD_CPU",
    "STARTS",
    "InPlace",
    "Options",
    "Serialized",
    "make_capturable",
    "serialize",
]
