"""Builds the sdist, and from it each wheel, with zig. What is current in `dist` is kept."""

import json
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from tasks.environments import DECLARATIONS, ROOT, is_stale, kernels, packaging, run

DIST = ROOT / "dist"
# What is published must not depend on the shell that built it.
_UNSET = dict.fromkeys(["CXXFLAGS", "ORTDATA_KERNELS", "ORTDATA_RUNTIME"], "")


def sdist() -> Path:
    package = [x for x in ROOT.glob("ortdata/**/*") if x.suffix in (".py", ".cpp", ".h", ".cuh")]
    if not _keep_if_current("*.tar.gz", [*DECLARATIONS, ROOT / "README.md", *package]):
        _build("--sdist", ROOT)
    return next(DIST.glob("*.tar.gz"))


def wheel(tag: str) -> Path:
    if tag not in kernels.PLATFORMS:
        raise SystemExit(f"There is no wheel for {tag}, only for {', '.join(kernels.PLATFORMS)}.")
    if not _keep_if_current(f"*-{tag}.whl", [sdist()]):
        _build("--wheel", unpacked(tag), ORTDATA_PLATFORM=tag)
    return next(DIST.glob(f"*-{tag}.whl"))


def unpacked(tag: str) -> Path:
    """The sdist's files, and the objects of any build that was made from them."""
    if is_stale(folder := ROOT / "build" / "sdist" / tag, [sdist()]):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.unpack_archive(sdist(), folder)
    return next(folder.iterdir())


def zig(language: str, tag: str, *arguments: str | Path) -> None:
    """Compile for that platform. The language is cc or c++."""
    run(packaging(), "-m", "ziglang", language, *kernels.zig_flags(tag), *arguments)


def check(paths: list[Path]) -> None:
    run(packaging(), "-m", "twine", "--no-color", "check", "--strict", *paths)
    for path in (path for path in paths if "manylinux" in path.name):
        shown = subprocess.check_output([packaging(), "-m", "auditwheel", "show", "--json", path])
        print(f"{path.name} is consistent with {(found := json.loads(shown)['overall_tag'])}")
        if not found.startswith("manylinux_2_") or int(found.split("_")[2]) > 28:
            raise SystemExit(f"{path.name} needs more of a system than its tag says.")


def _keep_if_current(pattern: str, sources: Iterable[Path]) -> bool:
    for path in DIST.glob(pattern):
        if is_stale(path, sources):
            path.unlink()
    return any(DIST.glob(pattern))


def _build(kind: str, source: Path, **variables: str) -> None:
    options = [kind, "--no-isolation", "--quiet", "--outdir", DIST]
    # Not from the root, where the folder `build` would hide the package.
    run(packaging(), "-P", "-m", "build", *options, source, **_UNSET, **variables)
