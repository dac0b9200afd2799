"""An ONNX model with the card that ties it to a table, and the parts that it is made of."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.utils import Extractor

from ortdata._backends import serialize
from ortdata._ir import Graph, Tensor
from ortdata._onnx.exporter import Head, usual_loss
from ortdata._onnx.importer import import_model
from ortdata._onnx.model import ModelSource, Port, constant_node, read, replace_all, unused_name
from ortdata._step import LossSource, resolve, some_of
from ortdata.data import Header
from ortdata.tabular._card import Card, Target, input_ports
from ortdata.tabular._encoding.features import encode
from ortdata.tabular._encoding.profiles import Categories, ColumnOptions, Profile
from ortdata.tabular._network import PREFIX, Weights
from ortdata.tabular._targets import row_losses, split
from ortdata.tabular._wording import counted

FEATURES, _SCORES = "ortdata:features", "ortdata:scores"
_FORMS = {
    "number": "float64{unit}, with NaN for a missing value",
    "file": "the file's array as float32, an image in [0, 1]",
    "text": 'text, with "" for a missing value. Spaces, letter case and a ".0" do not matter',
    "date": 'a date as text, such as {date}2024-12-25 or 2024-12-25T09:30+01:00, or ""',
    "time": 'a time of day as text, such as 09:30, 21:30:15 or 9:30 PM, or ""',
}
_OTHER_DATES = {"dmy": "25/12/2024, ", "mdy": "12/25/2024, ", "ymd": "24/12/25, "}

# Gives the scores, from the features and the weights.
Network = Callable[[Tensor, Mapping[str, Tensor]], Tensor]


@dataclass
class TableModel:
    """Raw columns in and predictions out. The card says where its network lies."""

    proto: onnx.ModelProto
    card: Card
    # Those that it was read from.
    files: Sequence[Path] = ()
    predictors: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, source: ModelSource) -> Self:
        """Read any model in one piece. One with no card is plain, and has to be tied to a table."""
        proto, weights, files = read(source)
        for stub in proto.graph.initializer:
            stub.CopyFrom(numpy_helper.from_array(weights[stub.name], stub.name))
        return cls(proto, Card.read(proto) or Card({}, {}, []), files)

    @property
    def is_plain(self) -> bool:
        """Whether it has never been trained on a table."""
        return not self.card.target_columns

    def tie(self, header: Header, left_out: set[str]) -> None:
        """Choose a plain model's columns, which it gets unscaled.

        Inputs take the columns of their names. A model's only input may take all, in order.
        """
        ports = self.ports()
        columns = [n for n in header.data_names_without(left_out) if n not in header.unnamed]
        inputs = {name: [name] for name in ports}
        if absent := [name for name in ports if name not in header]:
            if len(ports) > 1:
                raise ValueError(
                    f"{header.path} has no column for the model's input {some_of(absent)}."
                )
            inputs = {absent[0]: columns}
            _check_width(absent[0], ports[absent[0]], header, columns)
        types = {
            column: "text" if ports[name].dtype.kind == "O" else "number"
            for name, own in inputs.items()
            for column in own
        }
        outputs = [port.name for port in self.proto.graph.output]
        others = (name for name in outputs[1:] if "prob" in name.lower())
        self.card = Card(inputs, types, [Target([], outputs[0], next(others, None))])

    @property
    def trainable(self) -> list[str] | None:
        return [f"{PREFIX}*"] if self.card.features else None

    def ports(self) -> dict[str, Port]:
        return input_ports(self.proto)

    def network(self) -> onnx.ModelProto:
        """The part that is trained."""
        if self.card.features is None or self.card.scores is None:
            return self.proto
        return Extractor(self.proto).extract_model([self.card.features], [self.card.scores])

    def encoder(self) -> onnx.ModelProto | None:
        """The part before the network, if there is one."""
        if self.card.features is None:
            return None
        return Extractor(self.proto).extract_model(list(self.card.inputs), [self.card.features])

    def head(self) -> Head:
        """How the network's scores are read. A plain model's are those that a Trainer takes."""
        model, output = import_model(self.network()), self.card.scores
        return Head.for_classes(model, resolve(model, "squared_error", output, None, None).output)

    def loss(self, output: str | None = None) -> LossSource:
        """The network's loss, on targets from `encode_targets`. A plain model's follows its end."""
        targets = self.card.targets
        if len(targets) > 1:
            return lambda scores, wanted: row_losses(targets, scores, wanted)
        if self.is_plain:
            model = import_model(self.proto)
            return usual_loss(model, resolve(model, "squared_error", output, None, None).output)
        if targets[0].classes is None:
            return "squared_error"
        return "cross_entropy" if self.head().width > 1 else "binary_cross_entropy"

    def rename_targets(self, names: Sequence[str]) -> None:
        """Predict these columns instead. Those with the names that it knows may be in any order."""
        known = self.card.target_columns
        if len(names) != len(known):
            raise ValueError(
                f"The model predicts {some_of(known)}, so it needs {counted(len(known), 'target')}."
            )
        others = iter([name for name in names if name not in known])
        new = {name: name if name in names else next(others) for name in known}
        self.card.readings = {new.get(name, name): x for name, x in self.card.readings.items()}
        for target in self.card.targets:
            target.columns = [new[name] for name in target.columns]

    def replace_network(self, trained: onnx.ModelProto) -> None:
        if self.card.features is None:
            self.proto = trained
            return
        weights = weights_of(trained)
        for tensor in self.proto.graph.initializer:
            if tensor.name in weights:
                tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name], tensor.name))

    def to_onnx(self) -> onnx.ModelProto:
        """A copy that holds the card."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        self.card.write(proto)
        return proto


