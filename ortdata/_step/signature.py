"""The names, types and shapes of a batch, to which a graph is specialised."""

from collections.abc import Sequence, Set
from typing import Any, NamedTuple, Protocol

import numpy as np

from ortdata._ir import Kind, Tensor, operator_of
from ortdata._onnx.model import Model, Port, all_nodes
from ortdata._step.objective import Objective, some_of
from ortdata._step.terms import Term
from ortdata.losses import without_trailing_ones

WEIGHT = "ortdata:sample_weight"
_PLACED = "ortdata:rows@"
# With as many nodes and elements of weights, compiling takes longer than exact shapes can win back.
MANY_NODES, MANY_WEIGHTS = 40, 2**20


class Field(NamedTuple):
    """One array of a batch. Axes with the same text have one length, known at run time."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...]


Signature = tuple[Field, ...]
# Each a field's name and an axis of it.
Axes = Set[tuple[str, int]]


class Placement(NamedTuple):
    """How an input whose first axis is not the rows travels in a batch, where it must be.

    Its `axis` of rows is moved to the front. If it has none, it is repeated for each row.
    """

    input: str
    axis: int | None

    @property
    def field(self) -> str:
        return f"{_PLACED}{self.axis}:{self.input}"

    @classmethod
    def of(cls, field: Any) -> "Placement":
        if not (isinstance(field, str) and field.startswith(_PLACED)):
            return cls(field, 0)
        axis, _, name = field.removeprefix(_PLACED).partition(":")
        return cls(name, int(axis) if axis.isdigit() else None)

    def by_rows(self, x: np.ndarray, rows: int) -> np.ndarray:
        return np.repeat(x[None], rows, 0) if self.axis is None else np.moveaxis(x, self.axis, 0)

    def shape(self, by_rows: tuple[Any, ...]) -> tuple[Any, ...]:
        """The input's own shape."""
        rows, *rest = by_rows
        return tuple(rest) if self.axis is None else (*rest[: self.axis], rows, *rest[self.axis :])

    def restored(self, x: Tensor) -> Tensor:
        if self.axis is None:
            return x.slice(0, 0, 1).reshape(x.shape[1:])
        return x.transpose(*self.shape(tuple(range(x.rank)))) if self.axis else x


class BatchParts(Protocol):
    """What the arrays of a batch are, as a loader's rows tell it."""

    keys: tuple[Any, ...] | None
    target_keys: tuple[Any, ...] | None
    has_target: bool
    has_weight: bool


def _input_names(objective: Objective, keys: Sequence[Any] | None, needed: list[str]) -> list[str]:
    """The model's input for each array of X, whose keys are None if it is a plain array."""
    names = needed[:1] if keys is None else list(keys)
    if unknown := [
        name for name in names if Placement.of(name).input not in objective.model.inputs
    ]:
        raise ValueError(
            f"X has {some_of(unknown)}, but the model's inputs are "
            f"{some_of(list(objective.model.inputs))}."
        )
    return names


def prediction_names(objective: Objective, rows: BatchParts) -> list[str]:
    """The graph's input for each of X's arrays."""
    names = _input_names(objective, rows.keys, objective.output_inputs)
    _require_inputs(names, objective.output_inputs)
    return names


def scoring_names(objective: Objective, rows: BatchParts) -> list[str]:
    """The graph's input for each of X's arrays, y's and the weights."""
    names = _input_names(objective, rows.keys, objective.scored_inputs)
    if objective.loss_is_output:
        names += _fed_by_target(objective, rows, names)
    else:
        names += _target_names(objective.terms, rows)
    _require_inputs(names, objective.scored_inputs)
    return names + [WEIGHT] * rows.has_weight


def _fed_by_target(objective: Objective, rows: BatchParts, names: list[str]) -> list[str]:
    """The inputs that y is for, where the model computes its own loss."""
    unfed = _unfed(names, objective.scored_inputs)
    if rows.has_target and not unfed:
        output = objective.terms[0].output
        raise ValueError(f"y is given, but X feeds every input of output {output!r}.")
    if unknown := [key for key in rows.target_keys or () if key not in unfed]:
        raise ValueError(f"y has {some_of(unknown)}, but X leaves only {some_of(unfed)} to feed.")
    return list(rows.target_keys or unfed[: rows.has_target])


def _target_names(terms: list[Term], rows: BatchParts) -> list[str]:
    takers = {term.output: term.target for term in terms if term.takes_target}
    needed = [term.output for term in terms if term.needs_target]
    if not rows.has_target:
        if needed:
            raise ValueError(
                "The loss needs a target, but the data has no y. A batch is (X, y) or "
                "(X, y, sample_weight)."
            )
        return []
    if not takers:
        raise ValueError("y is given, but the loss takes no target. Leave it out.")
    keys = list(rows.target_keys or needed[:1] or takers)
    is_ambiguous = rows.target_keys is None and len(keys) > 1
    if is_ambiguous or not set(needed) <= set(keys) <= set(takers):
        found = "is one array" if rows.target_keys is None else f"has {some_of(keys)}"
        raise ValueError(
            f"y {found}, but must be a dict with an array for each of {some_of(list(takers))}."
        )
    return [takers[key] for key in keys]


