"""Placement, capture, copies and memory in onnxruntime-gpu itself, on the stand-in."""

import gc
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from ortdata import OrtDataLoader, Trainer, losses, optim
from ortdata import layers as nn
from ortdata._backends import NATIVE_CUDA, CompileOptions, choose_library, serialize
from ortdata._backends.cuda import backend
from ortdata._backends.cuda.compiling import compiled_for_device, cuda_headers
from ortdata._runtime import Session, replay, require_device
from ortdata._runtime.cuda import gate, nvrtc, start
from ortdata._step import RunningLoss
from ortdata.cli import main
from ortdata.training import Feed
from ortdata.training._stepper import Stepper
from tests.cuda import models
from tests.cuda.graphs import Sample, TensorCoreSample
from tests.models import parse

pytestmark = [pytest.mark.stand_in, pytest.mark.filterwarnings("error::RuntimeWarning")]

CASES = {
    **{
        f"{make.__name__} {precision}": (make, {"precision": precision})
        for make in (models.mlp, models.cnn, models.attention)
        for precision in (None, "float16", "bfloat16")
    },
    "deep": (lambda: models.mlp(18), {"optimizer": optim.SGD(0.1, momentum=0.9, nesterov=True)}),
    "clipped": (
        models.mlp,
        {"optimizer": optim.ClipByGlobalNorm(optim.AdamW(), 1.0), "penalty": losses.L2(0.1)},
    ),
    "float64": (lambda: (nn.sequential([nn.Linear(3)], 2, dtype=float), np.ones((12, 2))), {}),
    "strided": (models.strided, {}),
    "embedding": (models.embedding, {}),
    "LSTM": (lambda: models.recurrent("LSTM"), {}),
    "GRU": (lambda: models.recurrent("GRU"), {}),
    **{
        f"standard {make.__name__}": (make, {"kernels": "standard", "precision": "bfloat16"})
        for make in (models.mlp, models.cnn, models.attention)
    },
    "standard GRU": (lambda: models.recurrent("GRU"), {"kernels": "standard"}),
}
SAMPLES = {
    "sm_75": lambda: Sample(np.float64),
    "sm_80": TensorCoreSample,
    "sm_120": lambda: Sample(np.float32),
}


def on_gpu(model, X, batch_size=4, **options):
    trainer = Trainer(model, "cross_entropy", device="cuda", **{"kernels": "native"} | options)
    return trainer, OrtDataLoader(X, np.resize(models.LABELS, _rows(X)), None, batch_size, "cuda")


def _rows(X):
    return len(X["X"] if isinstance(X, dict) else X)


@contextmanager
def counting(gpu):
    """Gives a dict that ends up with how much each counter has grown."""
    grown = {name: getattr(gpu, name) for name, _ in gpu._fields_}
    yield grown
    grown |= {name: getattr(gpu, name) - before for name, before in grown.items()}


@pytest.mark.parametrize("case", CASES)
def test_a_later_epoch_is_nothing_but_replays(case, gpu, capsys):
    make, options = CASES[case]
    trainer, loader = on_gpu(*make(), batch_size=12, **options)
    with counting(gpu) as first:
        trainer.fit(loader, 2, verbose=True)
    assert "without a CUDA graph" not in capsys.readouterr().err
    assert (first["own_launches"] > 0) != case.startswith("standard")
    with counting(gpu) as later:
        _one_step(trainer, loader)
    assert (later["captures"], later["launches"], later["replays"]) == (0, 0, 1)


def _one_step(trainer, loader):
    """Without `fit`, which also launches a check that the weights are finite."""
    feed = Feed(loader, stage=trainer._model.backend.staged)
    Stepper(trainer._model, RunningLoss()).run(next(feed.epoch(None, lambda: 1)))


def test_accumulating_replays_and_brings_back_no_gradient(gpu):
    trainer, loader = on_gpu(*models.mlp(), batch_size=2)
    trainer.fit(loader, 2, accumulate=3)
    with counting(gpu) as later:
        trainer.fit(loader, accumulate=3)
    assert (later["captures"], later["replays"]) == (0, 6 + 2)
    assert later["downloaded_bytes"] < 100


