"""Takes one training step on a made-up batch, to learn whether a model really trains."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import onnx

from ortdata import DivergenceError, Trainer
from ortdata._onnx.model import Model, Port, empty_caches
from ortdata._runtime import Session

_ROWS = 2
# For the dynamic dimensions: a text, a small image, a sound's frame, usual images, and speech.
_LENGTHS = (8, 32, 256, 224, 512, 16000)
# For an image's channels, if they are dynamic.
_CHANNELS = (3, 1)
_MAX_VALUES = 2**24

Batch = dict[str, np.ndarray]


def verdict(trainer: Trainer, model: Model, source: onnx.ModelProto | str) -> str:
    """One batch that trains settles it. One that fails may only have the wrong size."""
    content: Any = source if isinstance(source, str) else source.SerializeToString()
    session = cache(lambda: Session(content).native)
    unknown = "Whether it trains is unknown."
    refusal = "its inputs are too large, or are not tensors of a stated rank."
    findings: list[str] = []
    for batch in _batches(model):
        try:
            trainer.step(batch)
            if any(each.any() for each in trainer.gradients(batch)[1].values()):
                return "Nothing would stop training: a step ran on a made-up batch."
            findings.append(
                f"{unknown} A step ran on a made-up batch, but every gradient was 0, as after "
                "Round or Sign."
            )
        except DivergenceError:
            refusal = "its results or their gradients are not finite."
        except Exception as error:
            refusal = str(error)
            with suppress(Exception):
                # The runtime pools an image that is too small down to nothing, with no error.
                if all(np.size(x) for x in session().run(None, batch | _caches(model))):
                    findings.append(f"Training would stop: {error}")
    if findings:
        # Where any step ran, nothing stops training.
        return next((each for each in findings if each.startswith(unknown)), findings[-1])
    return f"{unknown} The model takes no batch that was made up: {refusal}"


def _batches(model: Model) -> Iterator[Batch]:
    caches, seen = empty_caches(model), set()
    encoded = model.text.outputs if model.text else ()
    ports = {n: port for n, port in model.inputs.items() if n not in caches and n not in encoded}
    ports |= model.text.inputs if model.text else {}
    if any(port.shape is None for port in ports.values()):
        return
    has_integers = any(port.dtype.kind in "iu" for port in ports.values())
    integers = (1, 0) if has_integers else (0,)
    for channels, length, integer in product((*_CHANNELS, None), _LENGTHS, integers):
        shapes = tuple(_shape(port, length, channels, model.fixed_rows) for port in ports.values())
        if (shapes, integer) not in seen and sum(map(np.prod, shapes)) <= _MAX_VALUES:
            seen.add((shapes, integer))
            filled = zip(ports.items(), shapes, strict=True)
            yield {name: _array(shape, port.dtype, integer) for (name, port), shape in filled}


def _shape(
    port: Port, length: int, channels: int | None, fixed_rows: int | None
) -> tuple[int, ...]:
    """The first dynamic dimension is the rows."""
    free, dims = iter([fixed_rows or _ROWS]), list(port.shape or ())
    if len(dims) == 4 and not any(dims[1::2]):
        dims[1] = channels
    return tuple(dim or next(free, length) for dim in dims)


def _array(shape: tuple[int, ...], dtype: np.dtype, integer: int) -> np.ndarray:
    if dtype.kind == "f":
        return np.asarray(np.random.RandomState(0).uniform(0.1, 0.9, shape), dtype)
    return np.full(shape, {"O": "a", "b": True}.get(dtype.kind, integer), dtype)


def _caches(model: Model) -> Batch:
    shapes = empty_caches(model, model.fixed_rows or _ROWS).items()
    return {name: np.zeros(np.array(shape), model.inputs[name].dtype) for name, shape in shapes}
