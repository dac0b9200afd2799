"""Where arrays live and sessions run."""

import os
import re
import warnings
from dataclasses import dataclass
from typing import Any

from ortdata._runtime import cuda
from ortdata._runtime.flavour import capi, ort


@dataclass(frozen=True)
class Device:
    kind: str
    index: int = 0
    is_simulated: bool = False

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.index else self.kind

    @property
    def is_cuda(self) -> bool:
        return self.kind == "cuda"

    @property
    def has_own_memory(self) -> bool:
        return self.is_cuda or self.is_simulated

    @property
    def has_tf32(self) -> bool:
        """Whether it has tensor cores for float32, and NVIDIA's variable leaves them on."""
        if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
            return False
        return cuda.capability(self.index) >= 80 if self.is_cuda else self.is_simulated

    def to_ort(self) -> Any:
        """The C-level OrtDevice."""
        kind = capi.OrtDevice.cuda() if self.is_cuda else capi.OrtDevice.cpu()
        return capi.OrtDevice(kind, capi.OrtDevice.default_memory(), self.index)


CPU = Device("cpu")
# The CPU, driven as a GPU is, so that tests reach that code on any machine.
SIMULATED = Device("cpu", is_simulated=True)


def parse_device(device: object) -> Device:
    """Read a name or an OrtDevice of either class, without asking whether the device is there."""
    if isinstance(device, Device):
        return device
    if isinstance(device, ort.OrtDevice):
        device = device._get_c_device()
    if isinstance(device, capi.OrtDevice):
        kinds = {capi.OrtDevice.cpu(): "cpu", capi.OrtDevice.cuda(): "cuda"}
        device = f"{kinds.get(device.device_type(), 'unknown')}:{device.device_id()}"
    name = device.lower() if isinstance(device, str) else ""
    if name in ("cpu", "cpu:0"):
        return CPU
    if match := re.fullmatch(r"(?:cuda|gpu)(?::(\d+))?", name):
        return Device("cuda", int(match[1] or 0))
    raise ValueError(
        f"device is {device!r}, but must be 'cpu', 'cuda', 'gpu', 'cuda:<index>' or an OrtDevice."
    )


def require_device(device: object) -> Device:
    """Like `parse_device`, and refuse a device that this runtime cannot use."""
    parsed = parse_device(device)
    if parsed.is_cuda:
        cuda.start(parsed.index)
    return parsed


def with_available_device(settings: dict[str, Any], subject: str) -> dict[str, Any]:
    """Stored settings, such that they also open where their device is missing."""
    try:
        require_device(settings["device"])
    except cuda.DeviceError as error:
        saved = settings["device"]
        warnings.warn(f"{subject} was on {saved}, and now runs on the CPU. {error}", stacklevel=3)
        return settings | {"device": "cpu"}
    return settings
