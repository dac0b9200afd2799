"""Picks the ONNX Runtime flavour, and compiles the kernels. Everything else is in pyproject.toml.

The flavours share one import name, so an extra cannot swap one for another.
"""

import os
import runpy
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

KERNELS = Path("ortdata", "_backends", "native")

RUNTIMES = {
    "onnxruntime": "onnxruntime>=1.19.2",
    "onnxruntime-gpu": "onnxruntime-gpu[cuda,cudnn]>=1.32",
    "onnxruntime-training-cpu": "onnxruntime-training-cpu==1.19.2",
}

flavour = os.environ.get("ORTDATA_RUNTIME") or "onnxruntime"
if flavour not in RUNTIMES:
    raise SystemExit(f"ORTDATA_RUNTIME is {flavour!r}, but must be one of: {', '.join(RUNTIMES)}.")


class WithKernels(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class BuildKernels(build_ext):
    """Without a compiler the install goes on, and training takes the standard graph."""

    def run(self) -> None:
        build = runpy.run_path(str(KERNELS / "build.py"))["build_libraries"]
        try:
            build(KERNELS if self.inplace else self.build_lib / KERNELS)
        except (OSError, subprocess.CalledProcessError) as error:
            self.warn(f"The native kernels were not built: {error}")


class WheelForAnyPython(bdist_wheel):
    """The library links to neither Python nor the runtime."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


# `make test-training` runs the tests on exactly these floors, and on those of the extras.
setup(
    distclass=WithKernels,
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": WheelForAnyPython},
    install_requires=[
        RUNTIMES[flavour],
        "cloudpickle>=3",
        "filelock>=3.12",
        "numpy>=2.0",
        # Before it, the definition of Attention gives NaN for a row that is all masked.
        "onnx>=1.23",
        "optree>=0.13",
        "pandas>=2.2.2",
        "pyarrow>=21",
        "safetensors>=0.4",
        "scikit-learn>=1.7",
        "scipy>=1.13",
        "tqdm>=4.66",
    ],
)
