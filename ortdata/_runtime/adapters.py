"""ONNX Runtime's file format for adapters."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ortdata._runtime.flavour import ort


def write_adapter(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    # An OrtValue does not keep its array alive.
    held = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    adapter = _adapter_format()()
    adapter.set_parameters({name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in held.items()})
    adapter.export_adapter(str(path))


def read_adapter(path: Path) -> dict[str, np.ndarray]:
    adapter = _adapter_format().read_adapter(str(path))
    # The values are views of the adapter's memory.
    return {name: value.numpy().copy() for name, value in adapter.get_parameters().items()}


def _adapter_format() -> Any:
    if not hasattr(ort, "AdapterFormat"):
        raise ValueError(
            f"An .onnx_adapter needs onnxruntime 1.20 or later, but this is {ort.__version__}. "
            "Use a .safetensors adapter, or the whole model."
        )
    return ort.AdapterFormat
