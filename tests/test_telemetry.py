"""A stand-in takes the runtime's place, so that nothing can be sent."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

STAND_IN = """
import os
print("imported with", os.environ.get("ORT_DISABLE_TELEMETRY"))
def disable_telemetry_events():
    print("disabled")
"""


@pytest.mark.parametrize(
    ("given", "imports", "printed"),
    [
        (None, "ortdata, onnxruntime", "imported with 1\n"),
        ("", "ortdata, onnxruntime", "imported with 1\n"),
        (None, "onnxruntime, ortdata", "imported with None\ndisabled\n"),
        ("0", "ortdata, onnxruntime", "imported with 0\n"),
        ("0", "onnxruntime, ortdata", "imported with 0\n"),
    ],
)
def test_telemetry_is_off_unless_it_is_asked_for(tmp_path, given, imports, printed):
    (tmp_path / "onnxruntime.py").write_text(STAND_IN)
    variables = {"ORT_DISABLE_TELEMETRY": given, "PYTHONPATH": str(Path(__file__).parents[1])}
    environment = {name: x for name, x in (os.environ | variables).items() if x is not None}
    command = [sys.executable, "-c", f"import {imports}"]
    assert subprocess.check_output(command, cwd=tmp_path, env=environment, text=True) == printed
