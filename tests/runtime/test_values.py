import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ortdata._runtime import values as _values
from ortdata._runtime.values import ortvalue_view
from tests.loader.probes import Echo


@pytest.mark.parametrize("has_dlpack", [True, False])
@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.parametrize("shape", [(3, 2), (), (0, 2), (3, 0, 2)])
def test_a_view_shares_the_arrays_memory(shape, writable, has_dlpack, monkeypatch):
    monkeypatch.setattr(_values, "_HAS_DLPACK", has_dlpack)
    for code in "?bBhHiIlLqQefd":
        array = np.ones(shape, code)
        array.flags.writeable = writable
        value = ortvalue_view(array)
        assert_array_equal(value._ortvalue.numpy(), array, strict=True)
        assert not array.size or value.data_ptr() == array.ctypes.data
        assert array.flags.writeable == value.numpy().flags.writeable == writable


@pytest.mark.parametrize("dtype", ["f4", "?"])
@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.parametrize("holder", ["value", "c_level", "numpy", "binding"])
def test_memory_lives_exactly_as_long_as_what_refers_to_it(holder, writable, dtype):
    echo, array = Echo(x=dtype), np.ones((3, 2), dtype)
    array.flags.writeable = writable
    alive, value, binding = weakref.ref(array), ortvalue_view(array), echo.session.io_binding()
    binding.bind_ortvalue_input("x", value)
    held = {"value": value, "c_level": value._ortvalue, "numpy": value.numpy(), "binding": binding}
    held = held[holder]
    del array, value, binding
    assert alive() is not None
    del held
    assert alive() is None


def test_a_read_only_map_refuses_writes(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(3))
    value = ortvalue_view(np.load(tmp_path / "a.npy", mmap_mode="r"))
    with pytest.raises(ValueError, match="read-only"):
        value.numpy()[0] = 2
    with pytest.raises(ValueError, match="read-only"):
        value.update_inplace(np.zeros(3))


@pytest.mark.parametrize("array", [np.ones((3, 2)).T, np.ones(4)[::2], np.ones(3, ">f4")])
def test_what_would_be_misread_is_refused(array):
    with pytest.raises(ValueError, match="C-contiguous and native-endian"):
        ortvalue_view(array)
