"""The folder that `Trainer.export_step` writes, and the state that comes back from it."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ortdata._backends import serialize
from ortdata._disk import replacing
from ortdata._ir import Tensor
from ortdata._onnx.model import rename_values
from ortdata._onnx.parameters import some_of
from ortdata._step import LOSS_GROUP, counter_name, exported_graphs, slot_name
from ortdata.training._model import TrainableModel

_STATE_FILE = "state.safetensors"


def write(folder: str | os.PathLike[str], model: TrainableModel) -> None:
    if "__metadata__" in model.objective.changing:
        raise ValueError("safetensors cannot hold a weight named '__metadata__'. Rename it.")
    exported = exported_graphs(model.recipe, model.state.rate_scale)
    files = {
        "step.onnx": _standard(exported.step, exported.names),
        "predict.onnx": _standard(exported.predict, exported.names),
        _STATE_FILE: safetensors.numpy.save(_arrays(model)),
        "step.json": json.dumps(exported.protocol, indent=2).encode(),
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    # No file replaces an older one until all four are written.
    with ExitStack() as drafts:
        for name, content in files.items():
            draft = replacing(Path(folder, name), keep=model.objective.model.files)
            drafts.enter_context(draft).write_bytes(content)


def load_state(source: Mapping[str, Any] | str | os.PathLike[str], model: TrainableModel) -> None:
    name, given = ("The state", source) if isinstance(source, Mapping) else _read(Path(source))
    weights, statistics = model.objective.model.weights, model.objective.statistics
    given = _untied(given, model)
    # An earlier release may have had other defaults, so a fresh trainer takes on the step's.
    held = [each for each in weights if each in given and each not in statistics]
    adopts = model.trains_defaults and not model.state.steps and held
    try:
        if adopts and set(held) != set(model.objective.trainable):
            model.choose(held)
        _load(name, given, model)
    except ValueError:
        if adopts:
            model.choose(None)
        raise


def _untied(given: Mapping[str, Any], model: TrainableModel) -> dict[str, Any]:
    """Earlier releases trained weights that an exporter had merged as one. Each starts from it."""
    arrays, slots = dict(given), [None, *model.recipe.layout.slots]
    for copy, original in model.objective.model.copies.items():
        for slot in slots if copy not in given else ():
            if (key := slot_name(original, slot)) in given:
                arrays[slot_name(copy, slot)] = given[key]
    return arrays


def _load(name: str, given: Mapping[str, Any], model: TrainableModel) -> None:
    wanted = _arrays(model)
    if strange := sorted(given.keys() ^ wanted.keys()):
        raise ValueError(
            f"{name} is not of this trainer's step: only one of the two has {some_of(strange)}."
        )
    arrays = {key: np.asarray(given[key], wanted[key].dtype) for key in wanted}
    for key, array in arrays.items():
        if array.shape != wanted[key].shape:
            raise ValueError(f"{name} has {key!r} of shape {array.shape}, not {wanted[key].shape}.")
        if not np.isfinite(array).all():
            raise ValueError(f"{name} holds NaN or infinity in {key!r}: its training diverged.")
    if (steps := arrays.pop(counter_name(model.objective)).item()) < 0:
        raise ValueError(f"{name} counts {steps} steps.")
    model.state.load(steps, arrays)


def _standard(outputs: Mapping[str, Tensor], names: Mapping[str, str]) -> bytes:
    """The graph in standard operators, with all its inputs, and some of them renamed."""
    proto = serialize(outputs, keep_inputs=next(iter(outputs.values())).graph.inputs).model
    if foreign := sorted({f"{n.domain}.{n.op_type}" for n in proto.graph.node if n.domain}):
        raise ValueError(
            f"An exported step has standard operators only, but the model needs {some_of(foreign)}."
        )
    for node in proto.graph.node:
        rename_values(node, lambda name: names.get(name, name))
    for port in proto.graph.input:
        port.name = names.get(port.name, port.name)
    return proto.SerializeToString()


def _arrays(model: TrainableModel) -> dict[str, np.ndarray]:
    # The exported step is in full precision, and scales no loss.
    scaling = {slot_name(LOSS_GROUP, slot) for slot in model.recipe.layout.scaling}
    arrays = {name: x for name, x in model.state.read(slots=True).items() if name not in scaling}
    return arrays | {counter_name(model.objective): np.array([model.state.steps], np.int64)}


def _read(path: Path) -> tuple[str, Mapping[str, np.ndarray]]:
    path = path / _STATE_FILE if path.is_dir() else path
    try:
        return repr(str(path)), safetensors.numpy.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise ValueError(f"{str(path)!r} is not a whole safetensors file: {error}") from error
