import pytest

from ortdata import OrtDataLoader
from ortdata._runtime.devices import CPU, Device, parse_device, require_device
from ortdata._runtime.flavour import ort


@pytest.mark.parametrize(
    ("name", "canonical"),
    [("cpu", "cpu"), ("CPU:0", "cpu"), ("gpu", "cuda"), ("cuda:0", "cuda"), ("gpu:1", "cuda:1")],
)
def test_names_have_one_canonical_form(name, canonical):
    assert str(parse_device(name)) == canonical


@pytest.mark.parametrize("device", [CPU, Device("cuda"), Device("cuda", 1)])
def test_both_classes_of_ortdevice_are_read(device):
    assert parse_device(device.to_ort()) == device
    assert parse_device(ort.OrtDevice(device.to_ort())) == device
    assert parse_device(device) == device


@pytest.mark.parametrize("device", ["tpu", "cuda:", "cuda:-1", "cpu:1", "", None, 0])
def test_other_devices_are_refused(device):
    with pytest.raises(ValueError, match="must be 'cpu', 'cuda'"):
        parse_device(device)


@pytest.mark.parametrize("device", ["cuda", "gpu", "cuda:1", Device("cuda").to_ort()])
def test_cuda_without_its_provider_names_the_package(device, monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(RuntimeError, match="needs onnxruntime-gpu"):
        require_device(device)
    with pytest.raises(RuntimeError, match="needs onnxruntime-gpu"):
        OrtDataLoader([1.0], device=device)
