"""Joins a cross-entropy over many classes to its output layer, whose logits then never exist."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ortdata._autodiff import Gradients, cross_entropy_with_derivative
from ortdata._ir import (
    Dim,
    Kind,
    Node,
    Readers,
    Tensor,
    TensorType,
    ancestors,
    kernel_reads,
    larger,
    product,
    rewrite,
    same_gradient,
)
from ortdata._passes.forward import Forward

# With fewer, the logits take little room, and there are too few tiles of them to share out.
MANY_CLASSES = 4096
# A head that trains needs its logits again. So many are kept, and the rest are computed twice.
KEPT_LOGITS = 2**25


def fuse_cross_entropy(forward: Forward) -> Forward:
    if not forward.skips_work:
        return forward
    nodes = ancestors(forward.outputs, kernel_reads)
    if not (heads := {node: head for node in nodes if (head := _Head.of(node))}):
        return forward
    readers = Readers(nodes, forward.outputs, kernel_reads, lambda x: x)
    rewrite(heads, lambda node: heads[node].fused(readers))
    return forward


def _place(x: Tensor, axis: int) -> tuple[Dim, Dim]:
    """An axis's length and stride, by which it is known after a reshape."""
    return x.shape[axis], product(x.shape[axis + 1 :])


@dataclass
class _Head:
    """Walks back from a loss to its matmul, and gathers what lies between.

    The logits are `scale * (scores + bias)`, or with a cap, `cap * tanh` of that.
    """

    scores: Tensor
    # In the scores' shape, with a length of 1 on the axis of classes.
    labels: Tensor
    axis: int
    smoothing: float
    scale: float = 1.0
    cap: float = 0.0
    bias: Tensor | None = None
    # What takes a tensor of the labels' shape back through each view, the last view first.
    views: list[Callable[[Tensor], Tensor]] = field(default_factory=list)

    @classmethod
    def of(cls, alias: Node) -> Self | None:
        """From the alias that gives a cross-entropy over many classes its gradient."""
        if alias.forward is None or (loss := alias.forward.made_by("CrossEntropy")) is None:
            return None
        (logits, labels), axis = loss.inputs, loss["axis"] % loss.output.rank
        classes = logits.shape[axis]
        if alias.inputs != [logits] or not isinstance(classes, int) or classes < MANY_CLASSES:
            return None
        return cls(logits, labels.assuming(alias.output.shape), axis, loss["smoothing"])

    def fused(self, readers: Readers) -> list[Tensor] | None:
        """The loss, or None if more than a head lies between it and a matmul that is its own."""
        while (node := self.scores.node) is not None and readers.only(self.scores, node.op):
            if node.op == "Gemm":
                # A profile puts the time down to the output layer.
                with node.graph.within(node.source):
                    return self._with_matmul(node)
            if (before := self._through(node)) is None or before.known_shape is None:
                break
            self.scores = before
        return None

    def _through(self, node: Node) -> Tensor | None:
        """Take the node in, and give the scores before it."""
        if node.rule is same_gradient and node.inputs == [node.forward]:
            return self._reshaped(node.inputs[0], self.axis)
        if node.domain or any(x is None or x.known_shape is None for x in node.inputs):
            return None
        if node.operator.kind is Kind.RESHAPE:
            x, wanted = node.inputs[0], _place(self.scores, self.axis)
            axes = (axis for axis in range(x.rank) if _place(x, axis) == wanted)
            return next((self._reshaped(x, axis) for axis in axes), None)
        if node.op == "Transpose" and (order := node["perm"]):
            self.labels, self.axis = (
                self.labels.transpose(*np.argsort(order).tolist()),
                order[self.axis],
            )
            self.views.append(lambda y: y.transpose(*order))
            return node.inputs[0]
        if node.op == "Tanh" and not (self.cap or self.smoothing) and self.bias is None:
            self.cap, self.scale = self.scale, 1.0
            return node.inputs[0]
        if node.op not in ("Add", "Mul", "Div") or self.bias is not None:
            return None
        x, other = node.inputs
        if node.op != "Div" and x.shape != self.scores.shape:
            x, other = other, x
        if x.shape != self.scores.shape:
            return None
        if node.op == "Add":
            return x if self._takes_bias(other) else None
        if other.scalar is None or not 1e-12 < abs(other.scalar) < 1e12:
            return None
        self.scale *= other.scalar if node.op == "Mul" else 1 / other.scalar
        return x

    def _reshaped(self, x: Tensor, axis: int) -> Tensor:
        if x.known_shape is not None:
            shape = self.labels.shape
            self.views.append(lambda y: y.reshape(shape))
            self.labels = self.labels.reshape([*x.shape[:axis], 1, *x.shape[axis + 1 :]])
            self.axis = axis
        return x

    def _takes_bias(self, bias: Tensor) -> bool:
        classes, axis = self.scores.shape[self.axis], self.axis - self.scores.rank
        shape = bias.known_shape or ()
        if self.bias is not None or len(shape) < -axis or not shape[axis] == bias.size == classes:
            return False
        self.bias = bias.reshape([classes])
        return True

    def _with_matmul(self, gemm: Node) -> list[Tensor] | None:
        x, weight = gemm.inputs[:2]
        is_plain = not gemm["transA"] and gemm["alpha"] == gemm["beta"] == 1
        if not is_plain or self.axis != 1 or x.known_shape is None or weight.known_shape is None:
            return None
        if x.dtype not in (np.float32, np.float64) or not isinstance(weight.size, int):
            return None
        if (bias := gemm.input(2)) is not None and not self._takes_bias(bias):
            return None
        loss = self._composite(x, weight, gemm["transB"]).reshape(self.labels.shape)
        for view in reversed(self.views):
            loss = view(loss)
        return [loss]

    def _composite(self, x: Tensor, weight: Tensor, is_by_class: int) -> Tensor:
        """Each row's loss. Its derivative in x comes from the same pass over the weight."""
        graph, rows, labels = x.graph, x.shape[0], self.labels
        classes = weight.shape[0 if is_by_class else 1]
        scaled = x.op("Gemm", weight, self.bias, transB=is_by_class) * self.scale
        bounded = scaled.op("Tanh")
        logits = bounded * self.cap if self.cap else scaled
        loss, of_logits = cross_entropy_with_derivative(logits, labels, 1, None, self.smoothing)
        of_scores = of_logits * ((1 - bounded * bounded) * self.cap if self.cap else 1) * self.scale
        derivative = of_scores.op("Gemm", weight, transB=1 - is_by_class).assuming(x.shape)
        settings = {name: getattr(self, name) for name in ("scale", "cap", "smoothing")}
        inputs, settings["transB"] = [x, weight, self.bias, labels], is_by_class

        def rule(node: Node, _: None, __: None, grad: Tensor, ___: None) -> Gradients:
            kept, derivative, _loss, statistics = node.outputs
            column = grad.reshape([rows, 1])
            left, right = (of_scores * column, x)[:: 1 if is_by_class else -1]
            expansion = [left.op("Gemm", right, transA=1), (of_scores * column).sum(0)]
            read = [*inputs, statistics, kept, grad]
            fused = graph.composite("LinearCrossEntropyGradient", read, settings, expansion)
            return derivative * column, *fused

        most = KEPT_LOGITS // classes
        kept = rows + most - larger(rows, most)
        outputs: list[Tensor | TensorType] = [
            (x.dtype, (classes, kept)),
            derivative,
            loss.reshape([rows]),
            (x.dtype, (3, rows)),
        ]
        return graph.composite("LinearCrossEntropy", inputs, settings, outputs, rule)[2]
