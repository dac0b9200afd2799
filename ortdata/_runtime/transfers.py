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
    """On the integers of each size in bytes. Moving needs no other types."""
    # A loader on the CPU does not import onnx.
    from onnx import parser

    names, types = [f"in{at}" for at in range(len(sizes))], [f"int{8 * n}[]" for n in sizes]
    inputs = ", ".join(f"{kind} {name}" for kind, name in zip(types, names, strict=True))
    graph = f"move ({inputs}) => ({types[0]} out) {{out = {op}({', '.join(names)})}}"
    header = '<ir_version: 10, opset_import: ["": 21]>'
    return parser.parse_model(header + graph).SerializeToString()
