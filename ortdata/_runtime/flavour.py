"""Imports onnxruntime, after making sure that its installation is sound."""

import os
from collections import defaultdict
from importlib import metadata

_FLAVOURS = (
    "onnxruntime",
    "onnxruntime-directml",
    "onnxruntime-gpu",
    "onnxruntime-openvino",
    "onnxruntime-training",
    "onnxruntime-training-cpu",
)


def _refuse_overlapping_flavours() -> None:
    # pip installs one flavour over another without complaint, and leaves a mix of their files.
    by_folder = defaultdict(list)
    for flavour in _FLAVOURS:
        for distribution in metadata.distributions(name=flavour):
            by_folder[str(distribution.locate_file(""))].append(flavour)
    for folder, found in by_folder.items():
        if len(names := sorted(set(found))) > 1:
            raise ImportError(
                f"{' and '.join(names)} are installed over each other in {folder}, and share "
                f"their files. Run `pip uninstall -y {' '.join(names)}`, then install just one."
            )


_refuse_overlapping_flavours()
try:
    import onnxruntime as ort
    from onnxruntime.capi import _pybind_state as capi
except ImportError as error:
    raise ImportError(
        f"ONNX Runtime does not import ({error}). Removing one of two flavours breaks the other: "
        "run `pip install --force-reinstall onnxruntime`, or the same for the flavour you use."
    ) from error

# `import ortdata` has set the variable, which not every build of the runtime reads.
if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
    ort.disable_telemetry_events()

__all__ = ["capi", "ort"]
