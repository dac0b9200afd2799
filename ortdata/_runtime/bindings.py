"""A session's inputs and outputs, bound to memory that the binding keeps alive."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ortdata._runtime.arrays import Array, pointer_to
from ortdata._runtime.devices import CPU
from ortdata._runtime.session import Session


class Binding:
    """A hot loop calls `bind_pointer` and `run_bound` itself, and holds what it points at."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._held: dict[str, Any] = {}
        self.host = CPU.to_ort()
        self.native = session.native.io_binding()._iobinding
        # (name, device, dtype, shape, address)
        self.bind_pointer = self.native.bind_input
        # (native binding, None). Any RunOptions would add 35 microseconds to each run.
        self.run_bound = session.native._sess.run_with_iobinding

    def bind_input(self, name: str, array: Any) -> None:
        # The runtime binds a contiguous array where it lies, sooner than numpy gives its address.
        self.native.bind_input(name, array)
        self._held[name] = array

    def bind_output(self, name: str, array: Any) -> None:
        self.native.bind_output(name, self.host, array.dtype, array.shape, array.ctypes.data)
        self._held[name] = array

    def fetch(self, names: Iterable[str]) -> list[np.ndarray]:
        """Run, and give these outputs as new arrays."""
        for name in names:
            self.native.bind_output(name, self.host)
        try:
            self.run_bound(self.native, None)
            return self.native.copy_outputs_to_cpu()
        finally:
            # The runtime would reuse these buffers, and refuse an output of another shape.
            self.native.clear_binding_outputs()


class DeviceBinding(Binding):
    """Takes arrays of the host and of the device, and binds its inputs anew for each run.

    The runtime copies an input when it is bound, if the node that reads it runs elsewhere. A later
    run would see the old values.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        inputs: dict[str, Array] = {}

        def run_bound(native: Any, options: None) -> None:
            with session.running():
                try:
                    for name, array in inputs.items():
                        native.bind_input(name, *pointer_to(array))
                    session.native._sess.run_with_iobinding(native, options)
                finally:
                    # Those copies lie in the arena.
                    native.clear_binding_inputs()

        self._inputs, self.run_bound = inputs, run_bound

    def bind_input(self, name: str, array: Array) -> None:
        self._inputs[name] = array

    def bind_output(self, name: str, array: Array) -> None:
        self.native.bind_output(name, *pointer_to(array))
        self._held[name] = array
