"""The calls into onnxruntime-training."""

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache

from ortdata._runtime.flavour import capi, ort

HAS_TRAINING = hasattr(capi, "GradientGraphBuilder")

_STDERR = 2
_redirecting = threading.Lock()


def require_training(feature: str) -> None:
    if not HAS_TRAINING:
        raise ImportError(
            f"{feature} needs onnxruntime-training, but this is onnxruntime {ort.__version__}. In "
            "an environment of its own, with Python 3.11, run "
            "`ORTDATA_RUNTIME=onnxruntime-training-cpu pip install .` in ortdata's folder. "
            "Trainer(model) trains without it."
        )


@lru_cache(maxsize=256)
def gradient_model(model: bytes, outputs: Collection[str], inputs: Collection[str]) -> bytes:
    """The model, extended to give `{input}_grad` for each input from each `{output}_grad`."""
    # Not through `onnxruntime.training`, which needs torch.
    with _silenced():
        options = ort.SessionOptions()
        builder = capi.GradientGraphBuilder(model, set(outputs), set(inputs), "", options)
        builder.build()
    return builder.get_model()


@contextmanager
def _silenced() -> Iterator[None]:
    # The builder logs a line for every call, whatever severity is asked for.
    with _redirecting, open(os.devnull, "wb") as sink:
        original = os.dup(_STDERR)
        try:
            os.dup2(sink.fileno(), _STDERR)
            yield
        finally:
            os.dup2(original, _STDERR)
            os.close(original)
