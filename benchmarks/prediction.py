"""`Trainer.predict` against a plain ONNX Runtime session on the same file, for one row and many.

python -m benchmarks.prediction [model ...] [--threads N] [--cpu-time]
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch

from benchmarks import recurrent, transformers, zoo
from benchmarks.harness import OURS, model_parser, race, report
from benchmarks.steps import Work
from ortdata import Trainer, layers

SESSION = "a plain session"
# A round repeats a quick call for about so long.
ROUND_SECONDS = 0.03


def small_mlp() -> Work:
    stack = [layers.Linear(64), layers.ReLU(), layers.Linear(32), layers.ReLU(), layers.Linear(2)]
    X = np.random.RandomState(0).normal(size=(32_768, 20)).astype(np.float32)
    return Work(None, layers.sequential(stack, 20, seed=0), X, np.zeros(0))


MODELS: dict[str, Callable[[], Any]] = {
    "small": small_mlp,
    "mlp": transformers.mlp,
    "lstm": recurrent.lstm,
    "minilm": transformers.minilm,
    **{name: partial(zoo.load, name) for name in zoo.TUNING},
}


def repeated(call: Callable[[], object], times: int) -> None:
    for _ in range(times):
        call()


def compare(name: str, file: bytes, X: Any, threads: int, cpu_time: bool) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Or its threads would take the cores from ours.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session, trainer = onnxruntime.InferenceSession(file, options), Trainer(file, threads=threads)
    output = [session.get_outputs()[0].name]
    arrays = X if isinstance(X, dict) else {session.get_inputs()[0].name: X}
    for rows in (1, len(next(iter(arrays.values())))):
        feeds = {key: x[:rows] for key, x in arrays.items()}
        given = feeds if isinstance(X, dict) else X[:rows]
        calls = {
            OURS: partial(trainer.predict, given),
            SESSION: partial(session.run, output, feeds),
        }
        ours, (theirs,) = (call() for call in calls.values())
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * abs(theirs).max())
        times = 1 + int(ROUND_SECONDS / race(calls, 1)[OURS].seconds)
        contenders = {who: partial(repeated, call, times) for who, call in calls.items()}
        results = race(contenders, 5, *[time.process_time, min] * cpu_time)
        report(f"{name}: {times} calls of {rows} rows, threads={threads}", results, {SESSION: 1})


def main() -> None:
    parser = model_parser(__doc__, MODELS)
    parser.add_argument(
        "--cpu-time", action="store_true", help="least CPU time, for a busy machine"
    )
    options = parser.parse_args()
    counts = options.threads[:1] if options.cpu_time else options.threads
    for name in options.models or MODELS:
        torch.manual_seed(0)
        work = Work(*MODELS[name]())
        # In inference mode, as a user would deploy it.
        file = Trainer(work.model).to_onnx().SerializeToString()
        for threads in counts:
            compare(name, file, work.X, threads, options.cpu_time)


if __name__ == "__main__":
    main()
