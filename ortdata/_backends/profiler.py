"""Times each instruction of a step's regions, and each node that the runtime runs."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from ortdata._backends.native.assembler import Instruction
from ortdata._backends.native.library import Library
from ortdata._backends.native.trace import Event, Tracing, traced
from ortdata._ir import NodeSource
from ortdata._onnx.model import Model, all_nodes
from ortdata._onnx.parameters import layer_of
from ortdata._runtime import Session

# After the first step, which also checks and plans. Slow steps are repeated less often.
_MOST_STEPS, _ENOUGH_SECONDS = 5, 3
# As `serializing` names a node.
_LABEL = re.compile(r"(.*?)/(gradient/)?\w+:\d+", re.DOTALL)
# The runtime names a node that it has rewritten after the old one, or after that one's output.
_KEY = re.compile(r"(node|ortdata):\d+")
# For the nodes of a loop or a branch, whose time is part of its own.
_INNER = "inner:"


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
        # Each session, with its nodes' labels by their keys.
        self._folder, self._sessions = folder, dict[Session, dict[str, str]]()

    def session(self, load: Callable[..., Session], model: bytes, **options: Any) -> Session:
        """The runtime does not escape the names in its log, so the nodes get plain ones."""
        proto, labels = onnx.load_from_string(model), dict[str, str]()
        for number, node in enumerate(proto.graph.node):
            labels |= dict.fromkeys([f"node:{number}", *node.output], node.name)
            for at, inner in enumerate(all_nodes([node])):
                inner.name = f"{_INNER}{number}:{at}"
            node.name = f"node:{number}"
        log = Path(self._folder, str(len(self._sessions)))
        session = load(proto.SerializeToString(), profile=str(log), **options)
        self._sessions[session] = labels
        return session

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
            logs = {Path(s.native.end_profiling()): labels for s, labels in self._sessions.items()}
        layers = {node.name or node.output[0]: layer_of(node) for node in model.nodes}
        nodes = (call for each in logs.items() for call in _runtime_calls(*each, layers))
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


def _runtime_calls(log: Path, labels: dict[str, str], layers: dict[str, str]) -> Iterator[Call]:
    runs = defaultdict(list)
    for event in json.loads(log.read_bytes()):
        if event["name"].endswith("_kernel_time") and _INNER not in event["name"]:
            runs[event["name"], event["args"]["op_name"]].append(event["dur"] * 1e-6)
    for (name, op), (_, *seconds) in runs.items():
        if seconds and op != "Region":
            key = _KEY.search(name)
            label = _LABEL.fullmatch(labels.get(key[0], "")) if key else None
            source = label and NodeSource(label[1], layers.get(label[1], ""), "", bool(label[2]))
            yield Call(*_place(source), op, min(seconds), on_runtime=True)
