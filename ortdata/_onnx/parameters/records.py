"""What PyTorch's exporters record of a file's arrays."""

import re
from typing import Any, NamedTuple

import onnx

# TorchScript's name for what it computed from a parameter or a buffer.
FOLDED_BY_TORCHSCRIPT = re.compile(r"onnx::\w+|\d+")
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
SCOPES = "pkg.torch.onnx.name_scopes"

Origins = dict[str, frozenset[str]]


class TorchInput(NamedTuple):
    kind: str
    name: str


class TorchCall(NamedTuple):
    """The call that a node came from, and the names of its tensors in torch.export's graph."""

    target: str
    arguments: list[str]


def leaf(path: str) -> str:
    return path.rpartition(".")[2]


def properties(message: Any) -> dict[str, str]:
    return {each.key: each.value for each in message.metadata_props}


def torch_inputs(graph: onnx.GraphProto) -> dict[str, TorchInput]:
    """The parameters and buffers that torch.export lists, by their names in its own graph."""
    listing = properties(graph).get(_SIGNATURE, "")
    found = re.findall(r"(\w+): (\w+) target='([^']*)'", listing)
    return {placeholder: TorchInput(kind, name) for placeholder, kind, name in found}


def torch_origins(graph: onnx.GraphProto) -> Origins:
    """For values whose origin torch.export records, the parameters that they hold."""
    parameters = {each.name for each in torch_inputs(graph).values() if each.kind == "PARAMETER"}
    origins = {name: frozenset([name]) for name in parameters}
    for value in graph.value_info if parameters else ():
        if (sources := folded_from(value)) is not None:
            origins.setdefault(value.name, frozenset(parameters.intersection(sources)))
        elif properties(value).get(_KIND) in ("BUFFER", "CONSTANT_TENSOR"):
            origins.setdefault(value.name, frozenset())
    return origins


def folded_from(value: onnx.ValueInfoProto) -> list[str] | None:
    """The values that the exporter computed this one from, if it did."""
    listing = properties(value).get(_FOLDED_FROM)
    return None if listing is None else re.findall(r"'([^']*)'", listing)


def record_origin(value: onnx.ValueInfoProto, parameters: frozenset[str]) -> None:
    value.metadata_props.add(key=_FOLDED_FROM, value=str(sorted(parameters)))


def copy_scopes(source: onnx.NodeProto, target: onnx.NodeProto) -> None:
    """Make the target a part of the source's module, and of no call."""
    target.ClearField("metadata_props")
    target.metadata_props.add(key=SCOPES, value=properties(source).get(SCOPES, ""))


def torch_call(node: onnx.NodeProto) -> TorchCall:
    target, _, rest = properties(node).get("pkg.torch.onnx.fx_node", "").partition("(args = ")
    return TorchCall(target.partition("target=")[2], re.findall(r"%(?!sym_)(\w+)", rest))


def is_torchscript_node(node: onnx.NodeProto) -> bool:
    return node.name.startswith("/") or bool(re.fullmatch(rf"{node.op_type}_\d+", node.name))


def is_as_torchscript_wrote(model: onnx.ModelProto) -> bool:
    """Optimizers merge arrays without a trace. They add inferred shapes, or opsets of their own."""
    is_plain = not model.graph.value_info and len(model.opset_import) == 1
    return is_plain and model.producer_name == "pytorch"
