"""What a newcomer does, in an environment that has only the declared dependencies."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ortdata._backends.native.build import this_platform
from ortdata._backends.native.library import usable_builds
from tasks import wheels
from tasks.environments import ROOT
from tests.pretrained import manual

pytestmark = pytest.mark.slow

# Warnings go to standard output, each time that they are given.
KERNELS = """
import warnings
from ortdata import Trainer, layers

warnings.simplefilter("always")
warnings.showwarning = lambda message, *place: print(message)
print(*(Trainer(layers.sequential([layers.Linear(1)], 1)).kernels for _ in range(2)))
"""
BUILDS = "from ortdata._backends.native.library import usable_builds; print(*usable_builds())"


def run(*command, cwd, status=0, **variables):
    ours = ("PYTHONPATH", "MAKEFLAGS", "ORTDATA_KERNELS")
    environment = {k: v for k, v in os.environ.items() if k not in ours} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def accuracy(output):
    return float(re.search(r"Test accuracy.*: (.*)", output)[1])


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """Of the working tree."""
    folder = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test", cwd=folder)
    return folder


class User:
    """An environment outside the checkout, with nothing else on its PATH."""

    def __init__(self, folder):
        run(sys.executable, "-m", "venv", folder / "env", cwd=folder)
        shutil.copy(ROOT / "examples" / "demo.py", folder)
        self.folder, self.tools = folder, folder / "env" / "bin"

    def run(self, program, *arguments, **options):
        options = {"PATH": str(self.tools), "CXX": ""} | options
        return run(self.tools / program, *arguments, cwd=self.folder, **options)

    def reinstall(self, source, **options):
        flags = ["--force-reinstall", "--no-deps", "--no-compile"]
        return self.run("pip", "install", *flags, source, **options)

    def assert_trains_on_every_build(self):
        assert self.run("python", "-c", KERNELS) == "native native\n"
        assert self.run("python", "-c", BUILDS).split() == [*usable_builds()]
        where = Path(self.run("python", "-c", "import ortdata; print(*ortdata.__path__)").strip())
        assert where.is_relative_to(self.folder)
        assert (where / "py.typed").exists()
        assert accuracy(self.run("python", "demo.py", ORTDATA_KERNELS="native")) >= 0.96
        assert "label" in self.run("ortdata", "inspect", "digits.onnx")


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("user"))
    user.run("pip", "install", "--no-compile", wheels.wheel(this_platform()))
    return user


def test_the_wheel_needs_no_compiler_and_no_torch(user):
    assert not re.search("torch|zig", user.run("pip", "list"))
    user.assert_trains_on_every_build()


def test_the_extras_run_the_four_jobs_of_the_manual_without_torch(user):
    user.run("pip", "install", "--no-compile", f"{wheels.wheel(this_platform())}[text,images]")
    assert not re.search("torch|transformers", user.run("pip", "list"))
    for program in manual.write_jobs(user.folder):
        user.run("python", "-c", program)


def test_the_source_takes_zig_where_there_is_no_compiler(user):
    # It downloads zig, and links the wheel's objects again.
    source = wheels.unpacked(this_platform())
    for library in source.rglob("libortdata_*"):
        library.unlink()
    user.reinstall(source)
    user.assert_trains_on_every_build()


def test_a_git_install_takes_the_machines_compiler(user, clone):
    user.reinstall(f"git+{clone.as_uri()}", PATH=os.environ["PATH"], CXX=os.environ.get("CXX", ""))
    user.assert_trains_on_every_build()


def test_a_failed_build_shows_the_compilers_words_unless_no_kernels_are_wanted(user):
    broken = {"PATH": os.environ["PATH"], "CXXFLAGS": "-include no_such_header.h"}
    said = user.reinstall(wheels.sdist(), status=1, **broken)
    assert "no_such_header.h: No such file" in said
    assert "ORTDATA_KERNELS=standard" in said
    user.reinstall(wheels.sdist(), ORTDATA_KERNELS="standard", **broken)
    warning, chosen = user.run("python", "-c", KERNELS).splitlines()
    assert "native kernels cannot be loaded" in warning
    assert chosen == "standard standard"


def test_the_readmes_first_command(clone):
    assert accuracy(run(sys.executable, "-m", "tasks", "demo", cwd=clone)) >= 0.96
    assert (clone / "digits.onnx").exists()
