"""Compiles a graph for a device, and loads the kernels that it launches."""

from collections.abc import Mapping
from pathlib import Path

from ortdata._backends.compilation import CompileOptions
from ortdata._backends.cuda.passes import CUDA, NATIVE_CUDA
from ortdata._backends.cuda.selection import has_fixed_shapes
from ortdata._backends.native.library import Library
from ortdata._backends.serializing import Serialized, serialize
from ortdata._ir import Tensor
from ortdata._runtime import Device, load_kernels

# The kernels that each library knows on each device.
_loaded: set[tuple[Library, Device, str]] = set()


def cuda_headers() -> str:
    """The source that generated kernels follow."""
    names, folder = ("operations", "teams", "rows", "tiles", "attention"), Path(__file__).parent
    return "".join((folder / "src" / f"{name}.cuh").read_text("utf-8") for name in names)


def compiled_for_device(
    outputs: Mapping[str, Tensor],
    device: Device,
    library: Library | None,
    tf32: bool,
    embed_up_to: float,
) -> Serialized:
    if library is None or not has_fixed_shapes(list(outputs.values())):
        return serialize(outputs, CUDA, embed_up_to=embed_up_to)
    options = CompileOptions(device=str(device), tf32=tf32 and device.has_tf32)
    serialized = serialize(outputs, NATIVE_CUDA, options, embed_up_to=embed_up_to)
    kernels = serialized.kernels.items()
    if new := {name: text for name, text in kernels if (library, device, name) not in _loaded}:
        launcher, handles = load_kernels(cuda_headers(), new, device.index)
        for name, handle in zip(new, handles, strict=True):
            library.add_kernel(f"{name}@{device}", launcher, handle)
            _loaded.add((library, device, name))
    return serialized
