"""The state in a device's memory. It comes to the host only when somebody asks for its values."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, reduce

import numpy as np

from ortdata._backends.serializing import serialize
from ortdata._backends.state import State
from ortdata._ir import Graph, Tensor
from ortdata._runtime import Device, DeviceArray, DeviceBinding, Session, copy
from ortdata._step import StateLayout

_ZERO = "ortdata:zero"


class DeviceState(State):
    """Both sides of each array are a `DeviceArray`."""

    def __init__(
        self, layout: StateLayout, weights: Mapping[str, np.ndarray], device: Device
    ) -> None:
        self._device = device
        super().__init__(layout, weights)

    def on_host(self, slots: bool = True) -> dict[str, np.ndarray]:
        wanted = (name for name, _, slot in self.layout.entries() if slots or slot is None)
        return {name: self.current[name].read() for name in wanted}

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, group, slot in self.layout.entries():
            if given := [member for member in group.members if group.key(member, slot) in arrays]:
                views = group.views(packed := self.current[name].read())
                for member in given:
                    views[member][...] = arrays[group.key(member, slot)]
                self.current[name].write(packed)

    def is_finite(self) -> bool:
        for name, array in self.current.items():
            self._checker.bind_input(name, array)
        return self._checker.fetch([_ZERO])[0].item() == 0

    @cached_property
    def _checker(self) -> DeviceBinding:
        graph = Graph()
        arrays = [graph.input(name, x.dtype, x.shape) for name, x in self.current.items()]
        zero = reduce(Tensor.__add__, ((x - x).sum().cast(np.float32) for x in arrays))
        model = serialize({_ZERO: zero}).model.SerializeToString()
        return DeviceBinding(Session(model, self._device, 1))

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        return DeviceArray.empty(shape, dtype, self._device)

    def _copied(self, arrays: Sequence[DeviceArray], files: ExitStack) -> Callable[[], object]:
        copies = [self._empty(array.shape, array.dtype) for array in arrays]
        list(map(copy, arrays, copies))
        return lambda: list(map(copy, copies, arrays))
