"""The folder that `Trainer.export_step` writes, and the state that comes back from it."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ortdata._disk import replacing
from ortdata._execution import Snapshot, State
from ortdata._step import LOSS_GROUP, Recipe, counter_name, portable, slot_name, some_of

_STATE_FILE = "state.safetensors"


def write(folder: str | os.PathLike[str], recipe: Recipe, state: State) -> None:
    if "__metadata__" in recipe.objective.changing:
        raise ValueError("safetensors cannot hold a weight named '__metadata__'. Rename it.")
    exported = portable(recipe, state.rate_scale)
    files = {
        "step.onnx": exported.step.SerializeToString(),
        "predict.onnx": exported.predict.SerializeToString(),
        _STATE_FILE: safetensors.numpy.save(_arrays(recipe, state)),
        "step.json": json.dumps(exported.protocol, indent=2).encode(),
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    # No file replaces an older one until all four are written.
    with ExitStack() as drafts:
        for name, content in files.items():
            drafts.enter_context(replacing(Path(folder, name))).write_bytes(content)


def load_state(
    source: Mapping[str, Any] | str | os.PathLike[str], recipe: Recipe, state: State
) -> None:
    name, given = ("The state", source) if isinstance(source, Mapping) else _read(Path(source))
    wanted = _arrays(recipe, state)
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
    if (steps := arrays.pop(counter_name(recipe.objective)).item()) < 0:
        raise ValueError(f"{name} counts {steps} steps.")
    state.restore(Snapshot(steps, state.read(slots=True) | arrays))


def _arrays(recipe: Recipe, state: State) -> dict[str, np.ndarray]:
    # The exported step is in full precision, and scales no loss.
    scaling = {slot_name(LOSS_GROUP, slot) for slot in recipe.layout.scaling}
    arrays = {name: x for name, x in state.read(slots=True).items() if name not in scaling}
    return arrays | {counter_name(recipe.objective): np.array([state.steps], np.int64)}


def _read(path: Path) -> tuple[str, Mapping[str, np.ndarray]]:
    path = path / _STATE_FILE if path.is_dir() else path
    try:
        return repr(str(path)), safetensors.numpy.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise ValueError(f"{str(path)!r} is not a whole safetensors file: {error}") from error
