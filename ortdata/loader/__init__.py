"""Batches of arrays, handed to ONNX Runtime with no copy."""

from ortdata.loader._blocks import Block, HostStorage, row_bytes
from ortdata.loader._device import DEVICE_BLOCK_BYTES
from ortdata.loader._files import MappedFiles
from ortdata.loader._ingest import Rows, check_sparse, ingest, is_sparse, unmasked
from ortdata.loader._loader import OrtDataLoader
from ortdata.loader._order import Batching, BatchRange, check_integer, check_seed, permutation
from ortdata.loader._position import DataPosition
from ortdata.loader._share import TemporaryFolder

__all__ = ["OrtDataLoader"]
