"""Runs a model whose batch size is fixed on any number of rows, where no gradient is needed."""

from collections.abc import Mapping, Sequence

from ortdata._autodiff import Mode
from ortdata._ir import Dim, ShapeError, Tensor, scan
from ortdata._onnx.model import Model
from ortdata._onnx.tracing.recompute import trace_recomputing
from ortdata._onnx.tracing.replay import trace


def trace_rows(
    model: Model, outputs: Sequence[str], given: Mapping[str, Tensor], mode: Mode
) -> list[Tensor]:
    """Like `trace`, for a batch that may not have the size that the model fixes."""
    size, names = model.fixed_rows, [name for name in model.inputs if name in given]
    rows = given[names[0]].shape[0] if size and names else size
    ports = ((model.inputs[name].shape or (), given[name].shape) for name in names)
    fits = all(stated[:1] in ((), (None,), found[:1]) for stated, found in ports)
    if size is None or rows is None or rows == size or fits:
        return (trace_recomputing if mode.recomputes else trace)(model, outputs, given, mode)
    if mode.training:
        raise _wrong_size(rows, size)
    return [_in_loop(model, output, given, mode, size) for output in outputs]


def _in_loop(
    model: Model, output: str, given: Mapping[str, Tensor], mode: Mode, size: int
) -> Tensor:
    names = [name for name in model.inputs if name in given]
    rows, ends_in_exp = given[names[0]].shape[0], False

    def run(_: object, parts: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        nonlocal ends_in_exp
        (y,) = trace(model, [output], {**given, **dict(zip(names, parts, strict=True))}, mode)
        if y.shape[:1] != (size,):
            raise _wrong_size(rows, size)
        # A loss looks for this link, and cannot see into the loop.
        moved = y.made_by("Reshape")
        link = (moved.inputs[0] if moved else y).made_by("Exp")
        ends_in_exp = link is not None
        return [], [link.inputs[0].reshape(y.shape) if link else y]

    (stacked,) = scan(run, [], [_in_chunks(given[name], size) for name in names])[1]
    joined = stacked.reshape([stacked.shape[0] * size, *stacked.shape[2:]]).slice(0, 0, rows)
    joined = joined.assuming([rows, *stacked.shape[2:]])
    return joined.exp() if ends_in_exp else joined


def _in_chunks(x: Tensor, size: int) -> Tensor:
    """The last chunk is filled up with rows from the start."""
    rows, graph = x.shape[0], x.graph
    chunks = (rows + (size - 1)) // size
    filled = x.op("Gather", graph.arange(chunks * size).op("Mod", rows))
    return filled.reshape([chunks, size, *x.shape[1:]])


def _wrong_size(rows: Dim, size: int) -> ShapeError:
    return ShapeError(
        f"A batch has {rows} rows, but the model fixes its batch size at {size} in a way that "
        f"cannot be freed. Give the loader batch_size={size} and last_batch='drop' or "
        "'overlap', or export the model with a dynamic batch axis."
    )
