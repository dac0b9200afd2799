"""Devices, sessions and bindings: the only importer of onnxruntime."""

from ortdata._runtime.adapters import read_adapter, write_adapter
from ortdata._runtime.arrays import DeviceArray, Scratch, address_of
from ortdata._runtime.bindings import Binding, DeviceBinding
from ortdata._runtime.cuda import RUNTIME_ERRORS, DeviceError, load_kernels, require_nvrtc
from ortdata._runtime.denormals import flushing_denormals
from ortdata._runtime.devices import Device, parse_device, require_device, with_available_device
from ortdata._runtime.keepalive import PointerBinding
from ortdata._runtime.replay import Replayer, Wiring
from ortdata._runtime.session import Session, SessionCache
from ortdata._runtime.threads import check_threads, default_threads, threads_for, usable_cores
from ortdata._runtime.training import HAS_TRAINING, gradient_model, require_training
from ortdata._runtime.transfers import aligned, copy, gather
from ortdata._runtime.values import ortvalue_view
