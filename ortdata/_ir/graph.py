"""The one way in which ortdata writes ONNX nodes."""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from ortdata._ir.encoded import Encoding
from ortdata._ir.folding import fold
from ortdata._ir.guards import GuardedName, Guards
from ortdata._ir.inference import MAX_SHOWN, PartialShape, TensorType, infer
from ortdata._ir.simplify import simplify
from ortdata._ir.sizes import Dim, Size, Unknown, is_static, length_of
from ortdata._ir.tensor import ALIAS, COMPOSITE_DOMAIN, Node, NodeSource, Tensor, same_gradient

_MAX_SHARED_CONSTANT = 256


@contextmanager
def collecting_later() -> Iterator[None]:
    """Pause the garbage collector, which would walk a growing graph again and again in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Graph:
    """Adds nodes, inferring shapes, folding constants and sharing repeats as it goes.

    Nothing is written until `serialize`, which keeps only what its outputs need, so a node
    that ends up unused costs nothing at run time.
    """

    def __init__(self, *, has_own_kernels: bool = False) -> None:
        # Whether our CPU kernels will run it. Their matmuls read a quantized weight as stored.
        self.has_own_kernels = has_own_kernels
        self.inputs: list[Tensor] = []
        self.opsets: dict[str, int] = {}
        # Given a new node and its number of outputs, it may give those in another way.
        self.intercept: Callable[[Node, int], Sequence[Tensor] | None] | None = None
        # For each tensor that is a frozen weight decoded, how that is done.
        self.encodings: dict[Tensor, Encoding] = {}
        self.guards = Guards()
        self.source: NodeSource | None = None
        # In the order, of the nodes that are added now. None is after all others.
        self.place: int | None = None
        # Each tensor that a pass has replaced, with the node that made it before.
        self.replaced: list[tuple[Tensor, Node | None]] = []
        self._rewired: set[Node] = set()
        self._order = count()
        self._named_lengths: dict[str, Size] = {}
        self._tensors: dict[str, Tensor] = {}
        self._made: dict[Hashable, Any] = {}
        self._vectors: dict[tuple[Dim, ...], Tensor] = {}
        self._inferred: dict[Hashable, list[TensorType]] = {}

    def within(
        self, source: NodeSource | None, order: int | None = None
    ) -> AbstractContextManager[None]:
        """Give the nodes that are added meanwhile this source, and any given place in the order."""
        return _Within(self, source, self.place if order is None else order)

    @contextmanager
    def reverting(self) -> Iterator[None]:
        """Undo the block's replacements at its end, as they are for one back end alone."""
        count = len(self.replaced)
        try:
            yield
        finally:
            while len(self.replaced) > count:
                old, node = self.replaced.pop()
                old.node = node

    def replace(self, old: Tensor, new: Tensor) -> None:
        """Make `old` an alias of `new`, for all that reads it. Passes call this by `rewrite`."""
        assert new.dtype == old.dtype, f"{new} cannot stand for {old}."
        alias = self.alias(new, [new], same_gradient).node
        assert alias is not None
        self.replaced.append((old, old.node))
        alias.outputs, old.node = [old], alias

    def copy(self, node: Node, value: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """The outputs of a twin of the node, with no gradient, that reads each x as `value(x)`."""
        twin = replace(node, rule=None)
        self.rewire(twin, value)
        twin.order = self.next_order()
        twin.outputs = [self.new_tensor((x.dtype, x.known_shape), twin) for x in node.outputs]
        return twin.outputs

    def rewire(self, node: Node, value: Callable[[Tensor], Tensor]) -> None:
        """Have one node read each x as `value(x)`. It no longer stands in for a repeat."""
        node.inputs = [None if x is None else value(x) for x in node.inputs]
        node.expansion = [None if x is None else value(x) for x in node.expansion]
        self._rewired.add(node)

    def input(self, name: str, dtype: Any, shape: Sequence[int | str | None]) -> Tensor:
        """Axes that are given the same text have the same length."""
        dims = [
            self._named_lengths.setdefault(dim, length_of(name, axis))
            if isinstance(dim, str)
            else dim
            for axis, dim in enumerate(shape)
        ]
        self.guards = next((x.guards for x in shape if isinstance(x, GuardedName)), self.guards)
        self.inputs.append(self.new_tensor((np.dtype(dtype), dims), name=name))
        return self.inputs[-1]

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        """A number or array as a tensor. A Size gives a scalar computed at run time."""
        if isinstance(value, Size):
            return self.ints([value]).reshape([]).cast(dtype or np.int64)
        array = np.asarray(value, dtype)
        small = array.size <= _MAX_SHARED_CONSTANT and array.dtype != object
        key = (array.dtype, array.shape, array.tobytes()) if small else next(self._order)
        if key not in self._made:
            self._made[key] = self.new_tensor((array.dtype, array.shape))
            self._made[key].value = array
        return self._made[key]

    def ints(self, dims: Sequence[Dim]) -> Tensor:
        """A vector of int64, as operators take shapes and axes."""
        if (
            vector := self._vectors.get(key := tuple(dims))
        ) is None or vector.node in self._rewired:
            vector = self._vectors[key] = self._vector(key)
        return vector

    def _vector(self, dims: Sequence[Dim]) -> Tensor:
        dims = [dim if isinstance(dim, Size) else int(dim) for dim in dims]
        if is_static(dims):
            return self.constant(dims, np.int64)
        parts = [self._length(dim) for dim in dims]
        vector = self.add_node("Concat", parts, {"axis": 0})[0] if len(parts) > 1 else parts[0]
        vector.value = np.array(dims, dtype=object)
        return vector

    def full(self, shape: Sequence[Dim], value: float, dtype: Any) -> Tensor:
        return self.constant(value, dtype).expand(shape)

    def arange(self, length: Dim, dtype: Any = np.int64) -> Tensor:
        bounds = (self.constant(bound, np.int64) for bound in (0, length, 1))
        return self.op("Range", *bounds).cast(dtype)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return self.op("Concat", *parts, axis=axis)

    def op(self, op: str, /, *inputs: object, **attributes: object) -> Tensor:
        """Add a standard operator.

        A list or tuple becomes a vector of int64. A number, array or Size takes the type of
        the first tensor among the inputs that is not boolean.
        """
        return self.ops(op, 1, *inputs, **attributes)[0]

    def ops(self, op: str, outputs: int, /, *inputs: object, **attributes: object) -> list[Tensor]:
        """Like `op`, for an operator with several outputs."""
        tensors = [x if isinstance(x, Tensor) else self._as_tensor(x, inputs) for x in inputs]
        node = self._new_node(op, tensors, attributes)
        if self.intercept and (given := self.intercept(node, outputs)) is not None:
            return list(given)
        value = fold(node) if outputs == 1 else None
        if value is not None and value.dtype != object:
            return [self.constant(value)]
        simpler = simplify(node) if outputs == 1 else None
        results = [simpler] if simpler is not None else self._add(node, outputs)
        if value is not None:
            results[0].value = value
        return results

    def add_node(
        self,
        op: str,
        inputs: Sequence[Tensor | None],
        attributes: dict[str, Any],
        shapes: Sequence[PartialShape] | None = None,
        *,
        types: Sequence[TensorType] | None = None,
        domain: str = "",
        captures: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """Add a node just as given. Stated `shapes` have the first input's type."""
        node = self._new_node(op, inputs, attributes)
        node.domain, node.captures = domain, list(captures)
        if shapes is not None:
            types = [(node.inputs[0].dtype, shape) for shape in shapes]
        return self._add(node, len(types) if types else 1, types)

    def alias(
        self,
        value: Tensor,
        inputs: Sequence[Tensor] = (),
        rule: Callable[..., Any] | None = None,
        shape: Sequence[Dim] | None = None,
    ) -> Tensor:
        """The same value, whose gradient goes by `rule(node, grad)` to `inputs` alone.

        With no inputs it is a leaf. `shape` states lengths that inference could not prove.
        """
        node = self._new_node(ALIAS, inputs, {})
        node.expansion, node.rule = [value], rule
        known = value.known_shape if shape is None else tuple(shape)
        node.outputs.append(Tensor(self, value.name, value.dtype, known, node))
        return node.output

    def composite(
        self,
        op: str,
        inputs: Sequence[Tensor | None],
        attributes: dict[str, Any],
        expansion: Sequence[Tensor | TensorType],
        rule: Callable[..., Any] | None = None,
    ) -> list[Tensor]:
        """Name a computation, so that a back end with a kernel for it can run that instead.

        `expansion` has each output in standard operators, or else the type of one that only the
        kernel gives, for its gradient's kernel to read.
        """
        node = Node(op, list(inputs), attributes, self.next_order(), COMPOSITE_DOMAIN, rule=rule)
        node.source = self.source
        node.expansion = [x if isinstance(x, Tensor) else None for x in expansion]
        node.outputs = [
            Tensor(self, x.name, x.dtype, x.known_shape, node)
            if isinstance(x, Tensor)
            else self.new_tensor(x, node)
            for x in expansion
        ]
        return list(node.outputs)

    def tensor_named(self, name: str) -> Tensor:
        return self._tensors[name]

    def next_order(self) -> int:
        """The place of a node that is added now: after all others, except in a rewrite."""
        return next(self._order) if self.place is None else self.place

    def new_tensor(self, kind: TensorType, node: Node | None = None, name: str = "") -> Tensor:
        dtype, dims = kind
        if name in self._tensors:
            raise ValueError(f"The model has the name {name!r}, which ortdata needs. Rename it.")
        # A model that was cut out of one of ours has inputs with such names.
        while not name or name in self._tensors:
            name = f"ortdata:{next(self._order)}"
        shape = None
        if dims is not None:
            shape = tuple([length_of(name, i) if d is None else d for i, d in enumerate(dims)])
        self._tensors[name] = Tensor(self, name, dtype, shape, node)
        return self._tensors[name]

    def _new_node(self, op: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> Node:
        inputs = list(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        given = {name: value for name, value in attributes.items() if value is not None}
        return Node(op, inputs, given, self.next_order(), source=self.source)

    def _add(
        self, node: Node, outputs: int, types: Sequence[TensorType] | None = None
    ) -> list[Tensor]:
        attributes = node.attributes
        is_plain = all(isinstance(x, (int, float, str, list)) for x in attributes.values())
        written = repr(sorted(attributes.items())) if is_plain else node
        settings = node.op, node.domain, outputs, written
        stated = [(dtype, None if dims is None else tuple(dims)) for dtype, dims in types or ()]
        key = node if node.operator.is_random else (settings, *node.inputs, *stated)
        if key not in self._made or self._made[key][0].node in self._rewired:
            node.order = self.next_order()
            kinds = types or self._infer(node, outputs, settings)
            self._made[key] = node.outputs = [self.new_tensor(kind, node) for kind in kinds]
        return list(self._made[key])

    def _infer(self, node: Node, outputs: int, settings: Hashable) -> list[TensorType]:
        """A model repeats its layers, so most nodes are like an earlier one."""
        key = settings, *map(_what_inference_reads, node.inputs)
        if key not in self._inferred:
            self._inferred[key] = infer(node, outputs)
        return self._inferred[key]

    def _as_tensor(self, operand: Any, beside: Sequence[object]) -> Tensor | None:
        if operand is None:
            return None
        if isinstance(operand, (list, tuple, range)):
            return self.ints(operand)
        types = (x.dtype for x in beside if isinstance(x, Tensor) and x.dtype != bool)
        return self.constant(operand, next(types, None))

    def _length(self, dim: Dim) -> Tensor:
        if isinstance(dim, int):
            return self.ints([dim])
        factors = [self._unknown(unknown) for unknown in dim.unknowns]
        result, *rest = factors if dim.factor == 1 else [*factors, self.ints([dim.factor])]
        for factor in rest:
            result = self.add_node("Mul", [result, factor], {})[0]
        return result

    def _unknown(self, unknown: Unknown) -> Tensor:
        a, b = unknown.operands
        if unknown.op == "Shape":
            return self.add_node("Shape", [self._tensors[a]], {"start": b, "end": b + 1})[0]
        return self.add_node(unknown.op, [self._length(a), self._length(b)], {})[0]


class _Within:
    """A class, as passes enter it for each node and a generator would be several times slower."""

    def __init__(self, graph: Graph, source: NodeSource | None, place: int | None) -> None:
        self._graph, self._other = graph, (source, place)

    def __enter__(self) -> None:
        graph = self._graph
        self._other, (graph.source, graph.place) = (graph.source, graph.place), self._other

    def __exit__(self, *_: object) -> None:
        self._graph.source, self._graph.place = self._other


def _what_inference_reads(x: Tensor | None) -> Hashable:
    is_setting = x is None or (
        x.value is not None and (not x.is_float or x.value.size <= MAX_SHOWN)
    )
    return x if x is None or is_setting else (x.dtype, x.known_shape)
