"""Ways to see what a loader delivers, through a real session where it binds."""

import gc
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnxruntime

ROOT = Path(__file__).parents[2]
ITERATORS = ("numpy", "ortvalue", "bind")
MODES = (True, False, "batches")


def echo_model(**dtypes):
    """A serialized model that gives back each of its inputs."""
    from onnx import helper  # Not at the top, which every spawned job would pay for.

    def values(suffix):
        return [
            helper.make_tensor_value_info(
                name + suffix, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None
            )
            for name, dtype in dtypes.items()
        ]

    nodes = [helper.make_node("Identity", [name], [f"{name}_out"], name=name) for name in dtypes]
    graph = helper.make_graph(nodes, "echo", values(""), values("_out"))
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return model.SerializeToString()


class Echo:
    def __init__(self, device="cpu", /, **dtypes):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        providers = ["CUDAExecutionProvider" if str(device) == "cuda" else "CPUExecutionProvider"]
        self.session = onnxruntime.InferenceSession(echo_model(**dtypes), options, providers)
        self.binding = self.session.io_binding()
        self.names = list(dtypes)

    def run(self):
        """What the runtime reads from the bound inputs."""
        self.binding.clear_binding_outputs()
        for name in self.names:
            self.binding.bind_output(f"{name}_out")
        self.session.run_with_iobinding(self.binding)
        return self.binding.copy_outputs_to_cpu()


def flatten(batch):
    if isinstance(batch, dict | tuple):
        parts = batch.values() if isinstance(batch, dict) else batch
        return [leaf for part in parts if part is not None for leaf in flatten(part)]
    return [batch]


def epoch(loader, iterator="numpy"):
    """One pass, as a list of arrays for each batch. The runtime reads the OrtValues itself."""
    if iterator == "numpy" and loader._device.has_own_memory:
        return [[value.numpy() for value in flatten(batch)] for batch in loader.iter_ortvalue()]
    if iterator == "numpy":
        return [flatten(batch) for batch in loader]
    echo = Echo(loader.device, **{f"in{k}": dtype for k, (_, dtype) in enumerate(loader.desc)})
    if iterator == "ortvalue":
        batches = [dict(zip(echo.names, flatten(b), strict=True)) for b in loader.iter_ortvalue()]
        return [echo.session.run(None, feeds) for feeds in batches]
    batches = []
    for rows in loader.iter_bind(echo.binding, echo.names):
        batches.append(echo.run())
        assert rows == len(batches[-1][0])
    return batches


def joined(batches):
    return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def ids(loader, iterator="numpy"):
    """One pass over a loader whose X is its row numbers."""
    return [batch[0].ravel().tolist() for batch in epoch(loader, iterator)]


def overwrite_freed_memory(like):
    gc.collect(1)
    return [np.full_like(like, 99) for _ in range(50)]


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def read_everything(loader):
    """A job: the sum of X, the most it allocates, and the mapping in which its X lies."""
    sums = []
    peak = peak_bytes(lambda: sums.extend(X.sum(dtype=np.float64) for X in loader))
    loader.close()
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, _, _, *path = line.split()
        low, high = (int(address, 16) for address in span.split("-"))
        if low <= loader.X_np.ctypes.data < high:
            return sum(sums), peak, permissions, " ".join(path)
    raise AssertionError("X lies in no mapping")


def python(code, *arguments, **options):
    """Run code in a new interpreter that has no torch."""
    code = f"import sys; sys.modules['torch'] = None\n{code}"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120, **options)