class TableEncoding:
    """A new model, of which only the encoding exists so far."""

    def __init__(
        self, profiles: Mapping[str, Profile], targets: list[Target], options: ColumnOptions
    ) -> None:
        outputs = {name for target in targets for name in (target.prediction, target.probabilities)}
        taken, inputs = {*profiles, *filter(None, outputs)}, {}
        for column in profiles:
            is_free = (
                column and column not in outputs and not column.startswith(("ortdata:", PREFIX))
            )
            inputs[column if is_free else unused_name(f"input_{column}", taken)] = column
        self.card = Card(
            inputs={name: [column] for name, column in inputs.items()},
            types={column: profile.type for column, profile in profiles.items()},
            targets=targets,
            features=FEATURES,
            scores=_SCORES,
            missing=options.missing,
            categories={n: p.categories for n, p in profiles.items() if isinstance(p, Categories)},
        )
        self.card.record(options.readings)
        by_input = {name: profiles[column] for name, column in inputs.items()}
        features, self.counts, self._guards = encode(Graph(), by_input, options)
        self._features = _boundary(features)

    def encoder(self) -> onnx.ModelProto:
        return serialize({FEATURES: self._features}).model

    def finished(self, network: Network, weights: Weights) -> TableModel:
        features, targets = self._features, self.card.targets
        scores = _boundary(network(features, weight_inputs(features.graph, weights)))
        outputs: dict[str, Tensor] = {}
        for target, own in zip(targets, split(scores, targets), strict=True):
            outputs |= _decoded(own, target)
        guards = {f"ortdata:guard:{name}": guard for name, guard in self._guards.items()}
        cuts = {FEATURES: features, _SCORES: scores} | guards
        proto = with_weights(outputs | cuts, weights)
        proto.graph.value_info.extend(proto.graph.output[-len(cuts) :])
        del proto.graph.output[-len(cuts) :]
        forms = {name: _form(self.card, column) for name, (column,) in self.card.inputs.items()}
        for port in proto.graph.input:
            port.doc_string = forms[port.name]
        # The runtime's error quotes the name of the node that fails.
        names = dict(zip(guards, self._guards, strict=True))
        for node in proto.graph.node:
            if name := names.get(node.output[0]):
                node.name = f"{name} must be {forms[name]}"
        proto.doc_string = "\n".join(_description(proto, self.card))
        return TableModel(proto, self.card)


def weights_of(network: onnx.ModelProto) -> Weights:
    own = (tensor for tensor in network.graph.initializer if tensor.name.startswith(PREFIX))
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in own}


def weight_inputs(graph: Graph, weights: Weights) -> dict[str, Tensor]:
    return {name: graph.input(name, weight.dtype, weight.shape) for name, weight in weights.items()}


def with_weights(outputs: Mapping[str, Tensor], weights: Weights) -> onnx.ModelProto:
    """The model in which `weight_inputs` are the only initializers, and so all that is trained."""
    model = serialize(outputs).model
    graph = model.graph
    constants = [constant_node(t.name, numpy_helper.to_array(t)) for t in graph.initializer]
    replace_all(graph.node, [*constants, *graph.node])
    replace_all(graph.input, [port for port in graph.input if port.name not in weights])
    replace_all(graph.initializer, map(numpy_helper.from_array, weights.values(), weights))
    return model


def _boundary(x: Tensor) -> Tensor:
    """A place to cut the graph, which no simplification looks through."""
    return x.graph.add_node("Identity", [x], {}, [x.shape])[0]


def _decoded(scores: Tensor, target: Target) -> dict[str, Tensor]:
    if target.classes is None:
        values = scores.cast(np.float64) * np.array(target.scale) + np.array(target.offset)
        return {target.prediction: values.squeeze(1) if target.width == 1 else values}
    graph, probabilities = scores.graph, scores.op("Softmax", axis=1)
    best = probabilities.op("ArgMax", axis=1, keepdims=0)
    (labels,) = graph.add_node("Gather", [graph.constant(target.labels), best], {}, [best.shape])
    return {target.prediction: labels, str(target.probabilities): probabilities}


def _form(card: Card, column: str) -> str:
    reading = card.reading(column)
    unit = "seconds" if reading.kind == "duration" else reading.unit
    date = _OTHER_DATES.get(reading.date_order or "", "")
    return _FORMS[card.types[column]].format(unit=f" in {unit}" if unit else "", date=date) + "."


def _description(proto: onnx.ModelProto, card: Card) -> Iterator[str]:
    yield "Feed each input one column of the table, with an element for each row."
    yield from (f"{port.name}: {port.doc_string}" for port in proto.graph.input)
    yield "Any other text counts as an unseen category, but among dates and times it is an error."
    for target in card.targets:
        yield f"{target.prediction}: the predicted {target.name}."
        if target.classes:
            yield f"{target.probabilities}: a column for each of {some_of(target.classes)}."


def _check_width(name: str, port: Port, header: Header, columns: Sequence[str]) -> None:
    row: Any = (None,) if port.shape is None else port.shape[1:]
    found = sum(len(header.find(column).positions) for column in columns)
    if len(columns) != 1 and None not in row and found != (wanted := math.prod(row)):
        raise ValueError(
            f"The model's input {name!r} takes {wanted} values a row, but {header.path} gives "
            f"{found}: {some_of(columns) or 'no column'}. Leave columns out with --ignore, or name "
            f"them {name}__0 to {name}__{wanted - 1}."
        )
