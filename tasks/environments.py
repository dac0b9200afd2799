"""Virtual environments, each of which is made when a task first needs it."""

import os
import re
import runpy
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).absolute().parents[1]
DECLARATIONS = [ROOT / "pyproject.toml", ROOT / "setup.py"]
TORCH = "torch==2.13.0"
_BUILD_SCRIPT = ROOT / "ortdata" / "_backends" / "native" / "build.py"
# By its path, since importing ortdata needs its dependencies.
kernels = SimpleNamespace(**runpy.run_path(str(_BUILD_SCRIPT)))


def run(*command: str | Path, cwd: Path = ROOT, **variables: str) -> None:
    subprocess.run(command, cwd=cwd, env=os.environ | variables, check=True)


def is_stale(path: Path, sources: Iterable[Path]) -> bool:
    return not path.exists() or any(x.stat().st_mtime > path.stat().st_mtime for x in sources)


def new_environment(folder: Path, interpreter: str = sys.executable) -> Path:
    """Gives its Python."""
    python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    if not python.exists():
        run(interpreter, "-m", "venv", folder)
    return python


def install(python: Path, *arguments: str | Path, **variables: str) -> None:
    options = ["--quiet", "--no-compile", "--disable-pip-version-check"]
    run(python, "-m", "pip", "install", *options, *arguments, **variables)


def environment(
    name: str,
    *requirements: str,
    interpreter: str = sys.executable,
    stamp: str = "ready",
    **variables: str,
) -> Path:
    """The Python of an environment that has these. `with_kernels` compiles for all of them."""
    python, ready = new_environment(ROOT / name, interpreter), ROOT / name / stamp
    if is_stale(ready, [*DECLARATIONS, Path(__file__)]):
        compiler = [kernels.ZIG] if kernels.uses_zig() else []
        install(python, *requirements, *compiler, ORTDATA_KERNELS="standard", **variables)
        ready.touch()
    return python


@cache
def with_kernels(python: Path) -> Path:
    run(python, _BUILD_SCRIPT)
    return python


def demo() -> Path:
    return environment(".venv-demo", "-e", ".")


def main() -> Path:
    return environment(".venv", TORCH, "-e", ".[test,test-slow,lint]")


def bench() -> Path:
    main()
    return environment(".venv", "-e", ".[bench]", stamp="ready-bench")


def training() -> Path:
    """onnxruntime-training, with each `name>=version` that is declared held to that version."""
    declared = "".join(path.read_text("utf-8") for path in DECLARATIONS)
    floors = dict(re.findall(r'"(?!setuptools)([a-z0-9-]+)>=([0-9.]+)', declared))
    # The oldest scikit-learn parametrizes its checks with a generator, which pytest 10 refuses.
    lines = [*(f"{name}=={version}" for name, version in floors.items()), "pytest<10"]
    (constraints := ROOT / "build" / "floors.txt").parent.mkdir(exist_ok=True)
    constraints.write_text("\n".join(lines), "utf-8")
    return environment(
        ".venv-training",
        *("-c", str(constraints), TORCH, "-e", ".[test]"),
        # onnxruntime-training has no wheel for a later Python.
        interpreter=os.environ.get("PYTHON_311", "python3.11"),
        ORTDATA_RUNTIME="onnxruntime-training-cpu",
    )


def newest() -> Path:
    """The newest Python that onnxruntime has a wheel for."""
    interpreter = os.environ.get("PYTHON_NEWEST", "python3.14")
    return environment(".venv-newest", "-e", ".[test-quick]", interpreter=interpreter)


def packaging() -> Path:
    tools = ["auditwheel", "build", "setuptools>=77", "twine", "uv", kernels.ZIG]
    return environment(".venv-packaging", *tools)
