"""What ties a model to a table. It is stored, as JSON, in the model's metadata."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import onnx

from ortdata._formats import TABLE_MODEL
from ortdata._migrations import table_model
from ortdata._onnx.model import Port
from ortdata.data import NA_WORDS, Column, Reading
from ortdata.tabular._encoding.categories import Codebook, as_texts
from ortdata.tabular._encoding.dates import check_times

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

    def indices(self, labels: Iterable[Any]) -> dict[Any, int]:
        """The place of the class that each label is or spells. Other labels are left out."""
        distinct, book = list(dict.fromkeys(labels)), self._codebook
        codes = zip(distinct, map(book.code, as_texts(distinct)), strict=True)
        found = {label: code for label, code in codes if code is not None}
        return found | {label: index for index, label in enumerate(self.classes or ())}

    @cached_property
    def _codebook(self) -> Codebook:
        return Codebook(as_texts(self.classes or ()), ())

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
    # By column, how training read texts as numbers, dates or durations.
    readings: dict[str, Reading] = field(default_factory=dict)
    categories: dict[str, list[str]] = field(default_factory=dict)

    @property
    def target_columns(self) -> list[str]:
        return [column for target in self.targets for column in target.columns]

    @cached_property
    def codebooks(self) -> dict[str, Codebook]:
        return {name: Codebook(known, self.missing) for name, known in self.categories.items()}

    def record(self, readings: Mapping[str, Reading]) -> None:
        """Note how training read the columns. What an earlier training noted stays."""
        classes = {target.columns[0] for target in self.targets if target.classes}
        for name in (*self.types, *self.target_columns):
            reading = readings.get(name, Reading("text"))
            if reading.kind == "number":
                # A typed column has no unit either.
                reading = reading._replace(unit=reading.unit or "")
            if reading.kind not in ("text", "file") and name not in classes:
                self.readings.setdefault(name, reading)

    def reading(self, column: str) -> Reading:
        """How the texts of an input, or of a target of numbers, are read as in training."""
        kind = self.types.get(column, "number")
        if kind in ("text", "time"):
            return self.text_reading(self.categories.get(column, ()))
        return self.readings.get(column, Reading(kind))

    def text_reading(self, known: Iterable[str]) -> Reading:
        """A model that was fitted on a DataFrame may know a text such as NA."""
        words = NA_WORDS if self.missing is None else self.missing
        return Reading("text", missing=tuple(sorted(set(words).difference(known))))

    @classmethod
    def read(cls, model: onnx.ModelProto) -> Self | None:
        text = next((entry.value for entry in model.metadata_props if entry.key == KEY), None)
        if text is None:
            return None
        try:
            stored = json.loads(text)
            version = TABLE_MODEL.check(stored.pop("version"), "it")
            stored = table_model.upgraded(stored, version, model.graph)
            stored["readings"] = {name: Reading(**own) for name, own in stored["readings"].items()}
            targets = [Target.from_json(each) for each in (stored, *stored.pop("more_targets", ()))]
            return cls(targets=targets, **stored)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"The model's metadata {KEY!r} cannot be read: {error}") from error

    def write(self, model: onnx.ModelProto) -> None:
        first, *more = (target.to_json() for target in self.targets)
        rest = {x.name: getattr(self, x.name) for x in fields(self) if x.name != "targets"}
        rest["readings"] = {name: own._asdict() for name, own in self.readings.items()}
        stored = {"version": TABLE_MODEL.version} | first | {"more_targets": more} | rest
        entries = {entry.key: entry.value for entry in model.metadata_props}
        onnx.helper.set_model_props(model, entries | {KEY: json.dumps(stored)})

    def feeds(self, ports: Mapping[str, Port], values: Mapping[str, Column]) -> dict[str, Any]:
        """The model's inputs for a block of the table's rows."""
        return {
            name: _fitted(
                {key: self._checked(key, values[key]) for key in columns}, name, ports[name]
            )
            for name, columns in self.inputs.items()
        }

    def _checked(self, name: str, column: Column) -> np.ndarray:
        """With each category in the one spelling that the graph of every format knows."""
        values = regular(column, name)
        if self.types[name] == "time":
            check_times(values, name, self.missing)
        if name in self.categories:
            texts = values.tolist() if values.dtype == object else as_texts(values.tolist())
            known = {text: self.codebooks[name].respelt(text) for text in set(texts)}
            return np.array([*map(known.__getitem__, texts)], object)
        return values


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


def _fitted(columns: dict[str, np.ndarray], name: str, port: Port) -> np.ndarray:
    arrays = [_as_input(column, key, port.dtype) for key, column in columns.items()]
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
    is_cast = dtype.kind in "biu" and array.dtype.kind == "f"
    if is_cast and not ((array == np.floor(array)) & (abs(array) < 2**53)).all():
        raise ValueError(
            f"The model takes {name!r} as {dtype}, but it has missing values, fractions or "
            "numbers of more digits than are read exactly."
        )
    return array.astype(dtype, copy=False)
