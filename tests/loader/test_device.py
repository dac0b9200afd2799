"""What only a loader on a device does. The other files run their cases on every device."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

from ortdata import OrtDataLoader
from ortdata._runtime.arrays import DeviceArray
from ortdata.loader import _device
from tests.loader.probes import ITERATORS, MODES, epoch

X = np.arange(400, dtype=np.float32).reshape(100, 4)
y = np.arange(100)


@pytest.fixture
def uploads(monkeypatch):
    """The type and shape of everything that goes from the host to the device."""
    seen, write = [], DeviceArray.write

    def recording(self, values):
        seen.append((self.dtype.name, self.shape))
        write(self, values)

    monkeypatch.setattr(DeviceArray, "write", recording)
    return seen


@pytest.mark.parametrize("iterator", ITERATORS)
@pytest.mark.parametrize("mode", MODES)
def test_many_blocks_come_in_the_cpus_order(mode, iterator, accelerator, monkeypatch):
    monkeypatch.setattr(_device, "DEVICE_BLOCK_BYTES", 500)
    found, wanted = (OrtDataLoader(X, y, y, 7, d, mode, seed=3) for d in (accelerator, "cpu"))
    for _ in range(2):
        assert_equal(epoch(found, iterator), epoch(wanted))


def test_data_is_uploaded_once_and_a_shuffle_sends_only_row_numbers(accelerator, uploads):
    loader = OrtDataLoader(X, X, device=accelerator)
    epoch(loader), epoch(loader, "bind")
    assert uploads == [("float32", X.shape), ("int64", (100,)), ("int64", (100,))]


@pytest.mark.parametrize("mode", [False, "batches"])
def test_unshuffled_batches_are_views_of_the_upload(mode, accelerator):
    loader = OrtDataLoader(X, batch_size=25, device=accelerator, random_iter=mode)
    values, start = list(loader.iter_ortvalue()), loader.X_ort.data_ptr()
    assert start != X.ctypes.data
    assert sorted(value.data_ptr() - start for value in values) == [0, 400, 800, 1200]
    assert {value.device_name() for value in values} == {accelerator.kind}


@pytest.mark.parametrize("mode", MODES)
def test_held_batches_outlive_their_loader(mode, accelerator):
    held = list(OrtDataLoader(X, y, None, 30, accelerator, mode).iter_ortvalue())
    gc.collect()
    _others = [epoch(OrtDataLoader(-X, -y, None, 30, accelerator, mode)) for _ in range(3)]
    for rows, numbers in held:
        assert_array_equal(rows.numpy(), X[numbers.numpy()[:, 0]])


def test_the_whole_data_is_on_both_sides(accelerator):
    loader = OrtDataLoader(X, y, y / 2, device=accelerator)
    assert loader.X_np is X
    assert_equal([value.numpy() for value in loader.data_ort], [X, y[:, None], y / 2])


def test_numpy_batches_are_refused(accelerator):
    with pytest.raises(ValueError, match=r"Use iter_ortvalue\(\) or iter_bind\(\)"):
        iter(OrtDataLoader(X, device=accelerator))


def test_an_array_past_32_bit_indices_is_refused_before_any_upload(accelerator, uploads):
    untouched = np.zeros((2**16, 2**15), np.uint8)
    with pytest.raises(ValueError, match=r"2147483648 elements.*device='cpu'"):
        OrtDataLoader(untouched, device=accelerator)
    assert not uploads
