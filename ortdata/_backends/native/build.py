"""Compiles the library. `setup.py` runs this file by its path, so it imports nothing of ours."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

SOURCES = Path(__file__).absolute().parent / "src"
_OBJECTS = SOURCES.parents[3] / "build" / "kernels"

ZIG = "ziglang>=0.17.1,<0.18"
# Each wheel's platform tag, and zig's name for it.
PLATFORMS = {
    "manylinux_2_28_x86_64": "x86_64-linux-gnu.2.28",
    "manylinux_2_28_aarch64": "aarch64-linux-gnu.2.28",
    "win_amd64": "x86_64-windows-gnu",
    "macosx_13_0_arm64": "aarch64-macos.13.0",
    "macosx_13_0_x86_64": "x86_64-macos.13.0",
}
# From the least that a processor has to the most. Each is a library of its own, since a linker
# would merge their inline functions. All but the first are for x86-64.
BUILDS = {
    "baseline": "",
    "avx2": "-mavx2 -mfma",
    "avx512": "-mavx2 -mfma -mavx512f -mavx512dq -mavx512bw -mavx512vl",
}

# Integers wrap, as they do in the runtime's own kernels.
_FLAGS = "-std=c++17 -O2 -fPIC -fvisibility=hidden -fno-math-errno -fwrapv -ffp-contract=fast"
_WARNINGS = "-Wall -Wextra -Wno-psabi"
# Flags of the environment that could change the arithmetic, or the processors that a build runs on.
# They are dropped, since a later flag does not undo them all, least of all at the link.
_OVERRULED = re.compile(
    r"-O.*|-std=.*|-m(?!(32|64|llvm)$|macos|branch-protection).+"
    r"|-f(?!sanitize|stack-|cf-protection|no-omit-frame|use-ld|lto|\w+-prefix-map).+"
)


class BuildError(Exception):
    """It holds the command, and what the compiler said."""


def library_name(build: str, tag: str | None = None) -> str:
    """On the platform with this tag, or else on this one."""
    suffix = {"win": "dll", "mac": "dylib"}.get((tag or this_platform())[:3], "so")
    return f"libortdata_{build}.{suffix}"


def this_platform() -> str:
    """The tag of the wheel for this interpreter, which is not in PLATFORMS if there is none."""
    if sys.platform == "win32":
        return "win_amd64" if "AMD64" in sys.version else "win_other"
    system = {"linux": "manylinux_2_28", "darwin": "macosx_13_0"}.get(sys.platform, sys.platform)
    return f"{system}_{platform.machine()}"


def uses_zig() -> bool:
    """Whether a build for this machine does. Windows has no `c++`, and macOS's may be a stub."""
    if chosen := os.environ.get("CXX"):
        return chosen == "zig"
    return this_platform() in PLATFORMS and not (sys.platform == "linux" and shutil.which("c++"))


def zig_flags(tag: str) -> list[str]:
    """zig builds its runtime anew for other flags. With no target it tunes for this processor."""
    return ["-target", PLATFORMS[tag], "-O2", "-g0", "-s", "-fPIC", "-fomit-frame-pointer"]


def _zig(tag: str) -> str:
    if not ((package := find_spec("ziglang")) and package.origin):
        raise BuildError(f"There is no C++ compiler. Run `pip install '{ZIG}'`.")
    return shlex.join([str(Path(package.origin).with_name("zig")), "c++", *zig_flags(tag)])


def build_libraries(folder: Path, builds: Sequence[str] = (), tag: str | None = None) -> None:
    """Write these builds into `folder`, or else all. With a platform's tag, zig builds for that."""
    with_zig, tag = bool(tag) or uses_zig(), tag or this_platform()
    for build in builds or (BUILDS if tag.endswith(("x86_64", "amd64")) else ["baseline"]):
        name = library_name(build, tag)
        # Its name would otherwise be the draft's path.
        named = [f"-Wl,-install_name,@rpath/{name}"] if tag.startswith("mac") else []
        compiler = _zig(tag) if with_zig else None
        link = ["-shared", *named]
        compile_and_link(folder / name, BUILDS[build].split(), link=link, compiler=compiler)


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
    # Each install downloads zig to another folder.
    identity = shlex.join(command[Path(command[0]).name == "zig" :])
    objects = _OBJECTS / hashlib.sha1(identity.encode()).hexdigest()[:12]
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
    # zig would build its runtime libraries again for each instruction set.
    command = [word for word in command if not word.startswith(("-mavx", "-mfma"))]
    _write(target.absolute(), [*command, *parts, "-pthread", *link])


def _from_environment(variable: str) -> list[str]:
    # A backslash in Windows' paths is no escape.
    words = shlex.split(os.environ.get(variable, "").replace(os.sep, "/"))
    return [word for word in words if not _OVERRULED.fullmatch(word)]


def _write(path: Path, command: Sequence[str | Path]) -> None:
    """Replace the file at once, as a process that has it mapped would crash at a write."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # In a folder, since a linker for Windows writes other files beside it.
    with TemporaryDirectory(dir=path.parent) as folder:
        words = [*map(str, command), "-o", str(draft := Path(folder, path.name))]
        try:
            done = subprocess.run(words, cwd=SOURCES, stderr=subprocess.PIPE, errors="replace")
        except OSError as error:
            raise BuildError(f"{words[0]} cannot be run: {error.strerror}.") from error
        if done.returncode:
            raise BuildError(f"{shlex.join(words)}\n{done.stderr}")
        print(done.stderr, end="", file=sys.stderr)
        draft.replace(path)


if __name__ == "__main__":
    try:
        build_libraries(SOURCES.parent, sys.argv[1:])
    except BuildError as error:
        sys.exit(str(error))
