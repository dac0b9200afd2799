"""Folders of sequences, with a JSON file for each frame."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ortdata._excerpts import quote, shorten
from ortdata.data import _trees
from ortdata.data._container import Container
from ortdata.data._dataset import Dataset
from ortdata.data._sources import images
from ortdata.data._stage import Source
from ortdata.data._trees import Tree

Sequences = dict[str, dict[int, Path]]

_FRAME_NAME = re.compile(r"(.*?)[-_. ]*([0-9]+)\.json", re.IGNORECASE)
_FRAMES_SAMPLED_FOR_TYPES = 256
_MAX_NESTING = 32
_KINDS = {bool: "numbers", int: "numbers", float: "numbers", str: "text", dict: "objects"}


def read_sequences(
    folder: str | os.PathLike[str],
    *,
    preload: bool = False,
    prune: Iterable[str] = (),
    skip_sequences: Iterable[str] = (),
    skip_frames: Iterable[tuple[str, int]] = (),
    postprocess: Callable[[Container], Any] | None = None,
    decode: bool = True,
    normalize: bool = False,
) -> Dataset:
    """A Dataset of frames, whose `window` never crosses a sequence or a missing frame.

    A frame is a JSON object in a file whose name ends in the frame's number: either
    ``<sequence>/<frame>.json`` or ``<sequence>_<frame>.json``. Other files are not frames. A
    string that names an image or ``.npy`` file, from the frame's folder or from `folder`, is
    replaced by its array. Images are (channels, height, width).

    Parameters
    ----------
    folder : path
    preload : bool, default False
        Read everything into memory now, rather than on demand.
    prune : list of str
        Keys or chains to leave out. Their files are not read.
    skip_sequences : list of str
        Names of sequences to leave out.
    skip_frames : list of (str, int)
        Frames to leave out, by sequence and number. Each counts as a missing frame.
    postprocess : callable, optional
        Takes each frame's Container, and returns the element.
    decode : bool, default True
        If False, a file's absolute path is given in place of its array.
    normalize : bool, default False
        Give images as float32 in [0, 1].
    """
    root = Path(folder).absolute()
    sequences = _without(_find_frames(root), _listed(skip_sequences), list(skip_frames))
    paths = [path for frames in sequences.values() for path in frames.values()]
    numbers = [list(frames) for frames in sequences.values()]
    source = FrameSource(root, paths, numbers, _listed(prune), decode, normalize)
    if not source.chains:
        raise ValueError(f"{paths[0]} has no keys{' left' if source.prune else ''}.")
    dataset = Dataset(source)
    if postprocess is not None:
        dataset = dataset.map(postprocess)
    return dataset.cache() if preload else dataset


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _find_frames(root: Path) -> Sequences:
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder.")
    sequences: Sequences = {}
    for folder, files in _visible_files(root):
        by_prefix: Sequences = defaultdict(dict)
        for match in filter(None, map(_FRAME_NAME.fullmatch, files)):
            path = folder / match[0]
            if (twin := by_prefix[match[1]].setdefault(int(match[2]), path)) != path:
                raise ValueError(f"{twin} and {path} are both frame {int(match[2])}. Remove one.")
        for prefix, frames in by_prefix.items():
            is_named_by_folder = len(by_prefix) == 1 and folder != root
            name = (folder if is_named_by_folder else folder / prefix).relative_to(root).as_posix()
            if sequences.setdefault(name, dict(sorted(frames.items()))) != frames:
                raise ValueError(f"Both a folder and files in {root} hold a sequence {name!r}.")
    if not sequences:
        raise ValueError(f"{root} holds no frames, such as walk/000.json or walk_000.json.")
    return {name: sequences[name] for name in sorted(sequences, key=_natural_order)}


def _visible_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, list[str]]]:
    entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    yield folder, [entry.name for entry in entries if not entry.is_dir()]
    above = (*above, folder.resolve())
    for entry in entries:
        if entry.is_dir() and Path(entry).resolve() not in above:
            yield from _visible_files(Path(entry), above)


def _natural_order(name: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def _without(sequences: Sequences, names: list[str], frames: list[tuple[str, int]]) -> Sequences:
    if not all(isinstance(frame, tuple | list) and len(frame) == 2 for frame in frames):
        raise TypeError(f"skip_frames is {frames!r}, but must be a list of (sequence, number).")
    for name in [*names, *(name for name, _ in frames)]:
        if name not in sequences:
            raise ValueError(f"No sequence is named {name!r}. The first are {[*sequences][:10]}.")
    for name, number in dict.fromkeys((name, number) for name, number in frames):
        if sequences[name].pop(number, None) is None:
            raise ValueError(f"The sequence {name!r} has no frame {number!r} to skip.")
    kept = {name: found for name, found in sequences.items() if found and name not in names}
    if not kept:
        raise ValueError("Every frame is skipped, but a Dataset of sequences needs at least one.")
    return kept


class FrameSource(Source, kind="frames"):
    """A row for each JSON file, with the arrays that it names. `numbers` are by sequence."""

    def __init__(
        self,
        root: Path,
        paths: list[Path],
        numbers: list[list[int]],
        prune: list[str],
        decode: bool,
        normalize: bool,
    ) -> None:
        self.root, self.paths, self.numbers = root, paths, numbers
        self.prune, self.decode, self.normalize = prune, decode, normalize

    @cached_property
    def chains(self) -> list[str]:
        return [chain for chain, _ in _parse(self.paths[0]).prune(*self.prune, empty=True).flat()]

    def count(self) -> int:
        return len(self.paths)

    def rows(self, indices: np.ndarray) -> Tree:
        return _trees.stack([self._load(self.paths[index]) for index in indices.tolist()])

    def file_sizes(self) -> list[int]:
        return [len(numbers) for numbers in self.numbers]

    def run_sizes(self) -> list[int]:
        sizes = []
        for numbers in self.numbers:
            breaks = np.flatnonzero(np.diff(numbers) != 1) + 1
            sizes += [stop - start for start, stop in pairwise([0, *breaks, len(numbers)])]
        return sizes

    def fingerprint(self) -> object:
        named = [
            self._locate(name, path)
            for path in self.paths
            for _, value in self._frame(path).flat()
            for name in _file_names(value)
        ]
        files = named if self.decode else [str(file) for file in named]
        return self.paths, files, self.numbers, self.prune, self.normalize

    @cached_property
    def _usual(self) -> dict[str, "_KeyType"]:
        usual = {chain: _KeyType() for chain in self.chains}
        for path in self.paths[:: -(-len(self.paths) // _FRAMES_SAMPLED_FOR_TYPES)]:
            # A bad frame is reported when it is read.
            with suppress(ValueError, OSError):
                for chain, value in self._frame(path).flat():
                    usual[chain].learn(value, path)
        return usual

    def _frame(self, path: Path) -> Container:
        frame = _parse(path)
        frame = frame.prune(*filter(frame.__contains__, self.prune), empty=True)
        if differing := {chain for chain, _ in frame.flat()} ^ set(self.chains):
            raise ValueError(
                f"Only one of {path} and {self.paths[0]} has the keys "
                f"{shorten(sorted(differing))}. All frames need the same keys; prune leaves "
                "some out."
            )
        return frame

    def _load(self, path: Path) -> Container:
        return self._frame(path).map(lambda value, chain: self._convert(value, chain, path))

    def _convert(self, value: Any, chain: str, path: Path) -> Any:
        usual = self._usual[chain]
        if usual.kinds and (odd := _kinds(value) - usual.kinds):
            raise ValueError(
                f"{quote(chain)} holds {' and '.join(sorted(odd))} in {path}, but only "
                f"{' and '.join(sorted(usual.kinds))} in {usual.example}. A key needs one type in "
                "all frames, with null for a missing value."
            )
        if names := _file_names(value):
            files = [self._locate(name, path) for name in names]
            column: Any = np.array([str(file) for file in files], object)
            if self.decode:
                column = _trees.stack_column(
                    [images.decode(each, self.normalize) for each in files]
                )
            return column if isinstance(value, list) else column[0]
        return _as_array(value, usual.has_floats)

    def _locate(self, name: str, frame: Path) -> Path:
        relative = name.strip().replace("\\", "/")
        for folder in (frame.parent, self.root):
            if os.path.isfile(folder / relative):
                return folder / relative
        raise FileNotFoundError(
            f"{frame} names {quote(name)}, which is neither beside it nor in {self.root}. "
            "Restore the file, or leave it out with prune or skip_frames."
        )


def _parse(path: Path) -> Container:
    try:
        frame = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(frame, dict):
        raise ValueError(f"{path} holds a {type(frame).__name__}, but a frame is a JSON object.")
    if _is_deeper_than(frame, _MAX_NESTING):
        raise ValueError(f"{path} nests values more than {_MAX_NESTING} deep, which is the limit.")
    return Container(frame)


def _is_deeper_than(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    entries = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper_than(entry, depth - 1) for entry in entries)


def _file_names(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return values if all(map(images.names_array_file, values)) else []


@dataclass
class _KeyType:
    """What a key holds. JSON may write 2.0 as 2, and a key should have one type in every batch."""

    kinds: set[str] = field(default_factory=set)
    example: Path | None = None
    has_floats: bool = False

    def learn(self, value: Any, path: Path) -> None:
        if not self.kinds:
            self.kinds, self.example = _kinds(value), path
        self.has_floats |= not _types(value).isdisjoint([float, type(None)])


def _types(value: Any) -> set[type]:
    return set().union(*map(_types, value)) if isinstance(value, list) else {type(value)}


def _kinds(value: Any) -> set[str]:
    return {_KINDS[found] for found in _types(value) if found in _KINDS}


def _as_array(value: Any, as_float: bool) -> Any:
    """Numbers are int64 or float64, and null is NaN."""
    if isinstance(value, list):
        column = _trees.stack_column(value)
        if isinstance(column, list) or column.dtype == object:
            return _trees.stack_column([_as_array(item, as_float) for item in value])
        return column.astype(float) if as_float and column.dtype.kind in "biu" else column
    if value is None:
        return np.nan
    return float(value) if as_float and isinstance(value, int) else value
