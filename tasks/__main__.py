"""Runs a task, in the environment that it needs. Any further arguments go to its program."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tasks import environments, wine
from tasks import wheels as built
from tasks.environments import ROOT, TORCH, install, kernels, new_environment, run, with_kernels

_PYTEST = ["-m", "pytest", "-q", "-n", "2", "--dist", "worksteal"]
_EXTRAS = "test,test-slow"
_SKL2ONNX = ("skl2onnx", "scikit-learn<1.10")
_FAST = "not slow and not browser"


def _tests(names: str) -> list[str]:
    return [f"tests/{name}" for name in names.split()]


# What depends most on the system, and needs no torch.
_BY_SYSTEM = _tests(
    "kernels/test_twins.py kernels/test_choice.py runtime/test_denormals.py loader "
    "training/test_checkpoint_file.py training/test_checkpoint_folder.py training/test_stored.py "
    "data/test_cache.py data/test_stored.py cli/test_main.py cli/test_resume.py test_disk.py "
    "test_system.py"
)


def demo() -> None:
    """Trains on digits, writes an ONNX file and scores it."""
    run(with_kernels(environments.demo()), "examples/demo.py")


def test(*arguments: str) -> None:
    """The tests."""
    run(with_kernels(environments.main()), *_PYTEST, "-m", _FAST, *arguments)


def test_slow(*arguments: str) -> None:
    """Those that download, build wheels, or need Node and the Debian packages in .ci/run."""
    web = ROOT / "examples" / "web"
    if environments.is_stale(web / "node_modules", [web / "package.json"]):
        run("npm", "install", "--prefix", web)
        os.utime(web / "node_modules")
    run(
        with_kernels(environments.main()), "-m", "pytest", "-q", "-m", "slow or browser", *arguments
    )


def test_standard(*arguments: str) -> None:
    """The trainer's tests without the native kernels."""
    tests = _tests("adapters callbacks layers losses optim training cuda/test_device_steps.py")
    python, marks = with_kernels(environments.main()), "not slow and not stock_only"
    run(python, *_PYTEST, "-m", marks, *tests, *arguments, ORTDATA_KERNELS="standard")


def test_training(*arguments: str) -> None:
    """The tests on onnxruntime-training 1.19.2, with every dependency at its floor."""
    python = with_kernels(environments.training())
    run(python, *_PYTEST, "-m", f"{_FAST} and not stock_only", *arguments)


def test_newest(*arguments: str) -> None:
    """On Python 3.14, what depends most on it: pickles, bytecode, processes and files."""
    tests = _tests(
        "data loader callbacks test_public_api.py cli/test_main.py training/test_stored.py "
        "training/test_trainer.py estimators/test_conventions.py"
    )
    python = with_kernels(environments.newest())
    run(python, *_PYTEST, "-m", "not slow and not stock_only", *tests, *arguments)


def test_cuda(*arguments: str) -> None:
    """onnxruntime-gpu and NVRTC, which it downloads, on a stand-in for the GPU."""
    python = with_kernels(environments.main())
    run(python, "-m", "tests.cuda.stand_in", "-q", "tests/cuda", *arguments)


def test_windows(*arguments: str) -> None:
    """The tests against the Windows wheel, under Wine."""
    wine.install_wheel(_EXTRAS, TORCH)
    wine.python(*_PYTEST, "-rs", "-m", _FAST, *arguments, cwd=_tests_alone())


def test_windows_quick(*arguments: str) -> None:
    """Of those, what depends most on the system. Then Linux opens what Windows has stored."""
    wine.install_wheel("test-quick", *_SKL2ONNX)
    folder = _tests_alone()
    wine.python("-m", "pytest", "-q", "-m", _FAST, *_BY_SYSTEM, *arguments, cwd=folder)
    wine.python("-m", "tests.exchange", "write", "stored", cwd=folder)
    run(with_kernels(environments.main()), "-m", "tests.exchange", "read", folder / "stored")


