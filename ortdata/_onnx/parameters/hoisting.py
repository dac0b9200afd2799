"""Moves the weights inside If, Loop and Scan to the main graph, where a body can read them too."""

from collections import Counter

import numpy as np
import onnx
from onnx import numpy_helper

from ortdata._ir import is_float
from ortdata._onnx.model import (
    add_weight,
    all_graphs,
    constant_value,
    names_defined,
    rename_values,
    replace_all,
    standard_op,
    unused_name,
)

# Smaller arrays of integers are shapes and axes, which the runtime looks for in the body itself.
_QUANTIZED_FROM = 65


def hoist_weights(graph: onnx.GraphProto, weights: dict[str, np.ndarray]) -> set[str]:
    """Constant nodes move too if the file has no other weights. Gives the names of those."""
    _, *bodies = all_graphs(graph)
    if not bodies:
        return set()
    names = Counter(name for each in (graph, *bodies) for name in names_defined(each))
    found, literals = [_initializers(body) for body in bodies], set[str]()
    arrays = (x for each in (weights, *found) for x in each.values())
    has_weights = any(is_float(x.dtype) and x.ndim for x in arrays)
    # Inner bodies come first, since refilling a body copies those within it.
    for body, own in reversed(list(zip(bodies, found, strict=True))):
        constants = {} if has_weights else _constants(body)
        own |= constants
        ports = {port.name for port in (*body.input, *body.output)}
        new = {n: unused_name(n, names) if names[n] > 1 else n for n in own if n not in ports}
        names.update(new.values())
        literals.update(new[name] for name in constants.keys() & new.keys())
        for old, name in new.items():
            add_weight(graph, weights, name, own[old])
        for field in (body.initializer, body.value_info):
            replace_all(field, [each for each in field if each.name not in new])
        replace_all(body.node, [node for node in body.node if node.output[0] not in new])
        for node in body.node:
            rename_values(node, lambda name, new=new: new.get(name, name))  # type: ignore[misc]
    return literals


def _initializers(body: onnx.GraphProto) -> dict[str, np.ndarray]:
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in body.initializer}
    return {n: x for n, x in arrays.items() if is_float(x.dtype) or x.size >= _QUANTIZED_FROM}


def _constants(body: onnx.GraphProto) -> dict[str, np.ndarray]:
    arrays = {n.output[0]: constant_value(n) for n in body.node if standard_op(n) == "Constant"}
    return {name: x for name, x in arrays.items() if is_float(x.dtype) and x.ndim}
