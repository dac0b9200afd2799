"""The adapters that a model can take, and those that it gets by default."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from ortdata._ir import Kind, is_float, operator_of
from ortdata._onnx.model import Model, names_defined, names_read, unused_name, walk_back
from ortdata._onnx.parameters import Matcher, joined_weights, module_of
from ortdata._passes.adapters.branches import Branch
from ortdata._passes.adapters.sites import Site, find_sites, projection_widths
from ortdata._passes.adapters.values import Values

# A factor's module and letter, in peft's names and in ours.
FACTOR = re.compile(r"(.+?)\.lora_([AB])\b.*")


@dataclass(frozen=True)
class Factors:
    """The parameters A and B of one torch module."""

    module: str
    a: str
    b: str
    # The weight that patterns match, and its outputs among those of the matmul, which may join
    # several modules.
    weight: str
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
        """How many of the matmul's outputs come before and after those of these factors."""
        return factors.outputs.start, self.sites[0].outputs - factors.outputs.stop

    def matrices(self, weights: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """One A and one B for the whole matmul, whose rank is the sum of the modules'."""
        padded = [np.pad(weights[each.b], [self.padding(each), (0, 0)]) for each in self.factors]
        return np.concatenate([weights[each.a] for each in self.factors]), np.concatenate(padded, 1)


class Targets:
    """The matmul weights of a model that has no adapters attached."""

    def __init__(self, model: Model) -> None:
        self.model, self.values, self.matcher = model, Values(model), Matcher(model)
        self.sites = find_sites(self.values)
        self.joined = joined_weights(model)
        self.adapters = list(self._adapters())

    @cached_property
    def by_module(self) -> dict[str, tuple[Adapter, Factors]]:
        """By the path that a module has before peft wraps it."""
        pairs = ((adapter, each) for adapter in self.adapters for each in adapter.factors)
        return {unwrapped(each.module): (adapter, each) for adapter, each in pairs}

    @cached_property
    def file_factors(self) -> dict[str, tuple[str, str]]:
        """The module and letter of each initializer that is a factor of an adapter in the file."""
        title = self.matcher.title
        matches = {x: FACTOR.fullmatch(x) or FACTOR.fullmatch(title(x)) for x in self.sites}
        return {name: (unwrapped(match[1]), match[2]) for name, match in matches.items() if match}

    @cached_property
    def held(self) -> dict[str, tuple[str, str]]:
        """Those of the `file_factors` that can train: not quantized, and not of rank 0."""
        return {
            name: factor
            for name, factor in self.file_factors.items()
            if self.model.weights[name].size and not self.values.is_quantized(name)
        }

    def heads(self) -> set[str]:
        """The last weights, if they score a vocabulary. peft's all-linear leaves those out."""
        read = (site.x for sites in self.sites.values() for site in sites if site.x)
        inner = walk_back(self.values.nodes, read, names_read)[1]
        table = max(self._token_tables(), key=len, default=np.empty((0, 0)))
        return {
            adapter.weight
            for adapter in self.adapters
            if (site := adapter.sites[0]).y not in inner
            if adapter.factors[0].module.endswith("lm_head")
            # A quantized table may be packed to another width.
            or (
                site.outputs == len(table)
                and (site.inputs == table.shape[1] or not is_float(table.dtype))
            )
        }

    def is_tied(self, weight: str) -> bool:
        """Whether the weight of a matmul is also something else, such as an embedding."""
        return self.values.count_uses(weight) > len(self.sites[weight])

    def _token_tables(self) -> Iterator[np.ndarray]:
        """The matrices whose rows an input chooses."""
        tokens = set(self.model.inputs)
        for node in self.values.nodes:
            if node.op_type in ("Gather", "GatherBlockQuantized") and node.input[1] in tokens:
                if found := self.values.matrix(node.input[0]):
                    yield self.model.weights[found[0]]
            elif (row := operator_of(node)).converts or row.kind in Kind.VIEW:
                tokens.update(node.output if node.input[0] in tokens else ())

    def _adapters(self) -> Iterator[Adapter]:
        taken = names_defined(self.model.skeleton.graph) | set(self.model.weights)
        # An exported file holds the adapters that stayed beside its weights.
        taken |= {name.removesuffix(":down").removesuffix(":up") for name in taken}
        for weight, sites in self.sites.items():
            # A tied weight has the embedding's name.
            matmul = self.values.writer(sites[0].y or "") if self.is_tied(weight) else None
            factors = []
            for name, outputs in self._parts(sites[0]).items():
                title = self.matcher.title(name)
                module = (matmul and module_of(matmul)) or title.removesuffix(".weight")
                a, b = (unused_name(f"{module}.lora_{factor}.weight", taken) for factor in "AB")
                taken |= {a, b}
                factors.append(Factors(module, a, b, name, outputs))
            yield Adapter(sites, factors)

    def _parts(self, site: Site) -> dict[str, range]:
        """The outputs of each torch weight that the site's is made of."""
        joined = self.joined.get(site.weight)
        if joined is None or (widths := projection_widths(site, self.values)) is None:
            return {site.weight: range(site.outputs)}
        spans = (range(*ends) for ends in pairwise(accumulate(widths, initial=0)))
        return dict(zip(joined, spans, strict=True))


def unwrapped(path: str) -> str:
    """A module's or a weight's path as it is before peft wraps the model and its modules."""
    return re.sub(r"^base_model\.model\.|\.base_layer|\.modules_to_save\.[^.]+", "", path)
