"""Takes one training step on a made-up batch, to learn whether a model really trains."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import onnx

from ortdata import DivergenceError, Trainer
from ortdata._model import Model, Port, empty_caches
from ortdata._runtime import Session

_ROWS = 2
# For the free axes: those of a text, of a small image, of a sound's frame, and of a usual image.
_LENGTHS = (8, 32, 256, 224, 512)
_MAX_VALUES = 2**24

Batch = dict[str, np.ndarray]


def verdict(trainer: Trainer, model: Model, source: onnx.ModelProto | str) -> str:
    """A batch that the file itself refuses says nothing of training, so several are tried."""
    session, reason = None, "its inputs are too large, or their ranks are not stated."
    for batch in _batches(model):
        try:
            trainer.step(batch)
        except DivergenceError:
            reason = "its results are not finite."
        except Exception as error:
            reason = str(error)
            try:
                content: Any = source if isinstance(source, str) else source.SerializeToString()
                session = session or Session(content)
                session.native.run(None, batch | _caches(model))
            except Exception:
                continue
            return f"Training would stop: {reason}"
        else:
            return "Nothing would stop training: a step ran on a made-up batch."
    return f"Whether it trains is unknown. The model takes no batch that was made up: {reason}"


def _batches(model: Model) -> Iterator[Batch]:
    caches, seen = empty_caches(model), set()
    encoded = model.text.outputs if model.text else ()
    ports = {n: port for n, port in model.inputs.items() if n not in caches and n not in encoded}
    ports |= model.text.inputs if model.text else {}
    if any(port.shape is None for port in ports.values()):
        return
    has_integers = any(port.dtype.kind in "iu" for port in ports.values())
    for length, integer in product(_LENGTHS, (1, 0) if has_integers else (0,)):
        shapes = tuple(_shape(port, length, model.fixed_rows) for port in ports.values())
        if (shapes, integer) not in seen and sum(map(np.prod, shapes)) <= _MAX_VALUES:
            seen.add((shapes, integer))
            filled = zip(ports.items(), shapes, strict=True)
            yield {name: _array(shape, port.dtype, integer) for (name, port), shape in filled}


def _shape(port: Port, length: int, fixed_rows: int | None) -> tuple[int, ...]:
    """The first free axis is the rows."""
    free = iter([fixed_rows or _ROWS])
    return tuple(dim or next(free, length) for dim in port.shape or ())


def _array(shape: tuple[int, ...], dtype: np.dtype, integer: int) -> np.ndarray:
    if dtype.kind == "f":
        return np.asarray(np.random.RandomState(0).uniform(0.1, 0.9, shape), dtype)
    return np.full(shape, {"O": "a", "b": True}.get(dtype.kind, integer), dtype)


def _caches(model: Model) -> Batch:
    shapes = empty_caches(model, model.fixed_rows or _ROWS).items()
    return {name: np.zeros(np.array(shape), model.inputs[name].dtype) for name, shape in shapes}