@pytest.mark.parametrize("kernels", ["native", "standard"])
def test_recomputing_makes_no_copy_of_the_data(kernels, gpu, monkeypatch):
    monkeypatch.setattr(backend, "_MAX_STEPS", 1)
    model, X = models.cnn()
    X = np.resize(X, (50_000, *X.shape[1:]))
    trainer, loader = on_gpu(model, X, recompute=True, kernels=kernels)
    with counting(gpu) as grown:
        trainer.fit(loader, steps_per_epoch=1)
    assert grown["device_bytes"] < X.nbytes
    assert (grown["own_launches"] > 0) == (kernels == "native")


def test_validation_and_predict_read_a_loader_where_it_lies(gpu):
    # Its second batch starts at an address that is no multiple of 16.
    trainer, loader = on_gpu(*models.stacked([], 1001), batch_size=5)
    trainer.evaluate(loader), trainer.predict(loader)
    with counting(gpu) as later:
        trainer.evaluate(loader)
        assert trainer.predict(loader).shape == (12, 3)
    assert later["uploaded_bytes"] == 0


def test_a_node_that_falls_to_the_cpu_warns_but_a_shape_there_does_not(gpu):
    graph = "g (float[n, 2] X) => (float[n, 3] out) { h = MatMul(X, w) out = Atan(h) }"
    trainer, loader = on_gpu(parse(graph, w=models.floats(2, 3)), models.floats(12, 2))
    for call in trainer.fit, trainer.predict:
        with pytest.warns(RuntimeWarning, match="no CUDA kernel for this model's Atan, and"):
            call(loader)
    trainer, loader = on_gpu(*models.mlp())
    trainer.fit([(models.floats(rows, 20), [0] * rows) for rows in range(1, 7)])


@pytest.mark.parametrize("op", ["Atan", "Tanh"])
@pytest.mark.parametrize(
    "flow",
    [
        """out = Loop(three, yes) <body = b (int64 i, bool c) => (bool d, float[n, 3] t) {
            d = Less(i, three) t = OP(h) }>""",
        """c = Greater(total, total) out = If(c) <
            then_branch = a () => (float[n, 3] t) { t = OP(h) },
            else_branch = b () => (float[n, 3] u) { u = Relu(h) }>""",
    ],
    ids=["Loop", "If"],
)
def test_a_node_that_falls_inside_control_flow_warns(flow, op, gpu):
    graph = f"""g (float[n, 2] X) => (float[{"m, " * ("Loop" in flow)}n, 3] out) {{
        h = MatMul(X, w) total = ReduceSum<keepdims=0>(X) {flow.replace("OP", op)} }}"""
    trainer = Trainer(parse(graph, w=models.floats(2, 3), three=3, yes=True), device="cuda")
    with pytest.warns(RuntimeWarning, match="model's Atan, and") if op == "Atan" else nullcontext():
        trainer.predict(models.floats(3, 2))


def test_the_command_line_warns_of_a_fall_and_keeps_off_a_capture(gpu, tmp_path, monkeypatch):
    graph = "g (float[n, 2] X) => (float[n, 3] out) { h = MatMul(X, w) out = Atan(h) }"
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(graph, w=models.floats(2, 3)), "m.onnx")
    Path("t.csv").write_text("a,b\n1,2\n")
    run, users = ort.InferenceSession.run, []
    monkeypatch.setattr(
        ort.InferenceSession, "run", lambda *given: users.append(len(gate._users)) or run(*given)
    )
    with pytest.warns(RuntimeWarning, match="model's Atan, and"):
        assert main(["predict", "m.onnx", "t.csv", "--out", "p.csv", "--device", "cuda"]) == 0
    assert users == [1]


def test_no_arena_is_shared_from_which_a_new_array_would_take_a_replays_memory(gpu):
    trainer, loader = on_gpu(*models.mlp())
    trainer.fit(loader, validation=loader)
    kind, memory = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, ort.OrtMemType.DEFAULT
    place = ort.OrtMemoryInfo("Cuda", kind, 0, memory)
    with pytest.raises(RuntimeError, match="No shared allocator"):
        ort.OrtValue.ortvalue_from_shape_and_type([1], np.uint8, memory_info=place)


