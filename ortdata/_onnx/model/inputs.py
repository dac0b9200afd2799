"""What a file shows of its inputs: the names of their axes, and which are a key-value cache."""

import re

from ortdata._ir import Dim, is_float
from ortdata._onnx.model.model import Model

_CACHE_NAME = re.compile(
    r"past(_\d+|_?(key|value|k|v)s?([._].*|\d+)?)?$|.*(key|value|kv|[._]k|[._]v|^k|^v)_?cache",
    re.IGNORECASE,
)
# A convolution's or a linear attention's state has a fixed size, and starts at zero.
_STATE_NAME = re.compile(r"past[._].*(conv|recurrent)", re.IGNORECASE)


def axis_labels(model: Model) -> dict[str, list[str]]:
    """The name of each axis of each input, which is empty where it has none."""
    ports = {port.name: port.type.tensor_type.shape.dim for port in model.skeleton.graph.input}
    return {name: [dim.dim_param for dim in ports.get(name, ())] for name in model.inputs}


def empty_caches(model: Model, rows: Dim = 0) -> dict[str, list[Dim]]:
    """The inputs for the keys and values of earlier tokens, each with its shape when empty."""
    ports = list(model.inputs.items())
    # With only one free axis, that is the rows if the first input's are free.
    fewest = 2 if any(port.shape and port.shape[0] is None for _, port in ports[:1]) else 1
    shapes: dict[str, list[Dim]] = {}
    for name, port in ports[1:]:
        free = [axis for axis, length in enumerate(port.shape or ()) if length is None]
        if not (is_float(port.dtype) and port.shape and len(port.shape) > 2):
            continue
        if _STATE_NAME.match(name) and free == [0]:
            shapes[name] = [rows, *(length or 0 for length in port.shape[1:])]
        elif _CACHE_NAME.match(name) and len(free) >= fewest:
            shapes[name] = [length or 0 for length in port.shape]
            shapes[name][free[0]] = rows if fewest == 2 else 0
    return shapes
