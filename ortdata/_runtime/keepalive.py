"""Binds inputs by pointer, and keeps the memory behind each pointer alive."""

import weakref
from typing import Any

from ortdata._runtime.devices import CPU, Device
from ortdata._runtime.flavour import capi, ort

# A binding keeps nothing alive by itself. The C-level one takes no attributes, but is weakly
# referenceable, and outlives the public object where a caller keeps only that.
_held: "weakref.WeakKeyDictionary[Any, dict[str, object]]" = weakref.WeakKeyDictionary()


class PointerBinding:
    """The parts of an IOBinding, of either class, that a hot loop needs.

    After `bind_input(name, device, dtype, shape, address)`, set `held[name]` to the owner of the
    memory. It then lives until that entry is replaced or the binding dies.
    """

    def __init__(self, binding: object, device: Device = CPU) -> None:
        native = binding._iobinding if isinstance(binding, ort.IOBinding) else binding
        if not isinstance(native, capi.SessionIOBinding):
            raise TypeError(
                f"bind is of type {type(binding).__name__}, but must be an IOBinding. "
                "Make one with `session.io_binding()`."
            )
        self.bind_input = native.bind_input
        self.held = _held.setdefault(native, {})
        self.device = device.to_ort()
