"""The ways to run a model that is one region: in the runtime, under sanitizers, and on Arm.

`python -m tests.kernels.engines` builds the programs that the last two need.
"""

import struct
import subprocess
import zipfile
from copy import deepcopy
from itertools import cycle
from pathlib import Path

import numpy as np
from filelock import FileLock
from onnx import helper, numpy_helper

from ortdata._backends.native.build import SOURCES, compile_and_link, library_name
from ortdata._runtime import RUNTIME_ERRORS, Session

FOLDER = Path(__file__).parents[2] / "build" / "replay"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# The compiler, its flags, and what runs the result. The sanitized build has the widest tiles, and
# a bfloat16 product that any processor runs.
REPLAYS = {
    "sanitized": ("g++", [*SANITIZERS, "-O0", "-DORTDATA_MIMIC_AVX512"], []),
    "races": (
        "g++",
        ["-fsanitize=thread", "-O0"],
        ["env", "TSAN_OPTIONS=halt_on_error=1:atexit_sleep_ms=0"],
    ),
    # It runs the library of the aarch64 wheel, on the C library of Debian's libc6-arm64-cross.
    "arm": ("zig", [], ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]),
}


class Refusal(Exception):
    """A kernel's own error."""


class Crash(Exception):
    """The replay has ended, as it does when a sanitizer finds a fault."""


def on_threads(model, threads):
    """A copy whose regions take so many threads."""
    copy = deepcopy(model)
    for node in copy.graph.node:
        if node.op_type == "Region":
            inputs, _, rest = node.attribute[0].s.split(b" ", 2)
            node.attribute[0].s = b"%b %d %b" % (inputs, threads, rest)
    return copy


def bits(x):
    """NaNs count as one, since the processor picks their sign by the order of the operands."""
    return np.where(np.isnan(x), np.nan, x).tobytes() if x.dtype.kind == "f" else x.tobytes()


class InRuntime:
    def __init__(self, library):
        self._path = library.path

    def run(self, model, feeds, threads=1):
        """What runs on several threads must give the same bits on 1, 8 and 32, in place too."""
        others = {}
        for count in (1, 8, 32) if threads > 1 else ():
            copies = deepcopy(feeds)
            others[count] = [*self._run(on_threads(model, count), copies), *copies.values()]
        found = self._run(model, feeds)
        for count, other in others.items():
            for place, (a, b) in enumerate(zip([*found, *feeds.values()], other, strict=True)):
                is_same = bits(a) == bits(b)
                assert is_same, f"Result {place} differs between {threads} and {count} threads."
        return found

    def _run(self, model, feeds):
        session = Session(model.SerializeToString(), threads=1, library=self._path)
        try:
            return session.run({port.name: feeds[port.name] for port in model.graph.input})
        except RUNTIME_ERRORS as error:
            raise Refusal(str(error)) from error

    def close(self):
        pass


class Replayed:
    def __init__(self, name):
        command = [*REPLAYS[name][2], built(name)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def run(self, model, feeds, threads=1):
        (node,) = model.graph.node
        known = feeds | {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}
        inputs = [known[name] for name in node.input]
        ports = {port.name: port.type.tensor_type.elem_type for port in model.graph.output}
        dtypes = [helper.tensor_dtype_to_np_dtype(ports[name]) for name in node.output]
        self._send(node.attribute[0].s, len(inputs))
        for x in inputs:
            self._send(helper.np_dtype_to_tensor_dtype(x.dtype), x.ndim, *x.shape, x.tobytes())
        self._send(len(dtypes), *(dtype.itemsize for dtype in dtypes))
        self._process.stdin.flush()
        if error := self._receive():
            raise Refusal(error.decode())
        outputs = {}
        for name, dtype in zip(node.output, dtypes, strict=True):
            shape = np.frombuffer(self._receive(), np.int64)
            outputs[name] = np.frombuffer(self._receive(), dtype).reshape(shape)
        for x in inputs:
            if (written := self._receive()) != x.tobytes():
                x[...] = np.frombuffer(written, x.dtype).reshape(x.shape)
        return [outputs[name] for name in ports]

    def close(self):
        self._process.communicate()
        assert self._process.returncode == 0

    def _send(self, *items):
        for item in items:
            is_bytes = isinstance(item, bytes)
            self._process.stdin.write(struct.pack("q", len(item) if is_bytes else item))
            self._process.stdin.write(item if is_bytes else b"")

    def _receive(self):
        size = self._process.stdout.read(8)
        if not size:
            self._process.communicate()
            raise Crash
        return self._process.stdout.read(*struct.unpack("q", size))


class RaceChecked(Replayed):
    """Under ThreadSanitizer, where what runs on several threads takes 8 and 32 by turns."""

    def __init__(self):
        super().__init__("races")
        self._counts = cycle([8, 32])

    def run(self, model, feeds, threads=1):
        return super().run(on_threads(model, next(self._counts)) if threads > 1 else model, feeds)


def built(name):
    compiler, flags, _ = REPLAYS[name]
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / f"{name}.lock"):
        if name == "arm":
            _link_to_wheel(FOLDER / name, "manylinux_2_28_aarch64")
        else:
            extra = [Path(__file__).with_name(each) for each in ("replay.cpp", "races.cpp")]
            compile_and_link(FOLDER / name, [*flags, "-Werror"], compiler=compiler, extra=extra)
    return FOLDER / name


def _link_to_wheel(program, tag):
    # Only a checkout has it.
    from tasks import wheels

    library = FOLDER / library_name("baseline", tag)
    # A replay that has the old file mapped would crash at a write to it.
    library.unlink(missing_ok=True)
    with zipfile.ZipFile(wheels.wheel(tag)) as wheel:
        library.write_bytes(wheel.read(f"ortdata/_backends/native/{library.name}"))
    sources = [Path(__file__).with_name(each) for each in ("replay.cpp", "through_library.cpp")]
    flags = ["-std=c++17", f"-I{SOURCES}", "-Wl,-rpath,$ORIGIN"]
    wheels.zig("c++", tag, *flags, *sources, library, "-o", program)


if __name__ == "__main__":
    for name in REPLAYS:
        built(name)
