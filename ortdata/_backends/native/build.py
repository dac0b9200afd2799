"""Compiles the library. `setup.py` runs this file by its path, so it imports nothing of ours."""

import hashlib
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).absolute().parent / "src"
_OBJECTS = SOURCES.parents[3] / "build" / "kernels"

# From the least that a processor has to the most. Each is a library of its own, since a linker
# would merge their inline functions.
BUILDS = {"baseline": ""}
if platform.machine() == "x86_64":
    BUILDS["avx2"] = "-mavx2 -mfma"
    BUILDS["avx512"] = "-mavx2 -mfma -mavx512f -mavx512dq -mavx512bw -mavx512vl"

# Integers wrap, as they do in the runtime's own kernels.
_FLAGS = "-std=c++17 -O2 -fPIC -fvisibility=hidden -fno-math-errno -fwrapv -ffp-contract=fast"
_WARNINGS = "-Wall -Wextra -Wno-psabi"
# Flags of the environment that could change the arithmetic, or the processors that a build runs on.
# They are dropped, since a later flag does not undo them all, least of all at the link.
_OVERRULED = re.compile(
    r"-O.*|-std=.*|-m(?!(32|64|llvm)$|macos|branch-protection).+"
    r"|-f(?!sanitize|stack-|cf-protection|no-omit-frame|use-ld|lto|\w+-prefix-map).+"
)


def library_name(build: str) -> str:
    return f"libortdata_{build}.so"


def build_libraries(folder: Path, builds: Sequence[str] = ()) -> None:
    """Write these builds into `folder`, or else all."""
    for name in builds or BUILDS:
        compile_and_link(folder / library_name(name), BUILDS[name].split(), link=["-shared"])


def compile_and_link(
    target: Path,
    flags: Sequence[str],
    *,
    link: Sequence[str] = (),
    compiler: str | None = None,
    extra: Sequence[Path] = (),
) -> None:
    """Compile the sources and `extra`, less those whose objects are newer than they."""
    command = shlex.split(compiler) if compiler else _from_environment("CXX") or ["c++"]
    command += [*_WARNINGS.split(), *_from_environment("CXXFLAGS"), *_FLAGS.split(), *flags]
    objects = _OBJECTS / hashlib.sha1(shlex.join(command).encode()).hexdigest()[:12]
    headers = max(path.stat().st_mtime for path in [Path(__file__), *SOURCES.rglob("*.h")])

    def compiled(source: Path) -> Path:
        made = objects / f"{source.stem}.o"
        if not made.exists() or made.stat().st_mtime < max(headers, source.stat().st_mtime):
            # Relative paths, so that a compiler cache knows the same file in another checkout.
            name = source.relative_to(SOURCES) if source.is_relative_to(SOURCES) else source
            _write(made, [*command, "-I.", "-c", name])
        return made

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        parts = list(pool.map(compiled, [*sorted(SOURCES.rglob("*.cpp")), *extra]))
    _write(target.absolute(), [*command, *parts, *link])


def _from_environment(variable: str) -> list[str]:
    words = shlex.split(os.environ.get(variable, ""))
    return [word for word in words if not _OVERRULED.fullmatch(word)]


def _write(path: Path, command: Sequence[str | Path]) -> None:
    """Replace the file at once, as a process that has it mapped would crash at a write."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.getpid()}.{path.name}")
    subprocess.run([*command, "-o", draft], cwd=SOURCES, check=True)
    draft.replace(path)


if __name__ == "__main__":
    build_libraries(SOURCES.parent, sys.argv[1:])