def test_wheel(*arguments: str) -> None:
    """The tests against this system's wheel, as it lies in dist."""
    (path,) = built.DIST.glob(f"*-{(tag := kernels.this_platform())}.whl")
    shutil.rmtree(folder := ROOT / ".venv-wheel", ignore_errors=True)
    python, has_torch = new_environment(folder), tag != "macosx_13_0_x86_64"
    wanted = [TORCH, f"{path}[{_EXTRAS}]"] if has_torch else [f"{path}[test-quick]", *_SKL2ONNX]
    install(python, *wanted)
    tests = [] if has_torch else _BY_SYSTEM
    run(python, *_PYTEST, "-rs", "-m", _FAST, *tests, *arguments, cwd=_tests_alone())


def _tests_alone() -> Path:
    """A copy of the checkout without the package, so that the installed one is imported."""
    shutil.rmtree(folder := ROOT / "build" / "tests", ignore_errors=True)
    left_out = shutil.ignore_patterns("__pycache__", "node_modules", "test_install.py")
    for name in ("benchmarks", "docs", "examples", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=left_out)
    for path in (*ROOT.glob("*.md"), ROOT / "LICENSE", ROOT / "pyproject.toml"):
        shutil.copy(path, folder)
    return folder


def wheels(*tags: str) -> None:
    """Puts the sdist and the five wheels into dist, or those with these tags, and checks them."""
    built.check([built.sdist(), *map(built.wheel, tags or kernels.PLATFORMS)])


def fuzz(*arguments: str) -> None:
    """Random torch modules against autograd. `100 200` runs those seeds alone."""
    run(with_kernels(environments.main()), "-m", "tests.differential.fuzz", *arguments)


def lint() -> None:
    """ruff, clang-format, mypy and import-linter."""
    tools = environments.main().parent
    run(tools / "ruff", "check", ".")
    run(tools / "ruff", "format", "--check", ".")
    files = [x for folder in ("ortdata", "tests") for x in (ROOT / folder).rglob("*")]
    sources = [x for x in files if x.suffix in (".cpp", ".h", ".cuh")]
    run(tools / "clang-format", "--dry-run", "-Werror", *sources)
    run(tools / "mypy")
    run(tools / "lint-imports", "--no-logo", "--no-cache")


def docs() -> None:
    """Rewrites docs/api.md and docs/operators.md."""
    run(with_kernels(environments.main()), "-m", "docs.generate")


def bench(*arguments: str) -> None:
    """The benchmarks, or those that are named."""
    run(with_kernels(environments.bench()), "-m", "benchmarks", *arguments)


def bench_training() -> None:
    """A step against onnxruntime-training's own."""
    run(with_kernels(environments.training()), "-m", "benchmarks.training_runtime")


def prepare(*names: str) -> None:
    """Makes these environments now, so that tasks can then run side by side."""
    for name in names:
        getattr(environments, name)()


def clean() -> None:
    """Removes all that the tasks have made."""
    for pattern in (".venv*", "build", "dist", "*.egg-info", "examples/web/node_modules"):
        for folder in ROOT.glob(pattern):
            shutil.rmtree(folder)
    for library in kernels.SOURCES.parent.glob("libortdata_*"):
        library.unlink()


TASKS = {
    name.replace("_", "-"): task
    for name, task in globals().items()
    if getattr(task, "__module__", None) == __name__ and not name.startswith("_")
}

if __name__ == "__main__":
    name, *arguments = sys.argv[1:] or ["help"]
    if name not in TASKS:
        listing = (f"  {name:<20}{task.__doc__}" for name, task in TASKS.items())
        print("usage: python -m tasks NAME [ARGUMENTS]", *listing, sep="\n")
        sys.exit(0 if name == "help" else 2)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # The installs compile nothing, so each process would otherwise compile its imports again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    try:
        TASKS[name](*arguments)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
