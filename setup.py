"""Picks the ONNX Runtime flavour, and compiles the kernels. Everything else is in pyproject.toml.

ORTDATA_RUNTIME names the flavour. They share one import name, so an extra cannot swap them.
ORTDATA_PLATFORM is the tag of a wheel to cross-compile. ORTDATA_KERNELS=standard compiles nothing.
"""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

KERNELS = Path("ortdata", "_backends", "native")
build = SimpleNamespace(**runpy.run_path(str(KERNELS / "build.py")))

RUNTIMES = {
    "onnxruntime": "onnxruntime>=1.19.2",
    "onnxruntime-gpu": "onnxruntime-gpu[cuda,cudnn]>=1.32",
    "onnxruntime-training-cpu": "onnxruntime-training-cpu==1.19.2",
}


def chosen(variable: str, choices: dict[str, str]) -> str | None:
    if (value := os.environ.get(variable)) and value not in choices:
        raise SystemExit(f"{variable} is {value!r}, but must be one of: {', '.join(choices)}.")
    return value


flavour = chosen("ORTDATA_RUNTIME", RUNTIMES) or "onnxruntime"
platform = chosen("ORTDATA_PLATFORM", build.PLATFORMS)
has_kernels = os.environ.get("ORTDATA_KERNELS") != "standard"


class WithKernels(Distribution):
    def has_ext_modules(self) -> bool:
        return has_kernels


class BuildKernels(build_ext):
    def run(self) -> None:
        folder = KERNELS if self.inplace else self.build_lib / KERNELS
        try:
            build.build_libraries(folder, tag=platform)
        except build.BuildError as error:
            raise CompileError(
                f"The native kernels did not compile:\n{error}\nSet CXX to another compiler, or to "
                "zig, which the install then downloads. With ORTDATA_KERNELS=standard it installs "
                "no kernels, and training is slower."
            ) from error


class WheelForAnyPython(bdist_wheel):
    """The library links to neither Python nor the runtime."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", platform or super().get_tag()[2]


# `make test-training` runs the tests on exactly these floors, and on those of the extras.
setup(
    distclass=WithKernels,
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": WheelForAnyPython},
    setup_requires=[build.ZIG] if has_kernels and (platform or build.uses_zig()) else [],
    install_requires=[
        RUNTIMES[flavour],
        "cloudpickle>=3",
        "filelock>=3.12",
        "joblib>=1.3",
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