def _require_inputs(names: Sequence[str], needed: list[str]) -> None:
    if missing := _unfed(names, needed):
        raise ValueError(
            f"Nothing feeds the model's input {some_of(missing)}. Give X as a dict with an array "
            f"for each of {some_of(needed)}."
        )


def _unfed(fields: Sequence[str], needed: list[str]) -> list[str]:
    fed = {Placement.of(field).input for field in fields}
    return [name for name in needed if name not in fed]


def fitted_shape(name: str, shape: tuple[Any, ...], port: Port) -> tuple[Any, ...]:
    """The shape in which the input takes this array. A vector and a column count as the same."""
    if port.shape is None:
        return shape
    fitted = shape
    if len(shape) != len(port.shape) and len(without_trailing_ones(shape)) == 1:
        fitted = (shape[0], *[1] * (len(port.shape) - 1))
    if len(fitted) != len(port.shape) or any(
        isinstance(found, int) and wanted not in (None, found)
        for found, wanted in zip(fitted[1:], port.shape[1:], strict=True)
    ):
        takes = ", ".join("any" if dim is None else str(dim) for dim in port.shape)
        raise ValueError(
            f"A batch for the model's input {name!r:.200} has shape {shape}, but that input takes "
            f"shape ({takes})."
        )
    return fitted


def dynamic_axes(model: Model, exact: Signature) -> Axes:
    """The axes to leave dynamic from the first batch on. A model that compiles quickly has none.

    They are the rows and the axes that the file leaves dynamic, with a target's that match those.
    """
    elements = sum(x.size for x in model.weights.values())
    if model.fixed_rows or len(model.nodes) < MANY_NODES or elements < MANY_WEIGHTS:
        return set()
    axes = {(field.name, 0) for field in exact}
    # The shapes after a window are not known, and it has a kernel only where they are.
    if has_windows(model):
        return axes
    ports = {field: model.inputs.get(Placement.of(field.name).input) for field in exact}
    lengths = set()
    for field, port in ports.items():
        shape: Any = field.shape
        stated = port.shape if port and port.shape and Placement.of(field.name).axis == 0 else ()
        for axis, dim in enumerate(stated[1:], len(shape) - len(stated) + 1):
            # A length of 1 may be broadcast.
            if dim is None and axis > 0 and shape[axis] != 1:
                axes.add((field.name, axis))
                # Labels that are shifted by a token are one shorter.
                lengths |= {shape[axis], max(shape[axis] - 1, 2)}
    targets = (field for field, port in ports.items() if port is None)
    return axes | {(field.name, 1) for field in targets if lengths.intersection(field.shape[1:2])}


def has_windows(model: Model) -> bool:
    kinds = Kind.CONVOLUTION | Kind.POOLING
    return any(operator_of(node).kind in kinds for node in all_nodes(model.nodes))


class Specialiser:
    """Chooses the signature to build a graph for, so that a few graphs serve any stream of shapes.

    A small network's graph is fastest for exact shapes, and a loader needs two: a full batch and a
    short one. Past that, each axis that has varied is dynamic, as those in `dynamic` are from the
    start. Axes that have always been equal share a name, so a signature never claims more than the
    batches have shown. It adds to `seen`, from which another would choose the same.
    """

    MAX_EXACT = 4

    def __init__(self, seen: list[Signature], dynamic: Axes = frozenset()) -> None:
        self._seen, self._dynamic = seen, dynamic
        self._general = self._generalised()

    def choose(self, exact: Signature) -> Signature:
        if not (_covers(self._general, exact) if self._general else exact in self._seen):
            self._seen.append(exact)
            self._general = self._generalised()
        return self._general or exact

    def _generalised(self) -> Signature | None:
        rows_alone = len({tuple(field.shape[1:] for field in seen) for seen in self._seen}) == 1
        if rows_alone and len(self._seen) <= self.MAX_EXACT and not self._dynamic:
            return None
        names: dict[tuple[Any, ...], str] = {}
        fields = []
        for same in zip(*self._seen, strict=True):
            shape = ["rows"]
            for axis, history in enumerate(zip(*(x.shape[1:] for x in same), strict=True), 1):
                is_fixed = len(set(history)) == 1 and (same[0].name, axis) not in self._dynamic
                shape.append(
                    history[0] if is_fixed else names.setdefault(history, f"n{len(names)}")
                )
            fields.append(same[0]._replace(shape=tuple(shape)))
        return tuple(fields)


def _covers(general: Signature, exact: Signature) -> bool:
    lengths: dict[str, Any] = {}
    return all(
        found == (lengths.setdefault(dim, found) if isinstance(dim, str) else dim)
        for loose, field in zip(general, exact, strict=True)
        for dim, found in zip(loose.shape, field.shape, strict=True)
    )
