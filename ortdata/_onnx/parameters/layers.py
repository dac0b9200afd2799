"""Finds a model's layers by their source names, and the value that each one reads."""

from itertools import accumulate

from ortdata._onnx.model import Model, names_read, writers_of
from ortdata._onnx.parameters.names import layer_weights, module_of, source_names
from ortdata._onnx.parameters.patterns import some_of

_QUANTIZERS = ("DynamicQuantizeLinear", "QuantizeLinear")


def layer_inputs(model: Model) -> dict[str, str]:
    """For each layer, the value to which its first weight is applied, in the order of the data.

    A module that holds layers comes before them, so the last one is the model's last layer.
    """
    nodes, sources = model.skeleton.graph.node, source_names(model)
    writers, data = writers_of(nodes), {port.name for port in model.skeleton.graph.input}
    data -= set(model.weights)
    # The weight of which a value is a transposed, cast or dequantized form.
    weights = {n: n for n in model.weights if model.is_parameter(n)}
    weights |= {n: n for n in layer_weights(model, model.weights) if model.weights[n].itemsize == 1}
    found: dict[str, str] = {}
    seen = set()
    for node in nodes:
        own = next((weights[name] for name in node.input if name in weights), None)
        if data.isdisjoint(names_read(node)):
            weights |= dict.fromkeys(node.output, own) if own else {}
            continue
        data.update(node.output)
        value = next((name for name in node.input if name in data), None)
        if own is None or value is None:
            continue
        title = sources.get(own, [own])[0]
        # A tied weight has the name of the first layer that reads it.
        path = (own in seen and module_of(node)) or title.rpartition(".")[0] or title
        seen.add(own)
        if value in writers and writers[value].op_type in _QUANTIZERS:
            value = writers[value].input[0]
        for module in accumulate(path.split("."), "{}.{}".format):
            found.setdefault(module, value)
    return found


def layer_input(model: Model, layer: str, what: str) -> str:
    """The value that a layer reads. The end of its name will do, where that is unique."""
    layers = layer_inputs(model)
    found = [layer] if layer in layers else [name for name in layers if name.endswith(f".{layer}")]
    if len(found) != 1:
        fault = f"fits {len(found)} layers" if found else "names no layer. The model has"
        listed = some_of((found or list(layers))[::-1]) or "none with weights"
        raise ValueError(f"{what} is {layer!r:.200}, which {fault}, from the last: {listed}.")
    return layers[found[0]]
