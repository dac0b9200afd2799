"""Arrays in memory that the runtime allocates: on a GPU, or in tests on the CPU."""

import ctypes
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ortdata._runtime.cuda import using
from ortdata._runtime.devices import CPU, Device
from ortdata._runtime.flavour import ort
from ortdata._runtime.values import from_capsule


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A C-contiguous array, or a view of one. Every copy has ended when its call returns."""

    device: Device
    dtype: np.dtype
    shape: tuple[int, ...]
    address: int
    # The flat C-level OrtValue that owns the memory.
    owner: Any

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: Any, device: Device) -> Self:
        size, dtype = max(math.prod(shape), 1), np.dtype(dtype)
        with using():
            value = ort.OrtValue.ortvalue_from_shape_and_type(
                [size], dtype.type, device.kind, device.index
            )
        return cls(device, dtype, tuple(shape), value.data_ptr(), value._ortvalue)

    @classmethod
    def upload(cls, array: np.ndarray, device: Device) -> Self:
        uploaded = cls.empty(array.shape, array.dtype, device)
        uploaded.write(array)
        return uploaded

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, rows: slice) -> Self:
        """A view of consecutive rows."""
        start, stop, _ = rows.indices(self.shape[0])
        offset = start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, shape=(stop - start, *self.shape[1:]), address=self.address + offset)

    def read(self) -> np.ndarray:
        if not self.size:
            return np.empty(self.shape, self.dtype)
        with using():
            # On the CPU the runtime gives a view, which keeps nothing alive.
            return np.array(self._view().numpy(), copy=None if self.device.is_cuda else True)

    def write(self, values: Any) -> None:
        # The runtime checks neither the type nor the layout.
        array = np.asarray(values, self.dtype, order="C").reshape(self.shape)
        if self.size:
            with using():
                self._view().update_inplace(array)

    def ortvalue(self) -> Any:
        """A public OrtValue over the same memory, which it keeps alive."""
        value = ort.OrtValue(self._view())
        value.numpy = self.read
        return value

    def _view(self) -> Any:
        """The runtime cannot slice a value, but DLPack can describe any part of one.

        The capsule is the owner's own, so its deleter holds the whole allocation.
        """
        capsule = self.owner.to_dlpack()
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        whole, shape = bytes(tensor), (ctypes.c_int64 * len(self.shape))(*self.shape)
        tensor.data, tensor.strides = self.address, None
        tensor.ndim, tensor.shape = len(shape), ctypes.addressof(shape)
        view = from_capsule(capsule, self.dtype)
        ctypes.memmove(ctypes.addressof(tensor), whole, len(whole))
        return view


class Scratch:
    """Memory that stays at one address for as long as it is large enough."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._memory: DeviceArray | None = None

    def shaped(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        memory = self._memory
        if memory is None or memory.dtype != dtype or memory.size < math.prod(shape):
            self._memory = memory = DeviceArray.empty(shape, dtype, self._device)
        return replace(memory, shape=shape)


Array = np.ndarray | DeviceArray


def address_of(array: Array) -> int:
    return array.address if isinstance(array, DeviceArray) else array.ctypes.data


def pointer_to(array: Array) -> tuple[Any, ...]:
    """What `bind_input` and `bind_output` take after the name."""
    device = array.device if isinstance(array, DeviceArray) else CPU
    return device.to_ort(), array.dtype, array.shape, address_of(array)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
