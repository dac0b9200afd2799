"""Replacing or removing files safely, and noticing that one has changed."""

import errno
import filecmp
import glob
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ortdata._excerpts import quote_path
from ortdata._system import change_time, comparable, extensible, move

FilePath = str | os.PathLike[str]
Stamp = list[int] | None

_HUGGING_FACE_CACHE = re.compile(r"/(models|datasets|spaces)--[^/]+/(blobs|snapshots)/")
_IN_CACHE = "in Hugging Face's cache, which other programs rely on"
# Why each file must stay, by its `_identity`.
_protected: dict[tuple[int, ...], str] = {}


@contextmanager
def replacing(path: FilePath, keep: Iterable[FilePath] = ()) -> Iterator[Path]:
    """A path to write to, which takes the place of the `destination` if the block ends well."""
    target = destination(path, keep)
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "There is no such folder", str(target.parent))
    draft = extensible(target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.partial"))
    try:
        yield draft
        if target.exists() and (reason := _protected.get(_identity(target.stat()))):
            # A notebook's cell that is run again writes the same bytes, which harms nothing.
            if filecmp.cmp(draft, target, shallow=False):
                return
            raise _refusal(path, reason)
        sync(draft)
        if target.exists() and not target.is_symlink():
            shutil.copymode(target, draft)
        _move(draft, extensible(target), path)
    finally:
        draft.unlink(missing_ok=True)


def destination(path: FilePath, keep: Iterable[FilePath] = ()) -> Path:
    """The file that a write to `path` replaces. Raises ValueError if that would do harm.

    A link is followed to a file with the same suffix. Any other link is itself replaced, as it may
    lead into a store that names files by their content. `keep` lists the writer's inputs.
    """
    given = Path(path).absolute()
    target = Path(os.path.realpath(given))
    if not given.suffix or target.suffix != given.suffix:
        target = given.parent.resolve() / given.name
    if given.exists() and (reason := _objection(target, keep)):
        raise _refusal(path, reason)
    return target


@contextmanager
def replacing_folder(path: FilePath) -> Iterator[Path]:
    """An empty folder, which takes the place of all at `path` if the block ends well."""
    target = extensible(folder_destination(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    stem = f"{_hidden_stem(target)}.{secrets.token_hex(4)}"
    draft, old = target.with_name(f"{stem}.partial"), target.with_name(f"{stem}.old")
    draft.mkdir()
    try:
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            sync(file)
        # No system renames a folder over a full one, so the old one steps aside first.
        try:
            if target.exists():
                shutil.copymode(target, draft)
                _move(target, old, path)
            _move(draft, target, path)
        except BaseException:
            if old.exists() and not target.exists():
                move(old, target)
            raise
        for each in set_aside(target):
            shutil.rmtree(each, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def set_aside(path: FilePath) -> list[Path]:
    """The folders that were at `path`, and that a kill in `replacing_folder` has left hidden."""
    target = Path(os.path.realpath(path))
    start = glob.escape(str(target.parent / _hidden_stem(target)))
    return sorted(map(Path, glob.glob(f"{start}.*.old")))


def _hidden_stem(folder: Path) -> str:
    """Short, as Windows limits a path's length, and yet unlike that of any other name."""
    return f".{folder.name[:12]}.{zlib.crc32(os.fsencode(folder.name)):08x}"


def folder_destination(path: FilePath) -> Path:
    """The folder that a write to `path` replaces. Raises ValueError if that would do harm."""
    # Its parents are made, so "~" would become a folder of that name.
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if not next(filter(Path.exists, (target, *target.parents))).is_dir():
        raise _refusal(path, "a file, or in one, and no folder")
    if _HUGGING_FACE_CACHE.search(f"{target.as_posix()}/"):
        raise _refusal(path, _IN_CACHE)
    if comparable(Path.cwd()).is_relative_to(comparable(target)) or os.path.ismount(target):
        raise _refusal(path, "the working folder or a mount, so only a folder in it can be written")
    if not os.access(next(filter(Path.exists, target.parents)), os.W_OK):
        raise _refusal(path, "in a folder that cannot be written to")
    for file in filter(Path.is_file, target.rglob("*")) if _protected else ():
        if reason := _protected.get(_identity(file.stat())):
            raise _refusal(file, reason)
    return target


def protect(paths: Iterable[Path], reason: str) -> None:
    """From now on, this process refuses to change these files, under any of their names."""
    _protected.update({_identity(path.stat()): reason for path in paths})


def _objection(target: Path, keep: Iterable[FilePath]) -> str | None:
    if not target.is_file():
        return "not a regular file"
    if _HUGGING_FACE_CACHE.search(target.as_posix()):
        return _IN_CACHE
    # /dev/stdout leads to the log that the stream is sent to.
    for stream in range(3):
        with suppress(OSError):
            if os.path.samestat(target.stat(), os.fstat(stream)):
                return "this program's standard input or output"
    if any(os.path.exists(each) and target.samefile(each) for each in keep):
        return "also an input"
    return None


def _move(source: Path, target: Path, given: FilePath) -> None:
    try:
        move(source, target)
    except PermissionError as error:
        reason = f"{error.strerror}. If a Dataset or another program has it open, close that first"
        raise PermissionError(error.errno, reason, os.fspath(given)) from error


def _refusal(path: FilePath, reason: str) -> ValueError:
    return ValueError(f"Cannot write to {quote_path(path)}: it is {reason}. Give another path.")


def _identity(status: os.stat_result) -> tuple[int, ...]:
    """It outlasts a move, and a new file that reuses the inode has another."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def sync(path: Path) -> None:
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def remove_folder(folder: Path, last: Collection[str]) -> None:
    """Windows keeps a mapped file. Then those named `last` stay, by which to know it later."""
    with suppress(OSError):
        for path in set(folder.iterdir()).difference(map(folder.joinpath, last)):
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        if {path.name for path in folder.iterdir()} <= set(last):
            shutil.rmtree(folder)


def stamps(paths: Iterable[Path]) -> list[Stamp]:
    """What any write to each file changes, or None for a missing one. The last item is a time."""
    return [_stamp(path) for path in paths]


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, change_time(path, status)]
