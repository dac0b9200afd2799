"""Picks the ONNX Runtime flavour. Everything else is in pyproject.toml.

The flavours share one import name, so an extra cannot swap one for another.
"""

import os

from setuptools import setup

RUNTIMES = {
    "onnxruntime": "onnxruntime>=1.19.2",
    "onnxruntime-gpu": "onnxruntime-gpu[cuda,cudnn]>=1.32",
    "onnxruntime-training-cpu": "onnxruntime-training-cpu==1.19.2",
}

flavour = os.environ.get("ORTDATA_RUNTIME") or "onnxruntime"
if flavour not in RUNTIMES:
    raise SystemExit(f"ORTDATA_RUNTIME is {flavour!r}, but must be one of: {', '.join(RUNTIMES)}.")

# `make test-training` runs the tests on exactly these floors, and on those of the extras.
setup(
    install_requires=[
        RUNTIMES[flavour],
        "cloudpickle>=3",
        "filelock>=3.12",
        "numpy>=2.0",
        "onnx>=1.21",
        "optree>=0.13",
        "pandas>=2.2.2",
        "pyarrow>=21",
        "safetensors>=0.4",
        "scikit-learn>=1.7",
        "scipy>=1.13",
        "tqdm>=4.66",
    ]
)
