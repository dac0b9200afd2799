"""Low-rank adapters: what users ask for, and a model with them attached."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from ortdata._adapters.branches import Branch, is_beside, with_branches
from ortdata._adapters.exposing import with_products_exposed
from ortdata._adapters.sites import Site, Values, find_sites
from ortdata._builder import is_float
from ortdata._model import (
    Matcher,
    Model,
    as_patterns,
    constant_node,
    module_of,
    names_defined,
    names_read,
    unused_name,
    walk_back,
)
from ortdata._options import check_number


@dataclass(frozen=True)
class LoRA:
    """Freezes a model, and trains a low-rank change to each of its matrix products.

    A weight ``W`` acts as ``W + B @ A * alpha / rank``. As in peft, ``A`` has shape
    (rank, inputs) and starts at random, and ``B`` has shape (outputs, rank) and starts at zero.

    Parameters
    ----------
    rank : int
    alpha : float
    targets : list of str, optional
        Patterns of the weights to adapt, such as ``["query", "value"]``. By default every weight
        of a matrix product, also in quantized and fused nodes.
    dropout : float
        The share of each adapter's inputs that is dropped in training. A product that is hidden
        inside a fused node has none.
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
class Adapter:
    """The two factors of one weight."""

    sites: list[Site]
    # The path of the weight's module, and the names of the parameters A and B.
    module: str
    a: str
    b: str

    @property
    def weight(self) -> str:
        return self.sites[0].weight

    def branch(self, dtype: np.dtype, dropout: float = 0.0) -> Branch:
        return Branch(self.sites, f"{self.a}:down", f"{self.b}:up", dtype, dropout)


@dataclass(frozen=True)
class Adaptation:
    """The adapters of one model."""

    lora: LoRA
    adapters: list[Adapter]

    @property
    def scale(self) -> float:
        return self.lora.alpha / self.lora.rank

    @property
    def parameters(self) -> list[str]:
        return [name for adapter in self.adapters for name in (adapter.a, adapter.b)]


def attach(model: Model, lora: LoRA, outputs: Sequence[str], seed: int) -> tuple[Model, Adaptation]:
    """The model with adapters in its nodes and weights, where they reach one of the outputs.

    Its skeleton stays without them.
    """
    model = with_products_exposed(model)
    adaptation = Adaptation(lora, list(_adapters(model, lora, outputs)))
    rng, weights = np.random.RandomState(seed % 2**32), dict(model.weights)
    first, branches = [], []
    for adapter in adaptation.adapters:
        site, dtype = adapter.sites[0], _float_type(model.weights[adapter.weight])
        bound = 1 / math.sqrt(site.inputs)
        weights[adapter.a] = rng.uniform(-bound, bound, (lora.rank, site.inputs)).astype(dtype)
        weights[adapter.b] = np.zeros((site.outputs, lora.rank), dtype)
        branches.append(adapter.branch(dtype, lora.dropout))
        first += _factors(adapter, branches[-1], adaptation.scale)
    nodes = first + with_branches(model.nodes, branches)
    return replace(model, nodes=nodes, weights=weights), adaptation


def _adapters(model: Model, lora: LoRA, outputs: Sequence[str]) -> Iterator[Adapter]:
    matcher, values = Matcher(model), Values(model)
    reached = walk_back(model.nodes, outputs, names_read)[1]
    sites = {
        weight: found
        for weight, found in find_sites(model, values).items()
        if weight in reached and weight not in model.constants and model.weights[weight].size
    }
    if not sites:
        raise ValueError(
            "LoRA adapts the weights of matrix products, but the model has none. Leave `adapter` "
            "out, and choose what trains with `trainable`."
        )
    chosen = sites if lora.targets is None else matcher.select("targets", lora.targets, [*sites])
    if not chosen:
        raise ValueError(f"targets is {lora.targets}, which leaves no weight to adapt.")
    taken = names_defined(model.skeleton.graph) | set(model.weights)
    for weight in filter(chosen.__contains__, sites):
        if not (is_float(model.weights[weight].dtype) or is_beside(sites[weight])):
            raise ValueError(
                f"LoRA cannot adapt {matcher.title(weight)!r}: it is quantized, and its product is "
                f"hidden inside a node. Leave it out with targets=['!{matcher.title(weight)}']."
            )
        module = matcher.title(weight).removesuffix(".weight")
        # A weight that is also an embedding has that one's name.
        if values.count_uses(weight) > len(sites[weight]):
            product = values.writer(sites[weight][0].y or "")
            module = (product and module_of(product)) or module
        a, b = (unused_name(f"{module}.lora_{factor}.weight", taken) for factor in "AB")
        taken |= {a, b}
        yield Adapter(sites[weight], module, a, b)


def _float_type(weight: np.ndarray) -> np.dtype:
    return np.dtype(np.float64 if weight.dtype == np.float64 else np.float32)


def _factors(adapter: Adapter, branch: Branch, scale: float) -> list[onnx.NodeProto]:
    """The scale goes on B, which is smaller than any activation."""
    factor, scaled = f"{adapter.b}:scale", f"{adapter.b}:scaled"
    return [
        constant_node(factor, np.array(scale, branch.dtype)),
        helper.make_node("Mul", [adapter.b, factor], [scaled]),
        helper.make_node("Transpose", [scaled], [branch.up], perm=[1, 0]),
        helper.make_node("Transpose", [adapter.a], [branch.down], perm=[1, 0]),
    ]
