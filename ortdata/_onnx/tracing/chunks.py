"""Runs a model whose batch size is fixed on any number of rows, a batch at a time."""

from collections.abc import Callable, Mapping, Sequence

from ortdata._autodiff import Call, Mode, Subgraph, scanned
from ortdata._ir import Dim, ShapeError, Tensor, before_link
from ortdata._onnx.model import Model, attribute
from ortdata._onnx.tracing.replay import trace

# Odd and large, so that no row shares its random samples with another step or rank.
_ROWS_APART = 2246822519


def trace_rows(
    model: Model, outputs: Sequence[str], given: Mapping[str, Tensor], mode: Mode
) -> list[Tensor]:
    """Like `trace`, for a batch that may not have the size that the model fixes."""
    size, names = model.fixed_rows, [name for name in model.inputs if name in given]
    rows = given[names[0]].shape[0] if size and names else size
    ports = ((model.inputs[name].shape or (), given[name].shape) for name in names)
    fits = all(stated[:1] in ((), (None,), found[:1]) for stated, found in ports)
    if size is None or rows is None or rows == size or fits:
        return trace(model, outputs, given, mode)
    # A larger batch may mix its rows, so that each part would teach something else than the whole.
    if mode.training and (size > 1 or any(attribute(n, "training_mode") for n in model.nodes)):
        raise _wrong_size(rows, size)
    weights = [name for name in given if name not in names]
    links: list[Callable[[Tensor], Tensor]] = []

    def run(parts: Sequence[Tensor], captured: Sequence[Tensor], i: Tensor | None) -> list[Tensor]:
        values = dict(zip([*names, *weights], [*parts, *captured], strict=True))
        results = trace(model, outputs, values, mode.in_iteration(i, _ROWS_APART))
        if any(y.shape[:1] != (size,) for y in results):
            raise _wrong_size(rows, size)
        scores, links[:] = zip(*map(_unlinked, results), strict=True)
        return list(scores)

    chunks = [_in_chunks(given[name], size) for name in names]
    settings = {"num_scan_inputs": len(chunks)}
    call = Call(chunks[0].graph, mode, 0, "Scan", chunks, names, settings, len(outputs))
    stacks = scanned(call, Subgraph([given[name] for name in weights], run))
    joined = (x.reshape([x.shape[0] * size, *x.shape[2:]]) for x in stacks)
    pairs = zip(links, joined, strict=True)
    return [link(y.slice(0, 0, rows).assuming([rows, *y.shape[1:]])) for link, y in pairs]


def _unlinked(y: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The scores, and their last function, to apply after the loop where a loss can undo it."""
    if (node := y.made_by("Softmax", "LogSoftmax")) and node["axis"] % y.rank:
        return node.inputs[0], lambda x: x.op(node.op, axis=node["axis"])
    op = next((op for op in ("Exp", "Sigmoid") if before_link(y, op) is not None), "Identity")
    scores = before_link(y, op)
    return y if scores is None else scores, lambda x: x.op(op)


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
