"""What ties a model to a table. It is stored, as JSON, in the model's metadata."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

import numpy as np
import onnx

from ortdata._formats import TABLE_MODEL
from ortdata._onnx.model import Port
from ortdata.data import Column

KEY = "ortdata.table"


@dataclass
class Target:
    """A column of classes, or all the columns of numbers, and the outputs that predict it."""

    columns: list[str]
    prediction: str = "prediction"
    probabilities: str | None = None
    # None means regression.
    classes: list[Any] | None = None
    # The values are ``scores * scale + offset``.
    offset: list[float] = field(default_factory=lambda: [0.0])
    scale: list[float] = field(default_factory=lambda: [1.0])

    @property
    def name(self) -> str:
        return " and ".join(map(repr, self.columns))

    @property
    def width(self) -> int:
        """How many of a new network's scores are this target's."""
        return len(self.classes or self.scale)

    @property
    def labels(self) -> np.ndarray:
        assert self.classes
        return np.array(self.classes, object if isinstance(self.classes[0], str) else None)

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        columns = stored.pop("columns")
        return {"target": columns[0] if len(columns) == 1 else columns} | stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Takes its own keys out of `stored`."""
        columns = stored.pop("target")
        own = {each.name: stored.pop(each.name) for each in fields(cls) if each.name in stored}
        return cls([columns] if isinstance(columns, str) else list(columns), **own)


@dataclass
class Card:
    """Which columns a model reads and predicts, and how."""

    # The columns that feed each input, side by side, and each column's type.
    inputs: dict[str, list[str]]
    types: dict[str, str]
    targets: list[Target]
    # The part between these two tensors is trained. With no `features`, it starts at the inputs.
    features: str | None = None
    scores: str | None = None
    # The spellings of a missing value that training was given.
    missing: list[str] | None = None
    # By column, "dmy" or "mdy" where training saw dates such as 06/11/2017.
    date_orders: dict[str, str] = field(default_factory=dict)
    # By column. Format 1 has none, and its graph matches a category only letter for letter.
    categories: dict[str, list[str]] = field(default_factory=dict)

    @property
    def target_columns(self) -> list[str]:
        return [column for target in self.targets for column in target.columns]

    @classmethod
    def read(cls, model: onnx.ModelProto) -> Self | None:
        text = next((entry.value for entry in model.metadata_props if entry.key == KEY), None)
        if text is None:
            return None
        try:
            stored = json.loads(text)
            TABLE_MODEL.check(stored.pop("version"), "it")
            targets = [Target.from_json(each) for each in (stored, *stored.pop("more_targets", ()))]
            return cls(targets=targets, **stored)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"The model's metadata {KEY!r} cannot be read: {error}") from error

    def write(self, model: onnx.ModelProto) -> None:
        first, *more = (target.to_json() for target in self.targets)
        rest = {name: value for name, value in vars(self).items() if name != "targets"}
        stored = {"version": TABLE_MODEL.version} | first | {"more_targets": more} | rest
        entries = {entry.key: entry.value for entry in model.metadata_props}
        onnx.helper.set_model_props(model, entries | {KEY: json.dumps(stored)})

    def feeds(self, ports: Mapping[str, Port], values: Mapping[str, Column]) -> dict[str, Any]:
        """The model's inputs for a block of the table's rows."""
        return {
            name: _fitted({column: values[column] for column in columns}, name, ports[name])
            for name, columns in self.inputs.items()
        }


def input_ports(model: onnx.ModelProto) -> dict[str, Port]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return {port.name: Port.of(port) for port in model.graph.input if port.name not in weights}


def regular(column: Column, name: str) -> np.ndarray:
    """One array, with durations in seconds."""
    if isinstance(column, list):
        shapes = " and ".join(map(str, list(dict.fromkeys(map(np.shape, column)))[:2]))
        raise ValueError(
            f"The rows of {name!r} have different shapes, such as {shapes}, but a model takes one."
        )
    return column / np.timedelta64(1, "s") if column.dtype.kind == "m" else column


def _fitted(columns: dict[str, Column], name: str, port: Port) -> np.ndarray:
    arrays = [_as_input(regular(column, key), key, port.dtype) for key, column in columns.items()]
    rows = len(arrays[0])
    array = arrays[0] if len(arrays) == 1 else np.hstack([a.reshape(rows, -1) for a in arrays])
    if port.shape is None:
        return array
    wanted = port.shape[1:]
    if len(wanted) == array.ndim - 1:
        if all(n in (None, found) for n, found in zip(wanted, array.shape[1:], strict=True)):
            return array
    elif wanted.count(None) <= 1:
        known, size = int(np.prod([n or 1 for n in wanted])), array.size // rows
        if size == known or (None in wanted and size % known == 0):
            return array.reshape(rows, *(n or -1 for n in wanted))
    raise ValueError(
        f"The model's input {name!r} takes rows of shape {wanted}, but the table gives "
        f"{array.shape[1:]} from {', '.join(map(repr, list(columns)[:12]))}."
    )


def _as_input(array: np.ndarray, name: str, dtype: np.dtype) -> np.ndarray:
    if array.dtype.kind == "M":
        return np.where(np.isnat(array), "", np.datetime_as_string(array, "s")).astype(object)
    if dtype.kind in "biu" and array.dtype.kind == "f" and not (array == np.floor(array)).all():
        raise ValueError(f"The model takes {name!r} as {dtype}, but it has gaps or fractions.")
    return array.astype(dtype, copy=False)
