"""A new model for a table: encoding, a perceptron and the target's decoding, in one graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.utils import Extractor

from ortdata import layers
from ortdata._autodiff import Mode, trace
from ortdata._builder import Graph, Tensor
from ortdata._compiler import serialize
from ortdata._importer import import_model
from ortdata.tabular._card import Card, unused_name
from ortdata.tabular._encoding import encode
from ortdata.tabular._profile import Moments, Profile

MAX_WIDTH = 200_000
_HIDDEN = 128
_FEATURES, _SCORES = "ortdata:features", "ortdata:scores"
_PREDICTION, _PROBABILITIES = "prediction", "probabilities"
_WEIGHT_PREFIX = "network."


def new_model(
    profiles: Mapping[str, Profile], classes: list[Any] | None, target: Moments, seed: int
) -> tuple[onnx.ModelProto, Card]:
    taken, inputs = {*profiles, _PREDICTION, _PROBABILITIES}, {}
    for column in profiles:
        is_ours = column.startswith(("ortdata:", _WEIGHT_PREFIX))
        is_free = not is_ours and column not in (_PREDICTION, _PROBABILITIES)
        inputs[column if is_free else unused_name(f"input_{column}", taken)] = column
    card = Card(
        inputs={name: [column] for name, column in inputs.items()},
        types={column: profile.type for column, profile in profiles.items()},
        prediction=_PREDICTION,
        probabilities=_PROBABILITIES if classes else None,
        classes=classes,
        features=_FEATURES,
        scores=_SCORES,
    )
    if classes is None:
        card.offset, card.scale = target.mean.tolist(), target.scale.tolist()
    graph = Graph()
    encoded = encode(graph, {name: profiles[column] for name, column in inputs.items()})
    features = _boundary(graph.concat([*encoded.numbers, *(x for x, _ in encoded.codes)], 1))
    x = _one_hot(features, [count for _, count in encoded.codes])
    scores, weights = _perceptron(x, len(classes or card.scale), seed)
    cuts = {_FEATURES: features, _SCORES: scores}
    model = serialize(_decoded(scores, card) | cuts).model
    model.graph.value_info.extend(model.graph.output[-len(cuts) :])
    del model.graph.output[-len(cuts) :], model.graph.input[len(inputs) :]
    model.graph.initializer.extend(numpy_helper.from_array(w, n) for n, w in weights.items())
    return model, card


def encoding_part(model: onnx.ModelProto, card: Card) -> onnx.ModelProto | None:
    if card.features is None:
        return None
    return Extractor(model).extract_model(list(card.inputs), [card.features])


def trained_part(model: onnx.ModelProto, card: Card) -> onnx.ModelProto:
    if card.features is None or card.scores is None:
        return model
    return Extractor(model).extract_model([card.features], [card.scores])


def with_trained_part(model: onnx.ModelProto, card: Card, part: onnx.ModelProto) -> onnx.ModelProto:
    if card.features is None:
        return part
    trained = {tensor.name: tensor for tensor in part.graph.initializer}
    for tensor in model.graph.initializer:
        if tensor.name in trained:
            tensor.CopyFrom(trained[tensor.name])
    return model


def _boundary(x: Tensor) -> Tensor:
    """A place to cut the graph, which no simplification looks through."""
    return x.graph.add_node("Identity", [x], {}, [x.shape])[0]


def _one_hot(features: Tensor, counts: list[int]) -> Tensor:
    """Codes are spread out only here, so that the encoded table stays as narrow as the raw one."""
    if not counts:
        return features
    width: Any = features.shape[1]
    first = width - len(counts)
    places = np.repeat(np.arange(first, width), counts).tolist()
    codes = features.cast(np.int32).op("Gather", places, axis=1)
    flags = codes.equals(np.concatenate([np.arange(count) for count in counts])).cast(np.float32)
    return features.graph.concat([features.slice(1, 0, first), flags], 1) if first else flags


def _perceptron(x: Tensor, outputs: int, seed: int) -> tuple[Tensor, dict[str, np.ndarray]]:
    width: Any = x.shape[1]
    if width > MAX_WIDTH:
        raise ValueError(
            f"The table gives {width:,} numbers and categories a row, but the limit is "
            f"{MAX_WIDTH:,}. Leave columns out with --ignore, or give your own --model."
        )
    hidden = [layers.Linear(_HIDDEN), layers.ReLU()]
    network = import_model(
        layers.sequential([*hidden * 2, layers.Linear(outputs)], width, seed=seed)
    )
    weights = {name: w for name, w in network.weights.items() if w.dtype.kind == "f" and w.ndim}
    given = {n: x.graph.input(_WEIGHT_PREFIX + n, w.dtype, w.shape) for n, w in weights.items()}
    (scores,) = trace(network, ["output"], {"X": x} | given, Mode())
    return _boundary(scores), {_WEIGHT_PREFIX + name: w for name, w in weights.items()}


def _decoded(scores: Tensor, card: Card) -> dict[str, Tensor]:
    if card.classes is None:
        values = scores.cast(np.float64) * np.array(card.scale) + np.array(card.offset)
        return {_PREDICTION: values.squeeze(1) if len(card.scale) == 1 else values}
    graph, best = scores.graph, scores.op("ArgMax", axis=1, keepdims=0)
    (labels,) = graph.add_node("Gather", [graph.constant(labels_of(card)), best], {}, [best.shape])
    return {_PREDICTION: labels, _PROBABILITIES: scores.op("Softmax", axis=1)}


def labels_of(card: Card) -> np.ndarray:
    assert card.classes
    return np.array(card.classes, object if isinstance(card.classes[0], str) else None)
