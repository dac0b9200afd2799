"""Joins layers into a model, or onto the end of one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from ortdata._backends import serialize
from ortdata._checksums import unseeded_note
from ortdata._ir import Graph, Tensor
from ortdata._onnx.model import ModelSource, constant_node, replace_all
from ortdata._options import check_number
from ortdata.layers._dense import Embedding
from ortdata.layers._graft import Stump
from ortdata.layers._layer import Layer, Parameters

_OUTPUT = "output"


def sequential(
    layers: Sequence[Layer],
    input_shape: int | Sequence[int | None],
    *,
    dtype: Any = np.float32,
    seed: int | None = None,
) -> onnx.ModelProto:
    """A model that runs the layers in order, from the input ``"X"`` to the output ``"output"``.

    Dropout and BatchNorm are in training mode in it, until `Trainer.to_onnx` switches them.

    Parameters
    ----------
    layers : sequence of layers
        The weights of the layer at position k are named ``"k.weight"`` and ``"k.bias"``.
    input_shape : int or sequence
        The shape of one row. None is a dynamic dimension.
    dtype : dtype
        The type of the weights.
    seed : int, optional
        Fixes the starting weights.
    """
    row = list(input_shape) if isinstance(input_shape, Sequence) else [input_shape]
    for length in row:
        check_number("A length in input_shape", 1 if length is None else length, 1, whole=True)
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype is {np.dtype(dtype)}, but must be float32 or float64.")
    graph = Graph()
    taken = np.int64 if layers and isinstance(layers[0], Embedding) else dtype
    x = graph.input("X", taken, [None, *(None if n is None else int(n) for n in row)])
    parameters = Parameters(graph, np.dtype(dtype), np.random.RandomState(seed), {"X": x})
    return _written(layers, x, parameters, seed)


def with_head(
    model: ModelSource,
    layers: Sequence[Layer],
    *,
    after: str | None = None,
    replace: str | None = None,
    seed: int | None = None,
) -> onnx.ModelProto:
    """A copy of a model that continues through these layers, to the one output ``"output"``.

    Parameters
    ----------
    model : ModelProto, bytes or path
    layers : sequence of layers
        The weights of the layer at position k are named ``"head.k.weight"`` and
        ``"head.k.bias"``, so ``Trainer(trainable=["head.*"])`` trains them alone.
    after : str, optional
        The output, or any value inside the model, that the layers read. By default the first
        output of floats. What it does not depend on, such as an old head, is removed.
    replace : str, optional
        In place of `after`, the source name of a layer, such as ``"fc"`` or ``"classifier"``.
        The layers read what its first weight was applied to. It and all that follows are removed.
    seed : int, optional
        Fixes the starting weights.

    Examples
    --------
    >>> from ortdata.layers import Embedding, Linear, MeanPool
    >>> encoder = sequential([Embedding(100, 8)], input_shape=[None])
    >>> model = with_head(encoder, [MeanPool(mask="X"), Linear(2)])
    >>> [weight.name for weight in model.graph.initializer]
    ['0.weight', 'head.1.weight', 'head.1.bias']
    >>> [weight.name for weight in with_head(model, [Linear(5)], replace="head").graph.initializer]
    ['0.weight', 'head_1.0.weight', 'head_1.0.bias']
    """
    if after is not None and replace is not None:
        raise ValueError("Give `after`, a value, or `replace`, a layer, but not both.")
    stump, graph = Stump(model, after, replace, reserved=_OUTPUT), Graph()
    x, inputs = stump.declare(graph)
    dtype = np.result_type(x.dtype, np.float32)
    prefix = stump.unused_prefix("head")
    parameters = Parameters(graph, dtype, np.random.RandomState(seed), inputs, prefix)
    return stump.joined(_written(layers, x.cast(dtype), parameters, seed), prefix)


def _written(
    layers: Sequence[Layer], x: Tensor, parameters: Parameters, seed: int | None
) -> onnx.ModelProto:
    prefix = parameters.prefix
    for index, layer in enumerate(layers):
        if not isinstance(layer, Layer):
            raise TypeError(f"layers[{index}] is {layer!r}, but must be a layer, such as ReLU().")
        parameters.prefix = f"{prefix}{index}."
        x = layer._apply(x, parameters)
    model = serialize({_OUTPUT: x}).model
    graph, weights = model.graph, parameters.values
    # Initializers are trained, so only the weights may be initializers.
    constants = [constant_node(t.name, numpy_helper.to_array(t)) for t in graph.initializer]
    replace_all(graph.node, [*constants, *graph.node])
    replace_all(graph.input, [port for port in graph.input if port.name not in weights])
    replace_all(graph.initializer, map(numpy_helper.from_array, weights.values(), weights))
    if seed is None:
        # Each run of the program samples others, which a Checkpoint must not take for another fit.
        for tensor in graph.initializer:
            tensor.doc_string = unseeded_note(weights[tensor.name])
    return model
