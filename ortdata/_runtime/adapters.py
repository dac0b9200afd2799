"""ONNX Runtime's file format for adapters."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ortdata._runtime.flavour import ort


def write_adapter(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    if not hasattr(ort, "AdapterFormat"):
        raise ValueError(
            f"An .onnx_adapter needs onnxruntime 1.20 or later, but this is {ort.__version__}. "
            "Save a .safetensors adapter, or the whole model."
        )
    # An OrtValue does not keep its array alive.
    held = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    adapter = ort.AdapterFormat()
    adapter.set_parameters({name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in held.items()})
    adapter.export_adapter(str(path))
