"""The state in a device's memory. It comes to the host only when somebody asks for its values."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ortdata._backends import serialize
from ortdata._execution.in_place_state import InPlaceState
from ortdata._execution.state import Snapshot, State
from ortdata._ir import Graph, Tensor
from ortdata._runtime import Device, DeviceArray, DeviceBinding, Session, copy
from ortdata._step import Layout

_ZERO = "ortdata:zero"


def new_state(
    layout: Layout, weights: Mapping[str, np.ndarray], device: Device, *, in_place: bool
) -> State:
    if device.has_own_memory:
        return DeviceState(layout, weights, device)
    return (InPlaceState if in_place else State)(layout, weights)


@dataclass(frozen=True)
class _DeviceSnapshot(Snapshot):
    """Its arrays are copies on the device, by their names in `State.sides`."""


class DeviceState(State):
    def __init__(self, layout: Layout, weights: Mapping[str, np.ndarray], device: Device) -> None:
        self._device = device
        self._checker: DeviceBinding | None = None
        super().__init__(layout, weights)

    def on_host(self, slots: bool = True) -> dict[str, np.ndarray]:
        current, entries = self.sides[self.side], self.layout.entries()
        return {name: current[name].read() for name, _, slot in entries if slots or slot is None}

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, group, slot in self.layout.entries():
            stored = self.sides[self.side][name]
            if given := [member for member in group.members if group.key(member, slot) in arrays]:
                views = group.views(packed := stored.read())
                for member in given:
                    views[member][...] = arrays[group.key(member, slot)]
                stored.write(packed)

    def snapshot(self) -> Snapshot:
        current = self.sides[self.side]
        kept = {n: DeviceArray.empty(x.shape, x.dtype, self._device) for n, x in current.items()}
        for name, array in current.items():
            copy(array, kept[name])
        return _DeviceSnapshot(self.steps, kept)

    def restore(self, snapshot: Snapshot) -> None:
        if not isinstance(snapshot, _DeviceSnapshot):
            super().restore(snapshot)
            return
        self.steps = snapshot.steps
        for name, array in snapshot.arrays.items():
            copy(array, self.sides[self.side][name])

    def is_finite(self) -> bool:
        names = [name for name, _, slot in self.layout.entries() if slot is None]
        self._checker = self._checker or self._load_checker(names)
        for name in names:
            self._checker.bind_input(name, self.sides[self.side][name])
        return self._checker.fetch([_ZERO])[0].item() == 0

    def _load_checker(self, names: list[str]) -> DeviceBinding:
        graph, current = Graph(), self.sides[self.side]
        weights = [graph.input(name, current[name].dtype, current[name].shape) for name in names]
        zero = reduce(Tensor.__add__, ((x - x).sum().cast(np.float32) for x in weights))
        model = serialize({_ZERO: zero}).model.SerializeToString()
        return DeviceBinding(Session(model, self._device, 1))

    def _placed(self, array: np.ndarray) -> DeviceArray:
        return DeviceArray.upload(array, self._device)
