"""Windows' Python under Wine. It needs x86-64 Linux, Wine and micromamba.

Wine is not Windows: its files, signals and speed say little about the real ones.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tasks.environments import DECLARATIONS, ROOT, is_stale, packaging, run
from tasks.wheels import wheel, zig

_FOLDER = ROOT / ".venv-wine"
_PYTHON = _FOLDER / "python"
_VERSION = "3.11"
_VARIABLES = {
    "WINEPREFIX": str(_FOLDER / "prefix"),
    "WINEDEBUG": "-all",
    # Microsoft's C runtime, as Wine's lacks functions that numpy calls. No debugger, so that a
    # crash ends the process, and no drivers, which poll.
    "WINEDLLOVERRIDES": "ucrtbase,msvcp140,msvcp140_1,vcruntime140,vcruntime140_1,vcomp140=n,b;"
    "mscoree,mshtml,winedbg.exe,winemenubuilder.exe,winebus.sys=",
    # torch's OpenMP would abort, as Wine cannot tell it of NUMA nodes.
    "KMP_AFFINITY": "disabled",
}
# Rust's libraries, such as safetensors, import a function that Wine 8 lacks.
_PROCESS_PRNG = """
unsigned char SystemFunction036(void*, unsigned long);
__declspec(dllexport) int ProcessPrng(void* to, unsigned long long size) {
  return SystemFunction036(to, size);
}
"""


def python(*arguments: str | Path, cwd: Path = ROOT) -> None:
    command, pipe = ["wine", _PYTHON / "python.exe", *arguments], subprocess.PIPE
    # It does not start if a standard stream is a Linux file.
    with subprocess.Popen(
        command,
        cwd=cwd,
        env=os.environ | _VARIABLES,
        stdin=pipe,
        stdout=pipe,
        stderr=subprocess.STDOUT,
    ) as child:
        child.stdin.close()
        while data := child.stdout.read1():
            os.write(sys.stdout.fileno(), data)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)


def install_wheel(extras: str, *others: str) -> None:
    """With the dependencies of those extras, and other requirements."""
    path = wheel("win_amd64")
    if not (ready := _FOLDER / "ready").exists():
        _install_python()
        ready.touch()
    if is_stale(ready := _FOLDER / f"ready-{extras}", DECLARATIONS):
        # Unlike pip, uv reads the requirements' markers as another system does.
        run(
            *(packaging(), "-m", "uv", "pip", "install", "--quiet", "--only-binary=:all:"),
            *("--python-platform=x86_64-pc-windows-msvc", f"--python-version={_VERSION}"),
            *("--target", _PYTHON / "Lib" / "site-packages", "pip", f"{path}[{extras}]"),
            *others,
        )
        ready.touch()
    options = ["--quiet", "--force-reinstall", "--no-deps", "--no-index", "--no-compile"]
    python("-m", "pip", "--isolated", "install", "--no-warn-script-location", *options, path)


def _install_python() -> None:
    if missing := [name for name in ("wine", "micromamba") if not shutil.which(name)]:
        raise SystemExit(f"This needs {' and '.join(missing)}.")
    shutil.rmtree(_FOLDER, ignore_errors=True)
    run(
        *("micromamba", "create", "--quiet", "--yes", "--prefix", _PYTHON, "--platform=win-64"),
        *("--channel=conda-forge", f"python={_VERSION}", "vc14_runtime", "ucrt"),
    )
    # micromamba puts pip there, and Windows cannot tell that name from Lib.
    shutil.rmtree(_PYTHON / "lib")
    (source := _FOLDER / "prng.c").write_text(_PROCESS_PRNG, "utf-8")
    zig("cc", "win_amd64", source, "-shared", "-ladvapi32", "-o", _PYTHON / "bcryptprimitives.dll")
    # A new prefix says that it is Windows 7.
    run("wine", "winecfg", "-v", "win10", **_VARIABLES)
