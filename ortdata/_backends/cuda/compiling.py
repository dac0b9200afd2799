"""Compiles a graph for a device, and loads the kernels that it launches."""

from collections.abc import Mapping

from ortdata._backends.compilation import CompileOptions
from ortdata._backends.cuda.passes import CUDA, NATIVE_CUDA
from ortdata._backends.cuda.selection import has_fixed_shapes
from ortdata._backends.native.library import Library, cuda_headers
from ortdata._backends.serializing import Serialized, serialize
from ortdata._ir import Tensor
from ortdata._runtime import Device, load_kernels

# The kernels that each library knows on each device.
_loaded: set[tuple[Library, Device, str]] = set()


def compiled_for_device(
    outputs: Mapping[str, Tensor], device: Device, library: Library | None, embed_up_to: float
) -> Serialized:
    if library is None or not has_fixed_shapes(list(outputs.values())):
        return serialize(outputs, CUDA, embed_up_to=embed_up_to)
    options = CompileOptions(device=str(device))
    serialized = serialize(outputs, NATIVE_CUDA, options, embed_up_to=embed_up_to)
    kernels = serialized.kernels
    if not _loaded.issuperset((library, device, name) for name in kernels):
        # All of them, so that the cache knows this source whatever has run before.
        names = sorted(kernels)
        source = "\n".join([cuda_headers(), *map(kernels.__getitem__, names)])
        launcher, handles = load_kernels(source, names, device.index)
        for name, handle in zip(names, handles, strict=True):
            library.add_kernel(f"{name}@{device}", launcher, handle)
            _loaded.add((library, device, name))
    return serialized
