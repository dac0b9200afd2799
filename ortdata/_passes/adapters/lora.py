"""Low-rank adapters: what users ask for, and the pass that attaches them to a model."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from ortdata._ir import OPSET, is_float
from ortdata._onnx.model import Model, NodeWriter, names_read, walk_back
from ortdata._onnx.parameters import as_patterns
from ortdata._options import check_number
from ortdata._passes.adapters.branches import Branch, is_beside, with_branches
from ortdata._passes.adapters.targets import Adapter, Factors, Targets, unwrapped

Weights = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class LoRA:
    """Freezes a model, and trains a low-rank change to each of its matmuls.

    A weight ``W`` acts as ``W + B @ A * alpha / rank``. As in peft, ``A`` has shape
    (rank, inputs) and starts at random, and ``B`` has shape (outputs, rank) and starts at zero.
    Adapters that the file already holds train on, at their own rank.

    Parameters
    ----------
    rank : int
        The width of the two factors.
    alpha : float
        The change is scaled by ``alpha / rank``.
    targets : list of str, optional
        Patterns of the weights to adapt, such as ``["query", "value"]``. By default every weight
        of a matmul, also in quantized and fused nodes, but a language model's head. A query, key
        and value that a tool has joined into one weight are three, as they were in torch.
    dropout : float
        The share of each adapter's inputs that is dropped in training. A matmul that is hidden
        inside a node, as in FusedGemm, has none.
    """

    rank: int = 8
    alpha: float = 16
    targets: Sequence[str] | None = None
    dropout: float = 0.0

    __module__ = "ortdata"

    def __post_init__(self) -> None:
        check_number("rank", self.rank, 1, whole=True)
        check_number("alpha", self.alpha, above=True)
        check_number("dropout", self.dropout, 0, 1, below=True)
        if self.targets is not None:
            object.__setattr__(self, "targets", as_patterns("targets", self.targets))


@dataclass(frozen=True)
class Adaptation:
    """The adapters of one model."""

    lora: LoRA
    # The model before they were attached, with the file's own weights.
    base: Model
    adapters: list[Adapter]
    # The initializers that are factors of adapters which the file already holds.
    held: list[str]

    @property
    def scale(self) -> float:
        return self.lora.alpha / self.lora.rank

    @property
    def factors(self) -> list[Factors]:
        return [each for adapter in self.adapters for each in adapter.factors]

    @property
    def parameters(self) -> list[str]:
        return self.held + [name for each in self.factors for name in (each.a, each.b)]


def attach(
    model: Model, lora: LoRA, outputs: Sequence[str], seed: int, saved: Weights | None = None
) -> tuple[Model, Adaptation]:
    """The model with adapters in its nodes and weights, where they reach one of the outputs.

    Its skeleton stays without them. If the `saved` weights of a checkpoint or an adapter's file are
    given, they decide which adapters there are, and of what rank.
    """
    targets = Targets(model)
    if saved is None:
        reached = walk_back(model.nodes, outputs, names_read)[1]
        chosen, held = _chosen(targets, lora, reached), [x for x in targets.held if x in reached]
    else:
        chosen = {x.weight for each in targets.adapters for x in each.factors if x.a in saved}
        held = [name for name in targets.held if name in saved]
    rng, weights = np.random.RandomState(seed % 2**32), dict(model.weights)
    adaptation, branches = Adaptation(lora, model, list(_adapters(targets, chosen)), held), []
    first: list[onnx.NodeProto] = []
    for adapter in adaptation.adapters:
        inputs, is_double = adapter.sites[0].inputs, weights[adapter.weight].dtype == np.float64
        bound, dtype = 1 / math.sqrt(inputs), np.dtype(np.float64 if is_double else np.float32)
        for each in adapter.factors:
            rank = len(saved[each.a]) if saved else lora.rank
            weights[each.a] = rng.uniform(-bound, bound, (rank, inputs)).astype(dtype)
            weights[each.b] = np.zeros((len(each.outputs), rank), dtype)
        branches.append(adapter.branch(dtype, lora.dropout))
        first += _matrices(adapter, branches[-1], adaptation.scale)
    nodes = first + with_branches(model.nodes, branches, OPSET)
    return replace(model, nodes=nodes, weights=weights), adaptation


def _chosen(targets: Targets, lora: LoRA, reached: set[str]) -> set[str]:
    """The weights that get a new adapter."""
    model, adapted = targets.model, {module for module, _ in targets.held.values()}
    eligible = reached.difference(model.constants, model.frozen, targets.file_factors)
    eligible = {name for name in eligible & targets.sites.keys() if model.weights[name].size}
    adapters = [adapter for adapter in targets.adapters if adapter.weight in eligible]
    if not adapters and not adapted:
        raise ValueError(
            "LoRA adapts the weights of matmuls, but the model has none. Leave `adapter` "
            "out, and choose what trains with `trainable`."
        )
    heads, names = targets.heads(), [each.weight for x in adapters for each in x.factors]
    usual = [name for name in names if name not in heads] or names
    chosen = set(usual)
    if lora.targets is not None:
        chosen = targets.matcher.select("targets", lora.targets, usual, failing=names)
        if not chosen:
            raise ValueError(f"targets is {lora.targets}, which leaves no weight to adapt.")
    for adapter in adapters:
        if adapted.intersection(unwrapped(each.module) for each in adapter.factors):
            chosen -= {each.weight for each in adapter.factors}
    return chosen


def _adapters(targets: Targets, chosen: Collection[str]) -> Iterator[Adapter]:
    for adapter in targets.adapters:
        if not (factors := [each for each in adapter.factors if each.weight in chosen]):
            continue
        if not (is_float(targets.model.weights[adapter.weight].dtype) or is_beside(adapter.sites)):
            title = targets.matcher.title(adapter.weight)
            raise ValueError(
                f"LoRA cannot adapt {title!r}: it is quantized, and its matmul is hidden inside a "
                f"node. Leave it out with targets=['!{title}']."
            )
        yield replace(adapter, factors=factors)


def _matrices(adapter: Adapter, branch: Branch, scale: float) -> list[onnx.NodeProto]:
    """`Adapter.matrices`, transposed. The scale goes on B, which is smaller than any activation."""
    new, down, up = NodeWriter(f"{branch.up}:"), [], []
    factor = new.constant(scale, branch.dtype)
    for each in adapter.factors:
        down.append(new.add("Transpose", each.a, perm=[1, 0]))
        b = new.add("Transpose", new.add("Mul", each.b, factor), perm=[1, 0])
        before, after = adapter.padding(each)
        up.append(new.add("Pad", b, new.constant([0, before, 0, after])) if before or after else b)
    new.add("Concat", *down, output=branch.down, axis=1)
    new.add("Concat", *up, output=branch.up, axis=0)
    return new.nodes
