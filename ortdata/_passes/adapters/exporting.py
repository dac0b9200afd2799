"""Writes trained adapters into the user's model, or as the arrays that ONNX Runtime swaps in."""

from collections import UserDict
from collections.abc import Collection
from copy import copy
from dataclasses import replace
from typing import Any, cast

import numpy as np
from onnx import ValueInfoProto, helper

from ortdata._onnx.model import Model, add_weight, copy_of, narrowed, opset_of, replace_all, widened
from ortdata._passes.adapters.branches import Branch, is_beside, with_branches
from ortdata._passes.adapters.lora import Adaptation, Weights
from ortdata._passes.adapters.targets import Adapter
from ortdata._passes.adapters.values import Values


class _MergedWeights(UserDict[str, np.ndarray]):
    """Adds a weight's adapters as it is read, so that a writer holds only one sum at a time."""

    def __init__(self, weights: Weights, scale: float) -> None:
        super().__init__(weights)
        self.adapters: dict[str, list[Adapter]] = {}
        self._scale = scale

    def __getitem__(self, name: str) -> np.ndarray:
        weight = self.data[name]
        for adapter in self.adapters.get(name, ()):
            a, b = adapter.matrices(self.data)
            delta = b * self._scale @ a
            weight = widened(weight) + (delta if adapter.sites[0].transposed else delta.T)
        return weight


def merged(model: Model, adaptation: Adaptation, weights: Weights) -> Model:
    """The model to export, with each adapter in its weight, or else beside it.

    It stays beside a weight that is quantized, or that is also something else, as a tied
    embedding is.
    """
    values, current, kept = Values(model), _MergedWeights(weights, adaptation.scale), []
    for adapter in adaptation.adapters:
        name, sites = adapter.weight, adapter.sites
        if is_beside(sites) and (values.is_quantized(name) or values.count_uses(name) > len(sites)):
            kept.append(adapter)
        else:
            current.adapters.setdefault(name, []).append(adapter)
    branches, factors = _branches(values, replace(adaptation, adapters=kept), weights)
    return _with_factors(replace(model, weights=cast(Any, current)), branches, factors)


def with_adapter_inputs(
    model: Model, adaptation: Adaptation, weights: Weights, trained: Collection[str]
) -> Model:
    """The base model, with an optional input for each array of `runtime_arrays`.

    The factors default to a rank of 0, which adds nothing, and the rest to the file's own values.
    """
    branches, factors = _branches(Values(model), adaptation, weights)
    ports: list[ValueInfoProto] = []
    for branch in branches:
        down, up, site = branch.down, branch.up, branch.sites[0]
        # Each has a rank of its own: that of a joined query, key and value is the sum of theirs.
        element = helper.np_dtype_to_tensor_dtype(branch.dtype)
        rank = f"lora_rank_{len(ports) // 2}"
        factors[down], factors[up] = factors[down][:, :0], factors[up][:0]
        ports.append(helper.make_tensor_value_info(down, element, [site.inputs, rank]))
        ports.append(helper.make_tensor_value_info(up, element, [rank, site.outputs]))
    skeleton = copy_of(model.skeleton)
    own = {stub.name: adaptation.base.weights[stub.name] for stub in skeleton.graph.initializer}
    base = replace(model, skeleton=skeleton, weights={**weights, **own})
    result = _with_factors(base, branches, factors)
    graph = result.skeleton.graph
    declared = {port.name for port in graph.input}
    graph.input.extend(ports)
    graph.input.extend(
        helper.make_tensor_value_info(stub.name, stub.data_type, stub.dims)
        for stub in graph.initializer
        if stub.name in trained and stub.name not in declared
    )
    # Before that version an initializer cannot be overridden.
    result.skeleton.ir_version = max(result.skeleton.ir_version, 4)
    return result


def runtime_arrays(
    model: Model, adaptation: Adaptation, weights: Weights, trained: Collection[str]
) -> dict[str, np.ndarray]:
    """What an ``.onnx_adapter`` holds: the factors, and the other weights that have trained."""
    return _branches(Values(model), adaptation, weights)[1] | {
        stub.name: narrowed(stub.name, weights[stub.name], stub.data_type)
        for stub in model.skeleton.graph.initializer
        if stub.name in trained
    }


def _branches(
    values: Values, adaptation: Adaptation, weights: Weights
) -> tuple[list[Branch], dict[str, np.ndarray]]:
    """Each adapter's branch and factors, in the type that the file computes its matmul in."""
    branches, factors = [], {}
    for adapter in adaptation.adapters:
        branches.append(branch := adapter.branch(values.float_type(_joined_to(adapter))))
        element = helper.np_dtype_to_tensor_dtype(branch.dtype)
        a, b = adapter.matrices(weights)
        for name, value in ((branch.down, a.T), (branch.up, b.T * adaptation.scale)):
            factors[name] = np.ascontiguousarray(narrowed(name, value, element), branch.dtype)
    return branches, factors


def _joined_to(adapter: Adapter) -> str:
    return str(adapter.sites[0].x) if is_beside(adapter.sites) else adapter.weight


def _with_factors(model: Model, branches: list[Branch], factors: Weights) -> Model:
    if not branches:
        return model
    skeleton, weights = copy_of(model.skeleton), copy(model.weights)
    replace_all(
        skeleton.graph.node, with_branches(skeleton.graph.node, branches, opset_of(skeleton))
    )
    for name, value in factors.items():
        add_weight(skeleton.graph, weights, name, value)
    return replace(model, skeleton=skeleton, weights=weights)
