"""A compiled graph, loaded in the runtime."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from threading import RLock
from typing import Any

import numpy as np
import onnx

from ortdata._backends.serializing import serialize
from ortdata._backends.state import State
from ortdata._ir import Tensor
from ortdata._runtime import (
    RUNTIME_ERRORS,
    Binding,
    DeviceBinding,
    DeviceError,
    Session,
    aligned,
    flushing_denormals,
)
from ortdata._step import Built, Signature, next_name
from ortdata.loader import Block

RUNNING = "run the model on this batch"
# Larger constants are inputs, so that every session shares one copy.
EMBED_UP_TO = 256 * 1024


class Program:
    """What a graph that was compiled for one signature takes and gives."""

    def __init__(self, built: Built, signature: Signature, model: onnx.ModelProto) -> None:
        self.signature, self.domains = signature, built.domains
        self.inputs = {port.name for port in model.graph.input}
        self.outputs = {name: tensor.dtype for name, tensor in built.outputs.items()}
        # The input for each position in a batch that the graph reads.
        self.fed = {at: name for at, (name, _, _) in enumerate(signature) if name in self.inputs}


class BoundProgram(Program):
    """A program in one session, with a binding for each side of the state."""

    # Where a step or an update writes its losses.
    losses: np.ndarray
    # If a frozen front was cut off: from a batch's arrays, the inputs that stand for it.
    front: Callable[[Sequence[Any]], dict[str, Any]] | None = None

    def __init__(
        self,
        built: Built,
        signature: Signature,
        model: onnx.ModelProto,
        session: Session,
        state: State,
        lock: RLock,
    ) -> None:
        super().__init__(built, signature, model)
        self.session, self._state, self._lock = session, state, lock
        self._written = {port.name for port in model.graph.output}
        # The native kernels flush for themselves.
        self._flushes = has_runtime_nodes(model)
        kind = DeviceBinding if session.device.has_own_memory else Binding
        self.bindings = [kind(session), kind(session)]
        for side, binding in enumerate(self.bindings):
            following = {next_name(name): x for name, x in state.sides[1 - side].items()}
            self._bind(binding, state.sides[side] | following)

    def share(self, arrays: Mapping[str, Any]) -> None:
        """Bind these on both sides: as outputs, or as inputs where the graph reads them."""
        for binding in self.bindings:
            self._bind(binding, arrays)

    def run(self, arrays: Mapping[str, Any], action: str = RUNNING) -> None:
        """Bind these too, and run a graph whose outputs are then all bound."""
        with self._lock, runtime_errors(action, self._flushes):
            binding = self._bind(self.bindings[self._state.side], arrays)
            binding.run_bound(binding.native, None)

    def each(self, block: Block, resident: Sequence[Any] | None = None) -> Iterator[list[Any]]:
        """The outputs for each batch. `resident` is the block's arrays on some device."""
        is_here = resident and resident[0].device == self.session.device
        arrays: Any = resident if is_here else block.arrays
        for start in block.starts:
            with self._lock, runtime_errors(RUNNING, self._flushes):
                batch = self.batch(arrays, start, block.rows)
                outputs = self._bind(self.bindings[self._state.side], batch).fetch(self.outputs)
            yield outputs

    def batch(self, arrays: Sequence[Any], start: int, rows: int) -> dict[str, Any]:
        """The inputs for these rows."""
        fed = {name: aligned(arrays[at][start : start + rows]) for at, name in self.fed.items()}
        if self.front is None:
            return fed
        with self._lock:
            return fed | self.front([aligned(x[start : start + rows]) for x in arrays])

    def _bind(self, binding: Binding, arrays: Mapping[str, Any]) -> Binding:
        for name, array in arrays.items():
            if name in self._written:
                binding.bind_output(name, array)
            elif name in self.inputs:
                binding.bind_input(name, array)
        return binding


class GraphFunction:
    """A graph as a function of host arrays, in standard operators on the CPU. It is for checks."""

    def __init__(self, outputs: Mapping[str, Tensor], threads: int | None = 1) -> None:
        written = serialize(outputs, embed_up_to=EMBED_UP_TO)
        self._constants = written.constants
        self.inputs = [port.name for port in written.model.graph.input]
        with runtime_errors("load the model"):
            self._session = Session(written.model.SerializeToString(), threads=threads)

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """The outputs, in order. Arrays that the graph does not read are passed over."""
        known = {**self._constants, **arrays}
        with runtime_errors(RUNNING):
            return self._session.run({name: known[name] for name in self.inputs})


def has_runtime_nodes(model: onnx.ModelProto) -> bool:
    """Whether anything but the native kernels computes in it."""
    return any(node.op_type != "Region" for node in model.graph.node)


class runtime_errors:
    """Every call into the runtime is made in here. A generator would cost half a small run."""

    def __init__(self, action: str, flushes_denormals: bool = True) -> None:
        self._action, self._mode = action, flushing_denormals() if flushes_denormals else None

    def __enter__(self) -> None:
        if self._mode:
            self._mode.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._mode:
            self._mode.__exit__(None, None, None)
        if kind and isinstance(error, RUNTIME_ERRORS) and not isinstance(error, DeviceError):
            raise ValueError(f"ONNX Runtime cannot {self._action}: {error}") from error
