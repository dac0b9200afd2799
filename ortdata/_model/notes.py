"""What a stored model records, so that importing it again repeats no guess."""

import json
from dataclasses import asdict, dataclass

import onnx

_KEY = "ortdata.notes"
_VERSION = 1


@dataclass(frozen=True)
class Notes:
    constants: list[str]
    mirrored: list[str]
    # The file's element type for each weight that is stored wider than that.
    file_types: dict[str, int]

    def attach(self, model: onnx.ModelProto) -> None:
        model.metadata_props.add(key=_KEY, value=json.dumps({"version": _VERSION} | asdict(self)))


def pop_notes(model: onnx.ModelProto) -> Notes | None:
    """Also gives the initializers back their types."""
    entry = next((each for each in model.metadata_props if each.key == _KEY), None)
    if entry is None:
        return None
    stored = json.loads(entry.value)
    if (version := stored.pop("version")) > _VERSION:
        raise ValueError(
            f"This stored model has format {version}, but this ortdata reads up to {_VERSION}. "
            "Upgrade ortdata."
        )
    model.metadata_props.remove(entry)
    notes = Notes(**stored)
    for stub in model.graph.initializer:
        stub.data_type = notes.file_types.get(stub.name, stub.data_type)
    return notes
