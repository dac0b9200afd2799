"""What torch's dynamo exporter records about gradients, and ONNX's operators cannot say.

Each node's metadata quotes the call that it came from:

    %mul : ... call_function[target=torch.ops.aten.mul.Tensor](args = (%linear, %detach), ...)

The exporter drops a `detach`, so that it shows only as the name of an argument. Nothing shows one
that only another dropped call reads, as in `x.detach().clone()`, nor a `no_grad` block.
"""

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import onnx

from ortdata._autodiff import UnsupportedOperatorError
from ortdata._ir import Tensor
from ortdata._onnx.model import Model, all_nodes, label, subgraphs

_DETACH = re.compile(r"detach_*\d*")
# How torch.export names parameters, buffers and constants.
_STORED = ("p_", "b_", "c_")
_EMBEDDING = re.compile(r"aten\.embedding\.default\]\(args = \(%\w+, %\w+, (-?\d+)(, True)?")


def _record(node: onnx.NodeProto) -> str:
    return next((x.value for x in node.metadata_props if x.key == "pkg.torch.onnx.fx_node"), "")


def with_embedding_options(node: onnx.NodeProto, indices: Tensor, rows: Tensor) -> Tensor:
    """A Gather's rows, with the gradient that `padding_idx` and `scale_grad_by_freq` give."""
    if not (found := _EMBEDDING.search(_record(node))) or found.groups() == ("-1", None):
        return rows
    share = (~indices.equals(int(found[1]))).cast(rows.dtype)
    if found[2]:
        flat = indices.reshape([indices.size])
        _, _, places, counts = rows.graph.ops("Unique", 4, flat.cast(np.int64))
        share = share / counts.op("Gather", places).cast(rows.dtype).reshape(indices.shape)
    return rows.graph.alias(rows, [rows], lambda _, grad: (grad * share.unsqueeze(-1),))


def with_unclear_gradient(node: onnx.NodeProto, x: Any) -> Any:
    """An output of the node, through which a gradient is refused."""

    def refuse(*_: object) -> NoReturn:
        raise UnsupportedOperatorError(
            f"Node {label(node)} reads a value that torch detached, but the exporter's optimizer "
            "has merged it with one that was not. Export the model with optimize=False."
        )

    return x.graph.alias(x, [x], refuse) if isinstance(x, Tensor) and x.is_float else x


def detached_inputs(model: Model) -> dict[str, set[int] | None]:
    """By a node's first output, the places of its detached inputs, or None if those are unclear."""
    found: dict[str, set[int] | None] = {}
    bodies = (body.node for node in all_nodes(model.nodes) for body in subgraphs(node))
    for nodes in (model.nodes, *bodies):
        if any("%detach" in _record(node) for node in nodes):
            found |= _Calls(nodes, model.weights).detached_inputs()
    return found


class _Read(NamedTuple):
    """An input of a node, which is known by its first output."""

    reader: str
    place: int
    value: str


class _Calls:
    """The calls of torch behind a graph's nodes, by name. A call may have become several nodes."""

    def __init__(self, nodes: Sequence[onnx.NodeProto], weights: Container[str]) -> None:
        self._arguments: dict[str, list[str]] = {}
        # What each call reads from outside itself, in order.
        self._reads: dict[str, list[_Read]] = defaultdict(list)
        # The call behind each value. An input stands for itself, and a stored value has none.
        self._maker: dict[str, str | None] = {}
        for node in nodes:
            call, *arguments = re.findall(r"%(\w+)", _record(node)) or [f"?{node.output[0]}"]
            self._arguments[call] = arguments
            for place, value in enumerate(node.input):
                maker = self._maker.setdefault(value, None if value in weights else value)
                if value and maker != call:
                    self._reads[call].append(_Read(node.output[0], place, value))
            # The importer rearranges weights in nodes that have no record.
            is_computed = node.input and (arguments or any(map(self._maker.get, node.input)))
            self._maker |= dict.fromkeys(node.output, call if is_computed else None)

    def detached_inputs(self) -> dict[str, set[int] | None]:
        found: dict[str, Any] = defaultdict(set)
        merged = self._merged()
        for call, arguments in self._arguments.items():
            if _DETACH.fullmatch(call) or any(map(self._is_dropped, arguments)):
                reads = None if call in merged else self._detached(call)
                if reads is None:
                    found |= dict.fromkeys(read.reader for read in self._reads[call])
                for read in reads or ():
                    found[read.reader].add(read.place)
        return found

    def _is_dropped(self, argument: str) -> bool:
        return bool(_DETACH.fullmatch(argument)) and argument not in self._arguments

    def _detached(self, call: str) -> list[_Read] | None:
        arguments, reads = self._arguments[call], self._reads[call]
        if _DETACH.fullmatch(call) or all(map(self._is_dropped, arguments)):
            return reads
        if self._is_in_order(arguments, reads):
            return [x for name, x in zip(arguments, reads, strict=False) if self._is_dropped(name)]
        others = [
            read
            for read in reads
            if (maker := self._maker[read.value])
            and maker not in arguments
            and not self._replaces(maker, arguments)
        ]
        is_clear = len({x.value for x in others}) == len(set(filter(self._is_dropped, arguments)))
        return others if is_clear else None

    def _is_in_order(self, arguments: list[str], reads: list[_Read]) -> bool:
        """Whether the first reads are the arguments, as far as the record shows."""
        makers = [self._maker[read.value] for read in reads]
        # Two nodes that read one value may do so in either order.
        is_shared = len({(x.reader, x.value) for x in reads}) > len({x.value for x in reads})
        if is_shared or len(reads) < len(arguments) or any(makers[len(arguments) :]):
            return False
        return all(
            maker is None if name.startswith(_STORED) else name == maker or name not in makers
            for name, maker in zip(arguments, makers, strict=False)
        )

    def _merged(self) -> set[str]:
        """The calls that may stand for two, which differed only in what they detached.

        The optimizer keeps the first of two equal nodes. A reader of the second still names it.
        """
        merged = set()
        for call, arguments in reversed(self._arguments.items()):
            continues = call in merged and not any(x.startswith(_STORED) for x in arguments)
            for maker in filter(None, (self._maker[x.value] for x in self._reads[call])):
                if continues or self._replaces(maker, arguments):
                    merged.add(maker)
        return merged

    def _replaces(self, maker: str, arguments: list[str]) -> bool:
        """Whether the call is read in place of another of its function, which the file lacks."""
        lost = (name for name in arguments if name not in self._arguments)
        return maker not in arguments and _function(maker) in map(_function, lost)


def _function(call: str) -> str:
    return re.sub(r"_\d+$", "", call)
