"""Writes a trained model or its adapter to the files that other programs load."""

import json
import os
from pathlib import Path

import onnx
import safetensors.numpy
from onnx.external_data_helper import set_external_data

from ortdata._adapters import merged, peft_files, runtime_arrays, with_adapter_inputs
from ortdata._disk import replacing
from ortdata._exporter import for_inference
from ortdata._runtime import write_adapter
from ortdata.training._learner import Learner

FilePath = str | os.PathLike[str]

# A protobuf message ends at 2 GiB, and the graph needs some of that.
_MAX_EMBEDDED = 2**31 - 2**26
_MIN_EXTERNAL = 1024
# The runtime maps external data into memory where it starts at a page.
_ALIGNMENT = 4096


def inference_model(learner: Learner, adapter_inputs: bool) -> onnx.ModelProto:
    model, weights = learner.objective.model, learner.weights()
    if (adaptation := learner.objective.adaptation) is None:
        if adapter_inputs:
            raise ValueError("adapter_inputs=True needs a trainer that has an `adapter`.")
    elif adapter_inputs:
        model = with_adapter_inputs(model, adaptation, weights, learner.changed)
        weights = model.weights
    else:
        model = merged(model, adaptation, weights)
        weights = model.weights
    return for_inference(model, weights)


def save_model(model: onnx.ModelProto, path: FilePath) -> None:
    """One file where it fits, else with the weights in ``<path>.data``. Empties those tensors."""
    sizes = [len(tensor.raw_data) for tensor in model.graph.initializer]
    with replacing(path) as draft:
        if sum(sizes) <= _MAX_EMBEDDED:
            draft.write_bytes(model.SerializeToString())
            return
        location = f"{Path(path).name}.data"
        with replacing(Path(path).with_name(location)) as data, open(data, "wb") as file:
            for tensor, size in zip(model.graph.initializer, sizes, strict=True):
                if size >= _MIN_EXTERNAL:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    set_external_data(tensor, location, file.tell(), size)
                    file.write(tensor.raw_data)
                    tensor.ClearField("raw_data")
            draft.write_bytes(model.SerializeToString())


def save_adapter(learner: Learner, path: FilePath) -> None:
    objective, path = learner.objective, Path(path)
    if objective.adaptation is None:
        raise ValueError("This trainer has no adapter. Give it one as Trainer(adapter=LoRA()).")
    if path.suffix not in (".safetensors", ".onnx_adapter"):
        raise ValueError(
            f"The path is {str(path)!r}, but must end in .safetensors for peft, or in "
            ".onnx_adapter for ONNX Runtime."
        )
    trained = (objective.model, objective.adaptation, learner.weights(), learner.changed)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        if path.suffix == ".onnx_adapter":
            write_adapter(runtime_arrays(*trained), draft)
            return
        config, arrays = peft_files(*trained)
        draft.write_bytes(safetensors.numpy.save(arrays, {"format": "pt"}))
        with replacing(path.with_name("adapter_config.json")) as beside:
            beside.write_text(json.dumps(config, indent=2), encoding="utf-8")
