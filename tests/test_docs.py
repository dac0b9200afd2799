"""Runs the code in each page, in order, in a process and a folder of its own."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from docs.generate import pages
from ortdata._runtime.cuda import DeviceError
from ortdata._runtime.devices import require_device
from ortdata._runtime.training import HAS_TRAINING
from tests import systems
from tests.pretrained import manual

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# "sh" is for installs, servers and other hosts. The others are not Python.
NOT_RUN = {"sh", "text", "json", "cpp"}
# These need real models, and run in the slow tests of their consumers, in tests/pretrained.
NOT_RUN |= {"python served", "js"}


def has_cuda():
    try:
        return bool(require_device("cuda"))
    except DeviceError:
        return False


RUNS = {"python": True, "console": True, "python training": HAS_TRAINING, "python cuda": has_cuda()}


def script_of(page):
    parts = []
    for kind, body in FENCE.findall(page.read_text(encoding="utf-8")):
        if kind == "console":
            commands = re.findall(r"^\$ (.*)", body.replace("\\\n", ""), re.MULTILINE)
            parts += [f"subprocess.run({line!r}, shell=True, check=True)" for line in commands]
        elif RUNS.get(kind):
            parts.append(body)
    return "\n".join(["import subprocess", *parts]) if parts else ""


def case(page):
    marks = [] if "```python training" in page.read_text("utf-8") else [pytest.mark.stock_only]
    marks += [systems.runs_mpich] if "mpiexec" in script_of(page) else []
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if script_of(page)])
def test_the_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(script_of(page), encoding="utf-8")
    if page in (manual.PAGE, ROOT / "README.md"):
        manual.write_inputs(tmp_path)
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_is_overlooked_and_no_link_is_broken(page):
    text = page.read_text(encoding="utf-8")
    for kind, body in FENCE.findall(text):
        assert kind in {*RUNS, *NOT_RUN}
        if kind.startswith("python"):
            compile(body, page.name, "exec")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCE.sub("", text)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_generated_pages_are_current():
    for name, text in pages().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "Run `make docs`."