def test_the_host_waits_for_many_replays_at_once(gpu, monkeypatch):
    monkeypatch.setattr(backend, "_MAX_STEPS", 1)
    monkeypatch.setattr(replay, "_QUEUED_SECONDS", 1e3)
    model, X = models.mlp()
    trainer, loader = on_gpu(model, np.resize(X, (200, 20)), batch_size=2)
    trainer.fit(loader)
    with counting(gpu) as later:
        trainer.fit(loader)
    assert later["replays"] == 100
    assert 0 < later["waits"] < 50


def test_the_host_waits_for_the_right_one_of_two_gpus(gpu):
    model, X = models.mlp()
    trainers = [Trainer(model, "cross_entropy", device=f"cuda:{index}") for index in (0, 1)]
    for trainer in trainers * 4:
        trainer.step(X, models.LABELS)
    assert gpu.faults == 0


def test_a_trainer_that_is_dropped_waits_for_another_threads_capture(gpu):
    (dropped, loader), (capturing, _) = (on_gpu(*models.mlp()) for _ in range(2))
    dropped.fit(loader, validation=loader)
    gc.collect()
    graphs, gpu.holds_capture = gpu.graphs, True
    thread = threading.Thread(target=capturing.step, args=(models.floats(4, 20), [0] * 4))
    thread.start()
    while thread.is_alive() and not gpu.is_capturing:
        time.sleep(0.001)
    threading.Timer(0.1, setattr, (gpu, "holds_capture", False)).start()
    del dropped
    thread.join()
    # Its two have gone, and the new one has come.
    assert gpu.graphs == graphs - 1


def test_a_thread_with_an_old_ident_captures_for_itself(gpu, monkeypatch):
    trainer, loader = on_gpu(*models.mlp())
    alone, gated = replay.alone, []
    monkeypatch.setattr(replay, "alone", lambda: gated.append(1) or alone())
    with counting(gpu) as grown:
        for _ in range(3):
            thread = threading.Thread(target=trainer.fit, args=(loader,))
            thread.start(), thread.join()
            # The system frees its ident a moment after it has ended.
            time.sleep(0.02)
    assert grown["captures"] == len(gated) == 3 * 2


def test_native_kernels_take_a_fraction_of_the_launches(gpu, monkeypatch):
    monkeypatch.setattr(backend, "_MAX_STEPS", 1)
    launches = {}
    for kernels in "standard", "native":
        trainer, loader = on_gpu(*models.mlp(), batch_size=12, kernels=kernels)
        with counting(gpu) as grown:
            _one_step(trainer, loader)
        launches[kernels] = grown["launches"]
    assert grown["launches"] == grown["own_launches"]
    assert launches["native"] < launches["standard"] / 2


@pytest.mark.parametrize("architecture", SAMPLES)
def test_nvrtc_compiles_every_kernel(architecture, gpu):
    start(0)
    options = CompileOptions(tf32=architecture != "sm_75")
    kernels = serialize(SAMPLES[architecture]().outputs, NATIVE_CUDA, options).kernels
    code = nvrtc.cubin("\n".join([cuda_headers(), *kernels.values()]), architecture)
    assert len(kernels) > 2
    assert all(name.encode() in code for name in kernels)


def test_the_provider_launches_every_kernel_on_the_devices_memory(gpu):
    sample, library, device = Sample(np.float32), choose_library("native"), require_device("cuda:1")
    model = compiled_for_device(sample.outputs, device, library, True, np.inf).model
    session = Session(model.SerializeToString(), device, library=library.path)
    with counting(gpu) as grown:
        session.run(sample.feeds)
    assert session.nodes_on_cpu() == {}
    assert grown["own_launches"] == [node.op_type for node in model.graph.node].count("Launch")


def test_a_kernel_is_compiled_once_unless_its_file_is_damaged(gpu, tmp_path, monkeypatch):
    start(0)
    compile_, calls, source = nvrtc._compile, [], 'extern "C" __global__ void k() {}'
    monkeypatch.setattr(nvrtc, "_compile", lambda *given: calls.append(1) or compile_(*given))
    code = nvrtc.cubin(source, "sm_90")
    assert (nvrtc.cubin(source, "sm_90"), len(calls)) == (code, 1)
    (path,) = (tmp_path / "ortdata" / "cuda").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert (nvrtc.cubin(source, "sm_90"), len(calls)) == (code, 2)
    with pytest.raises(RuntimeError, match=r"kernels='standard'.*gpu-architecture"):
        nvrtc.cubin(source, "sm_10")
