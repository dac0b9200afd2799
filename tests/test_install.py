"""What a newcomer does with a clone, in an environment that has only the declared dependencies."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
# Warnings go to standard output, each time that they are given.
KERNELS = """
import warnings
from ortdata import Trainer, layers

warnings.simplefilter("always")
warnings.showwarning = lambda message, *place: print(message)
print(*(Trainer(layers.sequential([layers.Linear(1)], 1)).kernels for _ in range(2)))
"""


def run(*command, cwd, **variables):
    ours = ("PYTHONPATH", "MAKEFLAGS", "ORTDATA_KERNELS")
    environment = {k: v for k, v in os.environ.items() if k not in ours} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def accuracy(output):
    return float(re.search(r"Test accuracy.*: (.*)", output)[1])


def clone_of_the_working_tree(folder):
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test", cwd=folder)
    return folder


def test_make_demo_then_a_wheel_a_git_install_and_one_with_no_compiler(tmp_path):
    clone, elsewhere = clone_of_the_working_tree(tmp_path / "clone"), tmp_path / "elsewhere"
    assert accuracy(run("make", "demo", f"PYTHON={sys.executable}", cwd=clone)) >= 0.96
    assert (clone / "digits.onnx").exists()

    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", cwd=clone)
    elsewhere.mkdir()
    shutil.copy(clone / "examples" / "demo.py", elsewhere)
    python = clone / ".venv-demo" / "bin" / "python"
    assert "torch" not in run(python, "-m", "pip", "list", cwd=elsewhere)
    assert run(python, "-c", KERNELS, cwd=elsewhere) == "native native\n"
    install = [python, "-m", "pip", "install", "--force-reinstall", "--no-deps"]
    for source in (*(tmp_path / "dist").glob("*.whl"), f"git+{clone.as_uri()}"):
        run(*install, source, cwd=elsewhere)
        assert run(python, "-c", KERNELS, cwd=elsewhere) == "native native\n"
        where = run(python, "-c", "import ortdata; print(*ortdata.__path__)", cwd=elsewhere)
        assert "site-packages" in where
        assert Path(where.strip(), "py.typed").exists()
        assert accuracy(run(python, "demo.py", cwd=elsewhere)) >= 0.96
        assert "label" in run(python.with_name("ortdata"), "inspect", "digits.onnx", cwd=elsewhere)

    (sdist,) = (tmp_path / "dist").glob("*.tar.gz")
    run(*install, "--no-cache-dir", sdist, cwd=elsewhere, CXX="false")
    warning, chosen = run(python, "-c", KERNELS, cwd=elsewhere).splitlines()
    assert "install a C++ compiler" in warning
    assert chosen == "standard standard"
