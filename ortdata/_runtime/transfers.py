"""Moves rows to a device and within it, by models of one node.

Unlike `update_inplace`, a run releases the GIL and has a CUDA stream of its own, which it waits
for. So one thread can copy while another trains, and the rows are there when the call returns.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ortdata._runtime.arrays import Array, DeviceArray, pointer_to
from ortdata._runtime.cuda import using
from ortdata._runtime.devices import Device
from ortdata._runtime.session import Session, SessionCache

# ONNX's number for the integers of each size in bytes. Moving needs no other types.
_ELEMENTS = {1: 3, 2: 5, 4: 6, 8: 7}
_IR_VERSION, _OPSET = 10, 21
# What cuDNN and vectorised kernels take for granted, in bytes.
_ALIGNMENT = 16

_sessions: SessionCache[Session] = SessionCache(16)


def copy(source: Array, target: DeviceArray) -> None:
    # Any other operator's input would be copied once more, as it is bound.
    is_upload = isinstance(source, np.ndarray) and target.device.is_cuda
    _run("MemcpyFromHost" if is_upload else "Identity", [_as_matrix(source)], _as_matrix(target))


def aligned(array: Array) -> Array:
    """The array, or a copy if it lies on a device at an address that kernels may not expect."""
    if isinstance(array, np.ndarray) or array.address % _ALIGNMENT == 0:
        return array
    moved = DeviceArray.empty(array.shape, array.dtype, array.device)
    copy(array, moved)
    return moved


def gather(source: DeviceArray, rows: DeviceArray) -> DeviceArray:
    """These rows, in new memory."""
    target = DeviceArray.empty((*rows.shape, *source.shape[1:]), source.dtype, source.device)
    _run("Gather", [_as_matrix(source), rows], _as_matrix(target))
    return target


def _as_matrix(array: Array) -> Array:
    dtype = np.dtype(f"i{array.dtype.itemsize}")
    shape = (math.prod(array.shape[:1]), math.prod(array.shape[1:]))
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(shape).view(dtype)
    return replace(array, dtype=dtype, shape=shape)


def _run(op: str, inputs: Sequence[Array], output: Array) -> None:
    assert isinstance(output, DeviceArray)
    if not output.size:
        return
    session = _session(op, tuple(x.dtype.itemsize for x in inputs), output.device)
    with using():
        binding = session.native.io_binding()._iobinding
        for index, array in enumerate(inputs):
            binding.bind_input(f"in{index}", *pointer_to(array))
        binding.bind_output("out", *pointer_to(output))
        session.native._sess.run_with_iobinding(binding, None)


def _session(op: str, sizes: tuple[int, ...], device: Device) -> Session:
    return _sessions.get((op, sizes, device), lambda: Session(_model(op, sizes), device, 1))


def _model(op: str, sizes: Sequence[int]) -> bytes:
    """A ModelProto by its field numbers, because a loader does not import onnx."""
    names = [f"in{index}" for index in range(len(sizes))]
    node = b"".join(_field(1, name) for name in names) + _field(2, "out") + _field(4, op)
    inputs = b"".join(_field(11, _port(*port)) for port in zip(names, sizes, strict=True))
    graph = _field(1, node) + _field(2, op) + inputs + _field(12, _port("out", sizes[0]))
    return _field(1, _IR_VERSION) + _field(7, graph) + _field(8, _field(2, _OPSET))


def _port(name: str, size: int) -> bytes:
    return _field(1, name) + _field(2, _field(1, _field(1, _ELEMENTS[size])))


def _field(number: int, value: int | str | bytes) -> bytes:
    """Every number and length here is below 128, and so takes one byte."""
    if isinstance(value, int):
        return bytes([number << 3, value])
    content = value.encode() if isinstance(value, str) else value
    return bytes([number << 3 | 2, len(content)]) + content
