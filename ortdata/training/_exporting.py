"""Writes a trained model or its adapter to the files that other programs load."""

import json
import os
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import safetensors.numpy
from onnx import helper, numpy_helper

from ortdata._disk import replacing
from ortdata._onnx.exporter import embed, for_inference, is_plain
from ortdata._onnx.model import Model
from ortdata._passes.adapters import merged, peft_files, runtime_arrays, with_adapter_inputs
from ortdata._runtime import write_adapter
from ortdata.training._learner import Learner

FilePath = str | os.PathLike[str]

# A protobuf message ends at 2 GiB, and the graph needs some of that.
_MAX_EMBEDDED = 2**31 - 2**26
_MIN_EXTERNAL = 1024
# The runtime maps external data into memory where it starts at a page.
_ALIGNMENT = 4096


def inference_model(learner: Learner, adapter_inputs: bool) -> onnx.ModelProto:
    model = _deployed(learner, adapter_inputs)
    return for_inference(model, model.weights)


def save_model(learner: Learner, path: FilePath, adapter_inputs: bool) -> None:
    """One file where it fits, else with the weights in ``<path>.data``, which are not copied."""
    model, location = _deployed(learner, adapter_inputs), f"{Path(path).name}.data"
    with replacing(path) as draft:
        if sum(map(_size, model.skeleton.graph.initializer)) <= _MAX_EMBEDDED:
            draft.write_bytes(for_inference(model, model.weights).SerializeToString())
            return
        with replacing(Path(path).with_name(location)) as data, open(data, "wb") as file:
            proto = for_inference(model, model.weights, partial(_append, file, location))
            draft.write_bytes(proto.SerializeToString())


def _deployed(learner: Learner, adapter_inputs: bool) -> Model:
    """The model with its current weights, and with any adapter in the form that is exported."""
    model, weights = learner.objective.model, learner.weights()
    if (adaptation := learner.objective.adaptation) is None:
        if adapter_inputs:
            raise ValueError("adapter_inputs=True needs a trainer that has an `adapter`.")
        return replace(model, weights=weights)
    if adapter_inputs:
        return with_adapter_inputs(model, adaptation, weights, learner.changed)
    return merged(model, adaptation, weights)


def _size(stub: onnx.TensorProto) -> int:
    """Its bytes, or more for a type of under 8 bits."""
    return prod(stub.dims) * helper.tensor_dtype_to_np_dtype(stub.data_type).itemsize


def _append(file: BinaryIO, location: str, stub: onnx.TensorProto, value: np.ndarray) -> None:
    """Write the weight at the end of the file of external data, unless it is small or text."""
    if value.nbytes < _MIN_EXTERNAL or stub.data_type == stub.STRING:
        embed(stub, value)
        return
    file.write(bytes(-file.tell() % _ALIGNMENT))
    start = file.tell()
    plain = np.ascontiguousarray(value).data if is_plain(value) else None
    file.write(plain or numpy_helper.from_array(value).raw_data)
    stub.data_location = stub.EXTERNAL
    for key, entry in {
        "location": location,
        "offset": start,
        "length": file.tell() - start,
    }.items():
        stub.external_data.add(key=key, value=str(entry))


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
