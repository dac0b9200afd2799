"""Attention on the tensor cores, with no matrix of scores in memory."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from ortdata._backends.cuda.stages import MAX_ELEMENTS, LaunchPart, blocks_for, emit, literal
from ortdata._backends.cuda.sums import summed
from ortdata._backends.native.assembler import Assembler
from ortdata._backends.native.buffers import Buffer, Strided
from ortdata._backends.native.lowerings.attention import laid_out_like
from ortdata._ir import Node, typical

# A warp holds its rows in registers.
_MAX_DEPTH = 128
# `kBand` in attention.cuh.
_BAND = 128
# For each result, what its gradient needs: each query's largest score, and 1 / its sum.
Statistics = dict[Buffer, list[Strided]]


def suits_a_kernel(node: Node, tensor_cores: bool) -> bool:
    return tensor_cores and max(node.inputs[at].shape[-1] for at in (0, 2)) <= _MAX_DEPTH


def attention(
    statistics: Statistics, assembler: Assembler, node: Node, *inputs: Any
) -> list[Strided]:
    q, k, v = inputs[:3]
    y = laid_out_like(assembler, q, (*q.shape[:-1], v.shape[-1]))
    statistics[y.buffer] = [assembler.empty(q.dtype, (*q.shape[:-1], 1)) for _ in range(2)]
    call = _Call(assembler, node, inputs)
    loads = [call.load(q, "query"), call.load(k, "key"), call.load(v, "key")]
    stores = [call.store(x, "query") for x in (y, *statistics[y.buffer])]
    emit(assembler, [call.finish("attend", "query", [*loads, *stores])])
    return [y]


def attention_gradient(
    statistics: Statistics, assembler: Assembler, node: Node, *inputs: Any
) -> list[Any]:
    """A stage for each gradient, which computes the scores again. So none needs atomics."""
    q, k, v, bias, *_, y, grad = inputs
    outward = assembler.empty(q.dtype, (*q.shape[:-1], 1))
    emit(assembler, summed(grad, y, outward))

    def of(name: str, side: str, out: Strided) -> Strided:
        call = _Call(assembler, node, inputs)
        loads = [call.load(x, "query") for x in (q, grad, *statistics[y.buffer], outward)]
        loads += [call.load(x, "key") for x in (k, v)]
        emit(assembler, [call.finish(f"gradient<k{name}>", side, [*loads, call.store(out, side)])])
        return out

    def of_bias() -> Strided:
        scores = assembler.empty(q.dtype, (*q.shape[:-1], k.shape[-2]))
        if typical(scores.size) > MAX_ELEMENTS:
            raise ValueError(
                f"Training an attention bias needs {scores.size:,} scores, but the CUDA kernels "
                f"hold {MAX_ELEMENTS:,}. Use smaller batches with accumulate=, or "
                "kernels='standard'."
            )
        out = assembler.empty(q.dtype, [1] * (q.rank - bias.rank) + [*bias.shape])
        emit(assembler, summed(of("Bias", "query", scores), None, out))
        return assembler.reshape(out, bias.shape)

    sides = ("Queries", "query", q), ("Keys", "key", k), ("Values", "key", v)
    grads = [partial(of, a, b, laid_out_like(assembler, x, x.shape)) for a, b, x in sides]
    return [of_bias] * (bias is not None) + grads


class _Call:
    """Writes a stage. Its `batch` is a head of keys, and its queries are all that share that."""

    def __init__(self, assembler: Assembler, node: Node, inputs: Sequence[Any]) -> None:
        self._assembler, self._node, self._inputs = assembler, node, inputs
        self._stage = LaunchPart(affords=40)
        q, k = inputs[:2]
        self._groups, outer = k.shape[-3], q.rank - 2
        self._axes = {"batch": range(outer), "query": [outer, outer + 1], "key": [outer + 1]}
        self._counts = {"query": prod(q.shape[-3:-1]) // self._groups, "key": k.shape[-2]}

    def load(self, x: Strided, side: str) -> str:
        count = x.size * blocks_for(self._counts["key" if side == "query" else "query"], _BAND)
        value = self._stage.load(self._grouped(x), self._index(x, side), count=count)
        return f"[&](int batch, int {side}, int d) -> float {{ return {value}; }}"

    def store(self, x: Strided, side: str) -> str:
        line = self._stage.store(self._grouped(x), self._index(x, side), "value")
        return f"[&](int batch, int {side}, int d, float value) {{ {line} }}"

    def finish(self, function: str, side: str, arguments: Sequence[str]) -> LaunchPart:
        node, stage, (q, k, v, *_) = self._node, self._stage, self._inputs
        bias, gate, query_word, key_word = map(self._table, self._inputs[3:7])
        kept = "1"
        if query_word:
            is_kept = f"int(wrapping({query_word}) * wrapping({key_word})) > {node['threshold']}"
            kept = f"{is_kept} ? float({literal(float(node['kept_scale']))}) : 0"
        looked_up = f"Entry{{{bias or '0'}, {gate or '1'}, {kept}}}"
        numbers = ", ".join(map(str, [*self._counts.values(), q.shape[-1], v.shape[-1]]))
        settings = [f"float({literal(float(node[name]))})" for name in ("scale", "cap")]
        settings.append("true" if node["spares_masked_rows"] else "false")
        stage.blocks = prod(k.shape[:-2]) * blocks_for(self._counts[side], _BAND)
        # As `Attention::kShared`.
        widths = sum(blocks_for(x.shape[-1], 8) * 8 + 4 for x in (q, v))
        stage.shared = widths * (64 if widths <= 136 else 32)
        stage.lines = [
            f"const Attention<{numbers}, {stage.shared}> attention{{{', '.join(settings)}}};",
            f"attention.{function}(block, shared,",
            f"[&](int batch, int query, int key) {{ return {looked_up}; }},",
            ",\n".join(arguments) + ");",
        ]
        return stage

    def _table(self, x: Strided | None) -> str | None:
        if x is None:
            return None
        x = self._assembler.broadcast(x, [*self._inputs[0].shape[:-1], self._counts["key"]])
        return self._stage.load(self._grouped(x), self._axes | {"key": [x.rank]})

    def _index(self, x: Strided, side: str) -> dict[str, Any]:
        return {"batch": self._axes["batch"], side: self._axes[side], "d": [x.rank]}

    def _grouped(self, x: Strided) -> Strided:
        """With two axes for the heads: the groups, and those in a group."""
        sharing, stride = x.shape[-3] // self._groups, x.strides[-3]
        shape = [*x.shape[:-3], self._groups, sharing, *x.shape[-2:]]
        return x.viewed(shape, [*x.strides[:-3], stride * sharing, stride, *x.strides[-2:]])
