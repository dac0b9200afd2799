"""Turns a finished graph into the model that one target runs."""

from ortdata._compiler.capturable import make_capturable
from ortdata._compiler.serializing import Serialized, serialize
from ortdata._compiler.tiling import tiled

__all__ = ["Serialized", "make_capturable", "serialize", "tiled"]
