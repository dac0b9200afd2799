"""Compiles the CUDA kernels' own source for the host, where the simulated device runs it."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

FLAGS = "-std=c++17 -shared -fPIC -Wall -Wextra -Werror -Wno-unknown-pragmas -Wno-unused-parameter"


def load_kernels(header, sources, index):
    """In place of the one that calls NVRTC and the driver."""
    entries = [
        f'extern "C" void run_{x}(void** given) {{ host::call({x}, given); }}' for x in sources
    ]
    with tempfile.TemporaryDirectory() as folder:
        host, path = Path(__file__).with_name("host.h"), f"{folder}/kernels.so"
        command = ["c++", *FLAGS.split(), "-include", host, "-xc++", "-", "-o", path]
        source = "\n".join([header, *sources.values(), *entries])
        subprocess.run(command, input=source, text=True, check=True)
        library = ctypes.CDLL(path)
    handles = [ctypes.cast(library[f"run_{name}"], ctypes.c_void_p) for name in sources]
    return ctypes.cast(library.launch, ctypes.c_void_p), handles
