"""Installs and builds the stand-in inside this environment, and runs pytest on it."""

import os
import re
import subprocess
import sys
from pathlib import Path

HOME = Path(sys.prefix, "cuda-stand-in")
# Apart, because the runtime would load the libcudart that comes with the headers.
PACKAGES = {
    "site": ["onnxruntime-gpu~=1.32.0", "nvidia-cuda-nvrtc~=13.0"],
    "headers": ["nvidia-cuda-runtime~=13.0", "nvidia-cuda-crt~=13.0"],
}
# One library answers to all these names. Those with a pattern version their symbols.
LIBRARIES = {
    "libcublasLt.so.13": "cublasLt*",
    "libcublas.so.13": "cublas[!L]*",
    "libcudart.so.13": "cuda*; __cuda*",
    "libcuda.so.1": None,
    "libcudnn.so.9": None,
    "libcurand.so.10": None,
}


def install():
    for name, packages in PACKAGES.items():
        if not (HOME / name).exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--target", HOME / name, *packages], check=True)


def build():
    source, library = Path(__file__).with_name("device.cpp"), HOME / "lib" / "stand_in.so"
    if library.exists() and library.stat().st_mtime > source.stat().st_mtime:
        return
    library.parent.mkdir(exist_ok=True)
    # Every other function that the provider names only succeeds.
    rest = (f"__attribute__((weak)) long {name}() {{ return 0; }}\n" for name in named_functions())
    (HOME / "rest.c").write_text("".join(rest))
    versions = (f"{name} {{ global: {names}; }};" for name, names in LIBRARIES.items() if names)
    (HOME / "versions").write_text("\n".join(versions))
    flags = "-Wall -Wextra -Werror -shared -fPIC -isystem headers/nvidia/cu13/include"
    command = ["c++", *flags.split(), "-Wl,--version-script=versions", source, "-xc", "rest.c"]
    subprocess.run([*command, "-o", library], cwd=HOME, check=True)
    for name in LIBRARIES:
        library.with_name(name).unlink(missing_ok=True)
        library.with_name(name).symlink_to(library.name)


def named_functions():
    """Those that the provider links to, and those of cuDNN, which it looks up by name."""
    provider = HOME / "site/onnxruntime/capi/libonnxruntime_providers_cuda.so"
    linked = subprocess.check_output(["nm", "-D", "--undefined-only", provider])
    names = re.findall(rb" ((?:__)?cu\w+)", linked)
    names += re.findall(rb"cudnn[A-Z]\w+(?=\0)", provider.read_bytes())
    return sorted({name.decode() for name in names})


def main():
    install()
    build()
    environment = dict(os.environ)
    for name, folder in ("PYTHONPATH", "site"), ("LD_LIBRARY_PATH", "lib"):
        environment[name] = os.pathsep.join(filter(None, [str(HOME / folder), os.getenv(name)]))
    command = [sys.executable, "-m", "pytest", "--stand-in", *(sys.argv[1:] or ["tests/cuda"])]
    os.execve(sys.executable, command, environment)


main()
