"""Low-rank adapters: what users ask for, and a model with them attached."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
import onnx
from onnx import helper

from ortdata._ir import OPSET, is_float
from ortdata._onnx.model import (
    Model,
    constant_node,
    names_defined,
    names_read,
    unused_name,
    walk_back,
)
from ortdata._onnx.parameters import Matcher, as_patterns, joined_weights, module_of
from ortdata._options import check_number
from ortdata._passes.adapters.branches import Branch, is_beside, with_branches
from ortdata._passes.adapters.deployed_sites import projection_widths
from ortdata._passes.adapters.sites import Site, Values, find_sites


@dataclass(frozen=True)
class LoRA:
    """Freezes a model, and trains a low-rank change to each of its matrix products.

    A weight ``W`` acts as ``W + B @ A * alpha / rank``. As in peft, ``A`` has shape
    (rank, inputs) and starts at random, and ``B`` has shape (outputs, rank) and starts at zero.

    Parameters
    ----------
    rank : int
        The width of the two factors.
    alpha : float
        The change is scaled by ``alpha / rank``.
    targets : list of str, optional
        Patterns of the weights to adapt, such as ``["query", "value"]``. By default every weight
        of a matrix product, also in quantized and fused nodes. A query, key and value that a tool
        has joined into one weight are three, as they were in torch.
    dropout : float
        The share of each adapter's inputs that is dropped in training. A product that is hidden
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
class Factors:
    """The parameters A and B of one torch module."""

    module: str
    a: str
    b: str
    # Its outputs among those of the product, which may join several modules.
    outputs: range


