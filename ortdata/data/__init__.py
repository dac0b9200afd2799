"""Nested containers of arrays, and a lazy pipeline from files to batches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ortdata._migrations.dataset import PIPELINE_NAMES, supply_old_names
from ortdata.data._caching.stages import DiskCache
from ortdata.data._container import Container
from ortdata.data._dataset import Dataset, stage_of
from ortdata.data._sources.hdf5 import read_hdf5
from ortdata.data._sources.image_folders import image_files, labelled_images, read_images
from ortdata.data._sources.images import as_array, rgb_image
from ortdata.data._sources.sequences import read_sequences
from ortdata.data._splits import Splits, check_held_out, interleave
from ortdata.data._stage import next_chunk_size
from ortdata.data._trees import Column, take_column

if TYPE_CHECKING:
    from ortdata.data._tables import *  # noqa: F403

__all__ = [  # noqa: F405
    "Container",
    "Dataset",
    "Splits",
    "interleave",
    "read_csv",
    "read_hdf5",
    "read_images",
    "read_parquet",
    "read_sequences",
    "read_table",
]

supply_old_names(PIPELINE_NAMES)


def __getattr__(name: str) -> Any:
    # The readers of tables load on first use, so that a trainer or a worker does not pay for Arrow.
    if name[0] != "_" and hasattr(tables := import_module(f"{__name__}._tables"), name):
        return getattr(tables, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
