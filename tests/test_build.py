"""The build of the kernels, on a small program in their place."""

import subprocess

import pytest

from ortdata._backends.native import build
from tests import systems

pytestmark = systems.needs_compiler

# Its status says which promise is broken.
PROBE = """
int main() {
  volatile float zero = 0, large = 1e8f, least = 1e-38f;
  const float nan = zero / zero, x = large;
  if (nan == nan) return 1;
  if ((x + 1) - x != 0) return 2;
  volatile float denormal = least / 4;
  if (denormal == 0) return 3;
  if (sizeof(0.1) != sizeof(double)) return 4;
#if defined(__AVX__) || !defined(FROM_THE_USER)
  return 5;
#endif
}
"""


@pytest.fixture(autouse=True)
def _in_their_place(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setattr(build, "_OBJECTS", tmp_path / "objects")


@pytest.mark.parametrize(
    ("variable", "flags"),
    [
        ("CXXFLAGS", "-ffast-math"),
        ("CXXFLAGS", "-Ofast -march=native -mavx2"),
        ("CXXFLAGS", "-funsafe-math-optimizations -ffinite-math-only -fsingle-precision-constant"),
        ("CXX", "c++ -Ofast"),
    ],
)
def test_the_environment_cannot_change_the_arithmetic(tmp_path, monkeypatch, variable, flags):
    (tmp_path / "probe.cpp").write_text(PROBE)
    monkeypatch.setenv(variable, f"{flags} -DFROM_THE_USER")
    build.compile_and_link(tmp_path / "probe", [])
    assert subprocess.run([tmp_path / "probe"], check=False).returncode == 0


def test_a_failure_holds_what_the_compiler_said(tmp_path, monkeypatch):
    (tmp_path / "probe.cpp").write_text("#error in so many words")
    with pytest.raises(build.BuildError, match="in so many words"):
        build.compile_and_link(tmp_path / "probe", [])
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(build.BuildError, match="no-such-compiler cannot be run"):
        build.compile_and_link(tmp_path / "probe", [])
