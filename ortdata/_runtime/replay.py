"""Runs a model as CUDA graphs where it can be captured, and node by node where it cannot."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple, Self

from ortdata._runtime.arrays import DeviceArray
from ortdata._runtime.cuda import RUNTIME_ERRORS, DeviceError, alone, make_current, thread_serial
from ortdata._runtime.flavour import ort
from ortdata._runtime.session import Session

# A session frees its graphs only when it ends.
_MAX_GRAPHS = 64
# About how far the host runs ahead of the device, and so how long Ctrl-C waits.
_QUEUED_SECONDS = 0.1

Pointer = tuple[str, Any, tuple[int, ...], int]


class Wiring(NamedTuple):
    """Where each input and output lies. The caller keeps that memory alive during a run."""

    inputs: tuple[Pointer, ...]
    outputs: tuple[Pointer, ...]

    @classmethod
    def of(cls, inputs: Mapping[str, DeviceArray], outputs: Mapping[str, DeviceArray]) -> Self:
        def pointers(arrays: Mapping[str, DeviceArray]) -> tuple[Pointer, ...]:
            return tuple((name, x.dtype, x.shape, x.address) for name, x in arrays.items())

        return cls(pointers(inputs), pointers(outputs))


class Replayer:
    """A replay ignores its binding, so each wiring gets a graph, and a `gpu_graph_id`, of its own.

    The run that captures executes the model three times. No output may be an input as well.
    """

    def __init__(self, load: Callable[..., Session], obstacle: str | None = None) -> None:
        self._load = load
        # Why the model is not captured.
        self.obstacle = obstacle
        self._graphs: dict[tuple[Wiring, int], tuple[Any, Any]] = {}
        # The bindings of the replays that may still be under way, and when the first began.
        self._queue: list[Any] = []
        self._began, self._queue_length = 0.0, 1
        try:
            self._session = load(capture=obstacle is None)
        except RUNTIME_ERRORS as error:
            self._stop_capturing(error)

    @contextmanager
    def queued(self) -> Iterator[None]:
        """Around calls of `run`. However it ends, their outputs are then written."""
        try:
            yield
        finally:
            self._wait()

    def run(self, wiring: Wiring) -> None:
        """A replay is only launched, so that the device never waits for the host between two."""
        # The provider keeps each thread's graphs apart.
        key = wiring, thread_serial()
        if key not in self._graphs or len(self._queue) >= self._queue_length:
            self._wait()
        if self.obstacle is None and key not in self._graphs:
            try:
                self._graphs[key] = self._capture(wiring)
                return
            except RUNTIME_ERRORS as error:
                self._stop_capturing(error)
        with self._session.running():
            # Uncaptured, it is bound anew: an input that a CPU node reads is copied as it is bound.
            binding, options = self._graphs.get(key) or (self._bind(wiring), None)
            if options is not None:
                self._began = self._began if self._queue else perf_counter()
                self._queue.append(binding)
            self._session.native._sess.run_with_iobinding(binding, options)

    def nodes_on_cpu(self) -> dict[str, str]:
        return self._session.nodes_on_cpu()

    def _capture(self, wiring: Wiring) -> tuple[Any, Any]:
        if len(self._graphs) == _MAX_GRAPHS:
            self._graphs.clear()
            self._session = self._load(capture=True)
        options = ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(self._session.new_graph_id()))
        with alone():
            binding = self._bind(wiring)
            self._session.native._sess.run_with_iobinding(binding, options)
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        return binding, options

    def _wait(self) -> None:
        if self._queue:
            with self._session.running():
                # The runtime waits for the thread's current GPU, which a replay does not set.
                if (device := self._session.device).is_cuda:
                    make_current(device.index)
                self._queue[-1].synchronize_outputs()
            self._queue_length = int(
                len(self._queue) * _QUEUED_SECONDS / (perf_counter() - self._began)
            )
            self._queue.clear()

    def _stop_capturing(self, error: Exception) -> None:
        if isinstance(error, DeviceError):
            raise error
        self._graphs.clear()
        self._session = self._load(capture=False)
        on_cpu = ", ".join(sorted(set(self.nodes_on_cpu().values())))
        self.obstacle = f"ONNX Runtime runs {on_cpu} on the CPU" if on_cpu else str(error)

    def _bind(self, wiring: Wiring) -> Any:
        binding = self._session.native.io_binding()._iobinding
        device = self._session.device.to_ort()
        for name, *pointer in wiring.inputs:
            binding.bind_input(name, device, *pointer)
        for name, *pointer in wiring.outputs:
            binding.bind_output(name, device, *pointer)
        return binding