@dataclass(frozen=True)
class Adapter:
    """The change to one weight."""

    sites: list[Site]
    factors: list[Factors]

    @property
    def weight(self) -> str:
        return self.sites[0].weight

    def branch(self, dtype: np.dtype, dropout: float = 0.0) -> Branch:
        first = self.factors[0]
        return Branch(self.sites, f"{first.a}:down", f"{first.b}:up", dtype, dropout)

    def padding(self, factors: Factors) -> tuple[int, int]:
        """How many of the product's outputs come before and after those of these factors."""
        return factors.outputs.start, self.sites[0].outputs - factors.outputs.stop

    def matrices(self, weights: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """One A and one B for the whole product, whose rank is the sum of the modules'."""
        padded = [np.pad(weights[each.b], [self.padding(each), (0, 0)]) for each in self.factors]
        return np.concatenate([weights[each.a] for each in self.factors]), np.concatenate(padded, 1)


@dataclass(frozen=True)
class Adaptation:
    """The adapters of one model."""

    lora: LoRA
    adapters: list[Adapter]

    @property
    def scale(self) -> float:
        return self.lora.alpha / self.lora.rank

    @property
    def factors(self) -> list[Factors]:
        return [each for adapter in self.adapters for each in adapter.factors]

    @property
    def parameters(self) -> list[str]:
        return [name for each in self.factors for name in (each.a, each.b)]


def attach(model: Model, lora: LoRA, outputs: Sequence[str], seed: int) -> tuple[Model, Adaptation]:
    """The model with adapters in its nodes and weights, where they reach one of the outputs.

    Its skeleton stays without them.
    """
    adaptation = Adaptation(lora, list(_adapters(model, lora, outputs)))
    rng, weights = np.random.RandomState(seed % 2**32), dict(model.weights)
    first: list[onnx.NodeProto] = []
    branches = []
    for adapter in adaptation.adapters:
        inputs, dtype = adapter.sites[0].inputs, _float_type(model.weights[adapter.weight])
        bound = 1 / math.sqrt(inputs)
        for each in adapter.factors:
            weights[each.a] = rng.uniform(-bound, bound, (lora.rank, inputs)).astype(dtype)
            weights[each.b] = np.zeros((len(each.outputs), lora.rank), dtype)
        branches.append(adapter.branch(dtype, lora.dropout))
        first += _matrices(adapter, branches[-1], adaptation.scale)
    nodes = first + with_branches(model.nodes, branches, OPSET)
    return replace(model, nodes=nodes, weights=weights), adaptation


def _adapters(model: Model, lora: LoRA, outputs: Sequence[str]) -> Iterator[Adapter]:
    matcher, values, joined = Matcher(model), Values(model), joined_weights(model)
    reached = walk_back(model.nodes, outputs, names_read)[1]
    sites = {
        weight: found
        for weight, found in find_sites(values).items()
        if weight in reached
        and weight not in model.constants | model.frozen
        and model.weights[weight].size
    }
    if not sites:
        raise ValueError(
            "LoRA adapts the weights of matrix products, but the model has none. Leave `adapter` "
            "out, and choose what trains with `trainable`."
        )
    parts = {
        weight: _parts(found[0], joined.get(weight), values) for weight, found in sites.items()
    }
    names = [name for own in parts.values() for name in own]
    chosen = set(names) if lora.targets is None else matcher.select("targets", lora.targets, names)
    if not chosen:
        raise ValueError(f"targets is {lora.targets}, which leaves no weight to adapt.")
    taken = names_defined(model.skeleton.graph) | set(model.weights)
    # An exported file holds the adapters that stayed beside its weights.
    taken |= {name.removesuffix(":down").removesuffix(":up") for name in taken}
    for weight, found in sites.items():
        if chosen.isdisjoint(parts[weight]):
            continue
        if not (is_float(model.weights[weight].dtype) or is_beside(found)):
            raise ValueError(
                f"LoRA cannot adapt {matcher.title(weight)!r}: it is quantized, and its product is "
                f"hidden inside a node. Leave it out with targets=['!{matcher.title(weight)}']."
            )
        # A weight that is also an embedding has that one's name.
        product = (
            values.writer(found[0].y or "") if values.count_uses(weight) > len(found) else None
        )
        factors = []
        for name in filter(chosen.__contains__, parts[weight]):
            module = (product and module_of(product)) or matcher.title(name).removesuffix(".weight")
            a, b = (unused_name(f"{module}.lora_{factor}.weight", taken) for factor in "AB")
            taken |= {a, b}
            factors.append(Factors(module, a, b, parts[weight][name]))
        yield Adapter(found, factors)


def _parts(site: Site, joined: list[str] | None, values: Values) -> dict[str, range]:
    """The outputs of each torch weight that the site's is made of."""
    if joined is None or (widths := projection_widths(site, values)) is None:
        return {site.weight: range(site.outputs)}
    spans = (range(*ends) for ends in pairwise(accumulate(widths, initial=0)))
    return dict(zip(joined, spans, strict=True))


def _float_type(weight: np.ndarray) -> np.dtype:
    return np.dtype(np.float64 if weight.dtype == np.float64 else np.float32)


def _matrices(adapter: Adapter, branch: Branch, scale: float) -> Iterator[onnx.NodeProto]:
    """`Adapter.matrices`, transposed. The scale goes on B, which is smaller than any activation."""
    factor, down, up = f"{branch.up}:scale", [], []
    yield constant_node(factor, np.array(scale, branch.dtype))
    for each in adapter.factors:
        down.append(f"{each.a}:transposed")
        up.append(f"{each.b}:transposed")
        yield helper.make_node("Transpose", [each.a], down[-1:], perm=[1, 0])
        yield helper.make_node("Mul", [each.b, factor], [f"{each.b}:scaled"])
        yield helper.make_node("Transpose", [f"{each.b}:scaled"], up[-1:], perm=[1, 0])
        before, after = adapter.padding(each)
        if before or after:
            yield constant_node(f"{each.b}:pads", np.array([0, before, 0, after], np.int64))
            yield helper.make_node("Pad", [up[-1], f"{each.b}:pads"], [f"{each.b}:padded"])
            up[-1] = f"{each.b}:padded"
    for parts, name, axis in ((down, branch.down, 1), (up, branch.up, 0)):
        yield helper.make_node("Concat", parts, [name], axis=axis)
