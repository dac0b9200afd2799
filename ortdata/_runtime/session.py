"""Inference sessions that run where they were asked to, and survive a fork."""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext, suppress
from itertools import count
from typing import Any, Generic, TypeVar

import numpy as np

from ortdata._runtime.cuda import CUDA_PROVIDER, DeviceError, using
from ortdata._runtime.denormals import flush_in_pool, flushing_denormals
from ortdata._runtime.devices import CPU, Device
from ortdata._runtime.flavour import ort
from ortdata._runtime.optimizers import restrict_optimizers
from ortdata._runtime.threads import default_threads

T = TypeVar("T")

_FATAL_ONLY = 4
_live: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Session:
    """A serialized model, loaded on one device with a stated number of threads.

    On CUDA, `tf32` lets float32 matmuls round their inputs, and `capture` records CUDA graphs.
    `library` is the path of our custom operators.
    `profile` is the start of a path, for a log of each node's time.
    """

    def __init__(
        self,
        model: bytes,
        device: Device = CPU,
        threads: int | None = None,
        *,
        tf32: bool = False,
        capture: bool = False,
        library: str | None = None,
        profile: str | None = None,
    ) -> None:
        self.device = device
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads or default_threads()
        # Every failure is raised as well, so the log would only repeat it.
        options.log_severity_level = _FATAL_ONLY
        # A pattern is a second block of memory for every input shape, and saves no time.
        options.enable_mem_pattern = False
        flush_in_pool(options)
        if profile is not None:
            options.enable_profiling, options.profile_file_prefix = True, profile
        if library is not None:
            options.register_custom_ops_library(library)
            # The library has a pool of its own, from which idle threads here would take the cores.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        disabled = restrict_optimizers(options)
        providers: list[Any] = ["CPUExecutionProvider"]
        if device.is_cuda:
            providers = _cuda_providers(options, device, tf32, capture)
        self.new_graph_id = count(1).__next__
        with self.running(), flushing_denormals():
            self.native = ort.InferenceSession(
                model, options, providers, enable_fallback=False, disabled_optimizers=disabled
            )
        self.native.disable_fallback()
        _live.add(self)
        # The runtime only warns when CUDA does not start, and continues on the CPU.
        if device.is_cuda and CUDA_PROVIDER not in self.native.get_providers():
            raise DeviceError(
                f"onnxruntime-gpu could not start on {device}. Check the driver and the CUDA and "
                "cuDNN libraries, or use device='cpu'."
            )

    def __del__(self) -> None:
        # A session frees device memory as it ends, which would spoil another thread's capture.
        if self.device.is_cuda and not sys.is_finalizing():
            with suppress(DeviceError), using():
                vars(self).pop("native", None)

    def running(self) -> Any:
        """A context around any call that makes the session compute or allocate."""
        return using() if self.device.has_own_memory else nullcontext()

    def run(self, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        with self.running(), flushing_denormals():
            return self.native.run(None, feeds)

    def nodes_on_cpu(self) -> dict[str, str]:
        """The operator of each node of a CUDA session that the CPU provider runs, by its name."""
        parts = self.native.get_provider_graph_assignment_info() if self.device.is_cuda else []
        fallen = (part for part in parts if part.ep_name != CUDA_PROVIDER)
        return {node.name: node.op_type for part in fallen for node in part.get_nodes()}


def _cuda_providers(options: Any, device: Device, tf32: bool, capture: bool) -> list[Any]:
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # The runtime accepts some CPU nodes in a captured model, and a replay would skip them.
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(capture)))
    # A captured graph keeps using memory that its arena has taken back. So no arena is shared
    # through the environment, from which the runtime would also take every new OrtValue.
    settings = {"use_tf32": int(tf32), "enable_cuda_graph": int(capture)}
    # Where a device is named, the runtime logs a warning about plugins for each session.
    return [(CUDA_PROVIDER, settings | ({"device_id": device.index} if device.index else {}))]


class SessionCache(Generic[T]):
    """The most recently used sessions, or objects that hold one, of this process alone."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, T] = {}
        self._pid = os.getpid()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if self._pid != os.getpid():
            self.clear()
        entry = self._entries.pop(key, None)
        self._entries[key] = entry = make() if entry is None else entry
        for stale in list(self._entries)[: -self._capacity]:
            self._entries.pop(stale, None)
        return entry

    def clear(self) -> None:
        self._entries = {}
        self._pid = os.getpid()


def _leak_inherited_sessions() -> None:
    # A forked child has a session's thread pool without its threads, and destroying it hangs.
    for session in _live:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session.native))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_inherited_sessions)
