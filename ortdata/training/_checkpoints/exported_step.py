"""The folder that `Trainer.export_step` writes, and the state that comes back from it."""

import json
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ortdata._backends import serialize
from ortdata._disk import FilePath, replacing
from ortdata._excerpts import quote_path
from ortdata._ir import Tensor
from ortdata._onnx.model import rename_graph
from ortdata._onnx.parameters import some_of
from ortdata._step import LOSS_GROUP, counter_name, exported_graphs, slot_name
from ortdata.training._model import TrainableModel

_STATE_FILE = "state.safetensors"


def write(folder: FilePath, model: TrainableModel) -> None:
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


def load_state(source: Mapping[str, Any] | FilePath, model: TrainableModel) -> TrainableModel:
    """The model with this state: itself, unless it is fresh and its defaults are not the step's."""
    name, given, unties = (
        ("The state", source, None) if isinstance(source, Mapping) else _read(source)
    )
    # Without step.json, nothing shows whether a weight stands for its copies too.
    is_clear = unties is not None or given.keys() >= model.objective.model.copies.keys()
    if is_clear and not model.state.steps and given.keys() != _arrays(model).keys():
        with suppress(ValueError):
            model = model.for_state(given, unties=unties is not False)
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
    return model


def _standard(outputs: Mapping[str, Tensor], names: Mapping[str, str]) -> bytes:
    """The graph in standard operators, with all its inputs, and some of them renamed."""
    proto = serialize(outputs, keep_inputs=next(iter(outputs.values())).graph.inputs).model
    if foreign := sorted({f"{n.domain}.{n.op_type}" for n in proto.graph.node if n.domain}):
        raise ValueError(
            f"An exported step has standard operators only, but the model needs {some_of(foreign)}."
        )
    rename_graph(proto.graph, lambda name: names.get(name, name))
    return proto.SerializeToString()


def _arrays(model: TrainableModel) -> dict[str, np.ndarray]:
    # The exported step is in full precision, and scales no loss.
    scaling = {slot_name(LOSS_GROUP, slot) for slot in model.recipe.layout.scaling}
    arrays = {name: x for name, x in model.state.read(slots=True).items() if name not in scaling}
    return arrays | {counter_name(model.objective): np.array([model.state.steps], np.int64)}


def _read(source: FilePath) -> tuple[str, Mapping[str, np.ndarray], bool | None]:
    """The file's name and arrays, and whether its step untied merged weights, if that is known."""
    path, unties = Path(source, _STATE_FILE) if Path(source).is_dir() else Path(source), None
    with suppress(OSError, ValueError):
        unties = "copies" in json.loads(path.with_name("step.json").read_bytes())
    try:
        return quote_path(path), safetensors.numpy.load(path.read_bytes()), unties
    except safetensors.SafetensorError as error:
        raise ValueError(f"{quote_path(path)} is not a whole safetensors file: {error}") from error
