"""Writes a model's folder as a whole, and only in place of one that ortdata wrote."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ortdata._disk import FilePath, folder_destination, replacing_folder
from ortdata._excerpts import quote_some
from ortdata._folders.folder import COMPANIONS, MANIFEST, Folder, digest_of
from ortdata._formats import FOLDER
from ortdata._system import is_litter

Configs = Mapping[str, Any]


def check_destination(path: FilePath, base: Folder | Path) -> None:
    """Raise ValueError unless a model that was tuned from the base may be saved there."""
    target = folder_destination(path)
    base = base if isinstance(base, Folder) else Folder.around(base)
    if digest_of(target) == base.place_digest:
        reason = "it holds the base model"
    elif others := sorted(_files_in(target) - _written_in(target)):
        reason = f"it holds {quote_some(others)}, which ortdata did not write"
    else:
        return
    raise ValueError(f"Cannot write to '{os.fspath(path)}': {reason}. Give another folder.")


@contextmanager
def writing(path: FilePath, base: Folder, configs: Configs) -> Iterator[Path]:
    """A draft with the base's files, which gets the weights and then becomes the folder.

    `configs` has keys to set in each JSON file, a list to replace it, or None to leave it out.
    """
    check_destination(path, base)
    known = [name for name in COMPANIONS if name.endswith(".json")]
    if unknown := [name for name in configs if name not in known]:
        raise ValueError(f"configs names {quote_some(unknown)}, but may name only {known}.")
    files = {n: x for n, x in base.files.items() if n != MANIFEST and n not in configs}
    for name, keys in configs.items():
        if keys is not None and name != MANIFEST:
            files[name] = _json(keys if isinstance(keys, list) else base.config(name) | dict(keys))
    with replacing_folder(path) as draft:
        for name in (*files, base.model_name):
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (draft / name).write_bytes(content)
        yield draft
        listed = {"version": FOLDER.version, "files": sorted(_files_in(draft))}
        (draft / MANIFEST).write_bytes(_json({**(configs.get(MANIFEST) or {}), **listed}))
        # Writing a large model takes a while, in which the folder may have got other files.
        check_destination(path, base)


def _json(config: object) -> bytes:
    return json.dumps(config, indent=2).encode() + b"\n"


def _files_in(folder: Path) -> set[str]:
    """With links to folders, which are not followed."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in paths if not is_litter(path.name)}


def _written_in(folder: Path) -> set[str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        FOLDER.check(manifest["version"], "It")
        return {MANIFEST, *manifest["files"]}
    return set()
