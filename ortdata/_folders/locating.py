"""From a folder or a Hugging Face id to the path of one ONNX file."""

import errno
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import onnx
from google.protobuf.message import DecodeError

from ortdata._disk import FilePath, set_aside
from ortdata._excerpts import quote_some, shorten
from ortdata._extras import require
from ortdata._folders.folder import ADAPTER, COMPANIONS, possible_roots

T = TypeVar("T")

_PLAIN = ("model.onnx", "onnx/model.onnx")
_ID = r"(?P<id>[A-Za-z0-9][\w.-]{0,95}/\w[\w.-]{0,95})"
_ADDRESS = re.compile(rf"hf://{_ID}(@(?P<revision>[\w.-]+))?(/(?P<file>.+))?", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.(onnx|ort|pb|bin|pt|pth|ckpt|safetensors|json|zip|data)$", re.I)
_HOW_TO_EXPORT = (
    "Export one with `optimum-cli export onnx --model MODEL FOLDER`, or a chat model with "
    "`python -m onnxruntime_genai.models.builder -m MODEL -o FOLDER -p int4 -e cpu`."
)


def locate(model: FilePath, file: str | None = None) -> Path:
    """The ONNX file of a folder or a Hugging Face repository: `file`, or else the plain one."""
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model is {model!r:.80}, but must be a folder or a Hugging Face id.")
    if not isinstance(file, str | os.PathLike | None):
        raise TypeError(f"file is {file!r:.80}, but must name one of the folder's ONNX files.")
    file, title = file and Path(file).as_posix(), f"'{shorten(os.fspath(model))}'"
    if address := _address(model):
        return _download(address["id"], address["revision"], file or address["file"])
    if os.path.isdir(model := os.path.expanduser(model)):
        return Path(model, _choose(_listed(Path(model)), file, f"The folder {title}"))
    if not os.path.exists(model):
        reason = "No such file or folder (a Hugging Face id is written owner/name)"
        if hidden := set_aside(model):
            reason = f"A save was killed. Rename '{hidden[0]}' to get back what was at this path"
        raise FileNotFoundError(errno.ENOENT, reason, shorten(os.fspath(model)))
    if file:
        raise ValueError(f"file is {file!r}, but the model {title} is a file itself, no folder.")
    return Path(model)


def names_folder(source: object) -> bool:
    """Whether a model is given as a folder or an id, and not as a file or in memory."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = os.path.expanduser(source)
    is_set_aside = not os.path.exists(path) and set_aside(path)
    return bool(os.path.isdir(path) or is_set_aside or _address(source))


def located(source: T) -> T | Path:
    """The ONNX file if the source `names_folder`, and else the source."""
    return (
        locate(source) if isinstance(source, str | os.PathLike) and names_folder(source) else source
    )


def _address(model: FilePath) -> re.Match[str] | None:
    """None for all that is evidently a path, so that a typo in one is not sent anywhere."""
    if not isinstance(model, str):
        return None
    if model.startswith("hf://"):
        return _ADDRESS.fullmatch(model)
    is_id = re.fullmatch(_ID, model, re.ASCII) and not _FILE_SUFFIX.search(model)
    is_id = is_id and not os.path.lexists(model.partition("/")[0])
    return _ADDRESS.fullmatch(f"hf://{model}") if is_id else None


def _listed(folder: Path) -> list[str]:
    found = (
        path for depth in range(3) for path in folder.glob("*/" * depth + "*.[oO][nN][nN][xX]")
    )
    names = (path.relative_to(folder).as_posix() for path in found if path.is_file())
    # macOS leaves a hidden twin beside each file that it copies to another file system.
    return [name for name in names if "/." not in f"/{name}"]


def _choose(names: Collection[str], file: str | None, title: str) -> str:
    """Quantized and optimized files are named as the plain one, with something added."""
    if not (names := sorted(name for name in names if name.lower().endswith(".onnx"))):
        raise ValueError(f"{title} holds no ONNX file. {_HOW_TO_EXPORT}")
    if file:
        fitting = [file] if file in names else [n for n in names if n.endswith(f"/{file}")]
        if len(fitting) != 1:
            raise ValueError(f"file is {file!r}, but must be one of {quote_some(names)}.")
        return fitting[0]
    variant = re.compile(re.escape((shortest := min(names, key=len))[:-5]) + r"[._-]\D")
    plain = [name for name in _PLAIN if name in names]
    if not plain and not all(map(variant.match, names)):
        raise ValueError(
            f"{title} holds several ONNX files, and none is the plain one: {quote_some(names)}. "
            "Choose one with file=, or give Trainer its path, or hf://owner/name/FILE."
        )
    return plain[0] if plain else shortest


def _download(repository: str, revision: str | None, file: str | None) -> Path:
    """Fetch one ONNX file, its external data and the configs. Offline, the cache serves."""
    hub: Any = require("huggingface_hub", "hub")
    try:
        names = hub.list_repo_files(repository, revision=revision)
    except Exception as error:  # Their classes differ with the library's HTTP client.
        wanted = [file, f"onnx/{file}"] if file else _PLAIN
        cached = (hub.try_to_load_from_cache(repository, n, revision=revision) for n in wanted)
        if found := [each for each in cached if isinstance(each, str)]:
            return Path(found[0])
        raise OSError(
            f"There is no folder '{repository}', and Hugging Face gave no model of that id: "
            f"{shorten(' '.join(str(error).split()))}"
        ) from error
    chosen = PurePosixPath(_choose(names, file, f"The repository '{repository}'"))

    def fetch(*wanted: PurePosixPath) -> Path:
        patterns = sorted({*map(str, wanted)}.intersection(names))
        return Path(hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))

    # The model comes last, so that a cache that has it has the configs too.
    roots = possible_roots(chosen)
    fetch(chosen.with_name(ADAPTER), *(root / name for root in roots for name in COMPANIONS))
    path = fetch(chosen) / chosen
    if locations := external_data(path):
        fetch(*(chosen.parent / location for location in locations))
    return path


def external_data(path: Path) -> list[str]:
    """The files that a model keeps weights in, relative to it. Its reader reports any damage."""
    try:
        graphs = [onnx.load(path, format="protobuf", load_external_data=False).graph]
    except DecodeError:
        return []
    tensors = []
    for graph in graphs:
        attributes = [each for node in graph.node for each in node.attribute]
        graphs += [each.g for each in attributes if each.HasField("g")]
        tensors += [*graph.initializer, *(each.t for each in attributes)]
    return sorted({x.value for each in tensors for x in each.external_data if x.key == "location"})
