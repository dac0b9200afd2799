"""OrtValues over numpy's memory, which keep that memory alive."""

from typing import Any, NoReturn

import numpy as np

from ortdata._runtime.flavour import capi, ort

# Old stock builds have no DLPack, and old training builds predate its boolean type.
_HAS_DLPACK = hasattr(capi.OrtValue, "from_dlpack")
_BOOL_IS_A_FLAG = _HAS_DLPACK and "is_bool_tensor" in capi.OrtValue.from_dlpack.__doc__


def ortvalue_view(array: np.ndarray) -> Any:
    """A public OrtValue that shares a C-contiguous, native-endian array's memory.

    It is made through DLPack, because only then does the tensor itself own a reference to the
    array. So the memory also outlives the Python object in a binding that it was given to.
    """
    if not (array.flags.c_contiguous and array.dtype.isnative):
        raise ValueError(
            f"An array of type {array.dtype.str} with strides {array.strides} would be misread: "
            "it must be C-contiguous and native-endian."
        )
    writable = array.flags.writeable
    if _HAS_DLPACK and array.size:
        value = ort.OrtValue(_owning_tensor(array if writable else np.asarray(_Writable(array))))
    else:
        value = ort.OrtValue.ortvalue_from_numpy(array)
    # The runtime's own view is writable even over a read-only map, where a write is a segfault.
    value.numpy = array.view
    if not writable:
        value.update_inplace = _refuse_update
    return value


def _owning_tensor(array: np.ndarray) -> Any:
    is_flagged = array.dtype.kind == "b" and _BOOL_IS_A_FLAG
    return from_capsule((array.view(np.uint8) if is_flagged else array).__dlpack__(), array.dtype)


def from_capsule(capsule: object, dtype: np.dtype) -> Any:
    """A C-level OrtValue, which takes over a DLPack capsule."""
    if dtype.kind == "b" and _BOOL_IS_A_FLAG:
        return capi.OrtValue.from_dlpack(capsule, True)
    return capi.OrtValue.from_dlpack(capsule)


class _Writable:
    """A read-only array's memory without the flag, as numpy exports no read-only array."""

    def __init__(self, array: np.ndarray) -> None:
        self.owner = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def _refuse_update(data: object) -> NoReturn:
    raise ValueError("This OrtValue is a view of a read-only array. Copy `value.numpy()` instead.")
