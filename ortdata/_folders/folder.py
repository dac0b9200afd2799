"""What a model's folder holds besides weights, as a value that travels with the model."""

import base64
import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, Self, TypeVar

import onnx

from ortdata._excerpts import shorten
from ortdata._extras import require
from ortdata._formats import FOLDER
from ortdata._system import comparable

P = TypeVar("P", bound=PurePath)

MANIFEST, ADAPTER = "ortdata.json", "adapter.onnx_adapter"
# Any one of these shows a folder to be a model's.
_MARKS = (
    MANIFEST,
    *("genai_config.json", "preprocessor_config.json", "tokenizer.json", "tokenizer_config.json"),
)
# Any program may have a config.json. A model's has one of these keys.
_MODEL_KEYS = {"architectures", "id2label", "pretrained_cfg", "transformers_version"}
# No other file is downloaded or copied, so untuned weights cannot come along under any name.
COMPANIONS = (
    *_MARKS,
    *("config.json", "generation_config.json", "processor_config.json"),
    *("added_tokens.json", "special_tokens_map.json", "merges.txt", "vocab.json", "vocab.txt"),
    *("sentencepiece.bpe.model", "spiece.model", "spm.model", "tokenizer.model"),
    *("chat_template.jinja", "chat_template.json"),
    *("config_sentence_transformers.json", "modules.json", "sentence_bert_config.json"),
    "1_Pooling/config.json",
    *("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE"),
)
_KEY = "ortdata.folder"


@dataclass(frozen=True)
class Graft:
    """What `layers.with_head` has changed of a folder's model."""

    # A serialized graph that holds only the outputs from before.
    outputs: bytes
    # The present name of a value that had to give up its own to the head's output.
    renamed: dict[str, str]
    has_weights: bool


@dataclass(frozen=True)
class Folder:
    """The tokenizer and the configs of a model, in memory."""

    # For messages.
    name: str = ""
    # Where the ONNX file lies in it.
    model_name: str = "model.onnx"
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    # It tells the folder again, and gives no path away to those who get a checkpoint.
    place_digest: str = ""
    has_external_data: bool = False
    graft: Graft | None = None

    @classmethod
    def around(cls, model: Path, *, is_named: bool = False) -> Self:
        """That of an ONNX file. It is empty unless it looks like a model's, or the user says so."""
        roots = possible_roots(model := Path(model).absolute())
        # A saved folder may be named "onnx", and lie in another model's.
        roots = [model.parent] if (model.parent / MANIFEST).is_file() else roots
        root = next(filter(_is_of_model, roots), roots[0] if is_named else None)
        if root is None:
            return cls(model.parent.name, _with_suffix(model.name), {}, digest_of(model.parent))
        files = {name: (root / name).read_bytes() for name in COMPANIONS if (root / name).is_file()}
        name = root.name
        if root.parent.name == "snapshots":
            name = root.parent.parent.name.removeprefix("models--").replace("--", "/")
        return cls(name, _with_suffix(model.relative_to(root).as_posix()), files, digest_of(root))

    def config(self, name: str) -> Any:
        """What a JSON file holds, or an empty dict if it is missing."""
        try:
            config: Any = json.loads(self.files.get(name, b"{}"))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The {name} of {self.name!r} is not JSON: {error}.") from None
        if not (isinstance(config, dict) or name == "modules.json"):
            raise ValueError(f"The {name} of {self.name!r} holds {config!r:.60}, and no settings.")
        if name == MANIFEST and name in self.files:
            FOLDER.check(config.get("version"), f"The folder {self.name!r}")
        return config

    @property
    def has_adapter(self) -> bool:
        """Whether it was saved with its tuning in an adapter, which lies beside the model."""
        name = PurePosixPath(self.model_name).with_name(ADAPTER).as_posix()
        return {name, self.model_name} <= {*self.config(MANIFEST).get("files", ())}

    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` that neither pads nor truncates."""
        if "tokenizer.json" not in self.files:
            raise ValueError(
                f"The folder {self.name!r} has no tokenizer.json. Copy the model's own into it, or "
                "write one with transformers' AutoTokenizer.save_pretrained."
            )
        tokenizers = require("tokenizers", "text")
        try:
            tokenizer = tokenizers.Tokenizer.from_str(
                self.files["tokenizer.json"].decode("utf-8-sig")
            )
        except Exception as error:  # The library has no class of its own.
            raise ValueError(
                f"The tokenizer.json of {self.name!r} cannot be read: {shorten(error)}."
            ) from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def attach(self, model: onnx.ModelProto) -> None:
        """Store it in the model, for `pop` to find."""
        stored = {"version": FOLDER.version} | asdict(self)
        text = json.dumps(stored, default=lambda content: base64.b64encode(content).decode())
        model.metadata_props.add(key=_KEY, value=text)

    @classmethod
    def pop(cls, model: onnx.ModelProto) -> Self | None:
        """Take out of a model what `attach` has stored."""
        if (stored := FOLDER.pop(model, _KEY, "This model's folder")) is None:
            return None
        # The names are written to, and the model may be a stranger's.
        files, place = stored["files"], PureWindowsPath(stored["model_name"])
        stored["files"] = {n: base64.b64decode(files[n]) for n in COMPANIONS if n in files}
        if place.anchor or ".." in place.parts or place.suffix.lower() != ".onnx":
            raise ValueError(f"This model's folder is damaged: it names '{shorten(place)}'.")
        if graft := stored["graft"]:
            stored["graft"] = Graft(**graft | {"outputs": base64.b64decode(graft["outputs"])})
        return cls(**stored)


def possible_roots(model: P) -> list[P]:
    """Where an ONNX file's configs may lie, the likeliest first."""
    if model.parent.name == "onnx":
        return [model.parent.parent, model.parent]
    return list(model.parents[: 3 if model.name.startswith("model") else 1])


def digest_of(folder: Path) -> str:
    return hashlib.sha256(os.fsencode(comparable(folder))).hexdigest()


def _with_suffix(name: str) -> str:
    return name if PurePosixPath(name).suffix.lower() == ".onnx" else f"{name}.onnx"


def _is_of_model(folder: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return any((folder / name).is_file() for name in _MARKS) or not _MODEL_KEYS.isdisjoint(
            json.loads((folder / "config.json").read_bytes())
        )
    return False
