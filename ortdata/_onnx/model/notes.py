"""What a stored model records, so that importing it again repeats no guess."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import onnx

from ortdata._formats import MODEL_NOTES
from ortdata._onnx.model.model import Model

_KEY = "ortdata.notes"


@dataclass(frozen=True)
class Notes:
    """The default of a field is what a model had before the field existed."""

    constants: list[str]
    mirrored: list[str]
    # The file's element type for each weight that is stored wider than that.
    file_types: dict[str, int]
    frozen: list[str] = field(default_factory=list)
    guesses: dict[str, str] = field(default_factory=dict)
    scalars: list[str] = field(default_factory=list)
    copies: dict[str, str] = field(default_factory=dict)
    is_stored: bool = True

    @classmethod
    def of(cls, model: Model, mirrored: list[str], file_types: dict[str, int]) -> Self:
        constants, frozen, scalars = map(sorted, (model.constants, model.frozen, model.scalars))
        return cls(constants, mirrored, file_types, frozen, model.guesses, scalars, model.copies)

    @property
    def roles(self) -> dict[str, Any]:
        """The fields of `Model` that say what trains."""
        sets = {name: frozenset(getattr(self, name)) for name in ("constants", "frozen", "scalars")}
        return {**sets, "guesses": self.guesses, "copies": self.copies, "is_stored": self.is_stored}

    def attach(self, model: onnx.ModelProto) -> None:
        stored = {"version": MODEL_NOTES.version} | asdict(self)
        model.metadata_props.add(key=_KEY, value=json.dumps(stored))


def pop_notes(model: onnx.ModelProto) -> Notes | None:
    """Also gives the initializers back their types."""
    if (stored := MODEL_NOTES.pop(model, _KEY, "This stored model")) is None:
        return None
    notes = Notes(**stored)
    for stub in model.graph.initializer:
        stub.data_type = notes.file_types.get(stub.name, stub.data_type)
    return notes
