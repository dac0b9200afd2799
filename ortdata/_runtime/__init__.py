"""Devices, sessions and bindings: the only importer of onnxruntime."""

from ortdata._runtime.adapters import read_adapter, write_adapter
from ortdata._runtime.arrays import DeviceArray, Scratch, address_of
from ortdata._runtime.bindings import Binding, DeviceBinding
from ortdata._runtime.cuda import DeviceError, load_kernels, require_nvrtc
from ortdata._runtime.denormals import flushing_denormals
from ortdata._runtime.devices import Device, parse_device, require_device, with_available_device
from ortdata._runtime.keepalive import PointerBinding
from ortdata._runtime.replay import Replayer, Wiring
from ortdata._runtime.session import RUNTIME_ERRORS, Session, SessionCache
from ortdata._runtime.threads import check_threads, default_threads
from ortdata._runtime.training import HAS_TRAINING, gradient_model, require_training
from ortdata._runtime.transfers import aligned, copy, gather
from ortdata._runtime.values import ortvalue_view

__all__ = [
    "HAS_TRAINING",
    "RUNTIME_ERRORS",
    "Binding",
    "Device",
    "DeviceArray",
    "DeviceBinding",
    "DeviceError",
    "PointerBinding",
    "Replayer",
    "Scratch",
    "Session",
    "SessionCache",
    "Wiring",
    "address_of",
    "aligned",
    "check_threads",
    "copy",
    "default_threads",
    "flushing_denormals",
    "gather",
    "gradient_model",
    "load_kernels",
    "ortvalue_view",
    "parse_device",
    "read_adapter",
    "require_device",
    "require_nvrtc",
    "require_training",
    "with_available_device",
    "write_adapter",
]
