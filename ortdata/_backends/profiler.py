"""Times each instruction of a step's regions, and each node that the runtime runs."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from ortdata._backends.native.assembler import Instruction
from ortdata._backends.native.library import Library
from ortdata._backends.native.trace import Event, Tracing, traced
from ortdata._ir import Kind, NodeSource, operator
from ortdata._onnx.model import Model
from ortdata._onnx.parameters import layer_of
from ortdata._runtime import Session

# After the first step, which also checks and plans. Slow steps are repeated less often.
_MOST_STEPS, _ENOUGH_SECONDS = 5, 3
# As `serializing` names a node. The runtime may add to the name of one that it fuses.
_LABEL = re.compile(r"(.*?)/(gradient/)?\w+:\d+")


class Call(NamedTuple):
    """One call of a kernel in a step."""

    # The user's layer, or else node. It is empty for the loss, the update and their helpers.
    layer: str
    # "forward", "backward", "update" or "other".
    phase: str
    kernel: str
    seconds: float
    # For a matmul or a convolution of ours, the sizes whose product counts its multiplications.
    sizes: tuple[int, ...] = ()
    on_runtime: bool = False

    @property
    def multiplications(self) -> int:
        return prod(self.sizes) if self.sizes else 0


class Profiler:
    """A back end that has one marks its instructions, and has its sessions log to `folder`."""

    def __init__(self, folder: str) -> None:
        self.instructions: list[Instruction] = []
        self._folder, self._sessions = folder, list[Session]()

    def session(self, load: Callable[..., Session], *arguments: Any, **options: Any) -> Session:
        log = Path(self._folder, str(len(self._sessions)))
        self._sessions.append(load(*arguments, profile=str(log), **options))
        return self._sessions[-1]

    def measure(
        self, step: Callable[[], None], library: Library | None, model: Model
    ) -> list[Call]:
        """Each call of the step, with the least time that it took."""
        try:
            step()
            end = time.perf_counter() + _ENOUGH_SECONDS
            trace: Any = traced(library, Tracing.INSTRUCTIONS) if library else nullcontext([])
            with trace as events:
                for _ in range(_MOST_STEPS):
                    step()
                    if time.perf_counter() > end:
                        break
        finally:
            logs = [Path(session.native.end_profiling()) for session in self._sessions]
        layers = {node.name or node.output[0]: layer_of(node) for node in model.nodes}
        nodes = (call for log in logs for call in _runtime_calls(log, layers))
        return [*self._own_calls(values for event, values in events if event is Event.MARK), *nodes]

    def _own_calls(self, marks: Iterable[list[int]]) -> Iterator[Call]:
        runs = defaultdict(list)
        for (start, index, *sizes), (end, *_) in pairwise(marks):
            if index >= 0:
                runs[index].append(((end - start) * 1e-9, tuple(sizes)))
        for index, found in runs.items():
            each = self.instructions[index]
            layer, phase = ("", "update") if each.kernel == "commit" else _place(each.source)
            yield Call(layer, phase, each.kernel, *min(found))


def _place(source: NodeSource | None) -> tuple[str, str]:
    if source is None:
        return "", "other"
    return source.layer or source.node, "backward" if source.is_backward else "forward"


def _runtime_calls(log: Path, layers: dict[str, str]) -> Iterator[Call]:
    runs = defaultdict(list)
    for event in _outermost(json.loads(log.read_bytes(), strict=False)):
        runs[event["name"], event["args"]["op_name"]].append(event["dur"] * 1e-6)
    for (name, op), (_, *seconds) in runs.items():
        if seconds and op != "Region":
            label = _LABEL.match(name.removeprefix("fused "))
            source = label and NodeSource(label[1], layers.get(label[1], ""), "", bool(label[2]))
            yield Call(*_place(source), op, min(seconds), on_runtime=True)


def _outermost(events: Sequence[Any]) -> list[Any]:
    """The runs of nodes, less those inside a loop or a branch, which are logged before it."""
    kept: list[Any] = []
    for event in events:
        if event["name"].endswith("_kernel_time"):
            has_body = operator(event["args"]["op_name"]).kind is Kind.CONTROL_FLOW
            while has_body and kept and kept[-1]["ts"] >= event["ts"]:
                kept.pop()
            kept.append(event)
    return kept
