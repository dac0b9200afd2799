"""CUDA's faults. The runtime's messages here are those of onnxruntime-gpu 1.32, shortened."""

import pickle
import threading

import numpy as np
import pytest

from benchmarks import cuda
from ortdata import OrtClassifier, OrtDataLoader, OrtMLPClassifier, Trainer
from ortdata._runtime import cuda as _cuda
from ortdata._runtime import replay as _replay
from ortdata._runtime import session as _session
from ortdata._runtime.cuda import gate, startup
from ortdata._runtime.devices import SIMULATED, Device
from ortdata._runtime.flavour import capi, ort
from tests import systems
from tests.loader.probes import echo_model, epoch, python
from tests.models import assert_same_parameters, blobs, mlp

X, y = blobs()
NO_PROVIDER = "GetProviderInfo_CUDA() CUDA Provider not available, can't get interface for it"
NO_LIBRARY = "Failed to load libcublasLt.so.13: cannot open shared object file\nPlease follow"
NO_MEMORY = (
    "bfc_arena.cc:360 void* onnxruntime::BFCArena::AllocateRawInternal(size_t, bool, "
    "onnxruntime::Stream*) Failed to allocate memory for requested buffer of size 600000000\n"
)
NO_CUDNN = "NOT_IMPLEMENTED : cuDNN is unavailable or disabled for CUDA Execution Provider"


def failure(text):
    return f"onnxruntime::CudaCall(ERRTYPE) CUDA failure {text} ; GPU=-1 ; line=227"


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.fixture
def gpu_package(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [_cuda.CUDA_PROVIDER])
    monkeypatch.setattr(ort, "__version__", "1.32.0")
    monkeypatch.setattr(ort, "preload_dlls", lambda: None, raising=False)
    monkeypatch.setattr(gate, "started", started := {})
    monkeypatch.setattr(startup, "started", started)


@pytest.mark.usefixtures("gpu_package")
@pytest.mark.parametrize(
    "make", [lambda d: OrtDataLoader(X, device=d), lambda d: Trainer(mlp(), device=d)]
)
@pytest.mark.parametrize(
    ("printed", "said", "message"),
    [
        (NO_LIBRARY, NO_PROVIDER, r"onnxruntime-gpu\[cuda,cudnn\].*libcublasLt.so.13.*file$"),
        ("", NO_PROVIDER, "Install NVIDIA's driver"),
        ("", "The provided device id doesn't match any available GPUs", "GPU number 3.*nvidia-smi"),
        ("", failure("34: CUDA driver is a stub library"), "says: CUDA failure 34.*library$"),
        ("", failure("3: initialization error"), "^This process was forked.*'spawn'"),
    ],
)
def test_a_device_that_cannot_start_says_what_to_do(printed, said, message, make, monkeypatch):
    monkeypatch.setattr(ort, "preload_dlls", lambda: print(printed))
    monkeypatch.setattr(ort.OrtValue, "ortvalue_from_shape_and_type", raising(RuntimeError(said)))
    with pytest.raises(RuntimeError, match=message):
        make("cuda:3")


@pytest.mark.usefixtures("gpu_package")
def test_an_old_gpu_package_is_refused(monkeypatch):
    monkeypatch.setattr(ort, "__version__", "1.9.1")
    with pytest.raises(RuntimeError, match=r"1\.32 or later, but this is 1\.9\.1.*--upgrade"):
        OrtDataLoader(X, device="cuda")


def test_data_that_does_not_fit_says_what_to_do(monkeypatch):
    monkeypatch.setattr(ort.OrtValue, "ortvalue_from_shape_and_type", raising(capi.Fail(NO_MEMORY)))
    with pytest.raises(MemoryError, match=r"device='cpu'.*says: Failed to allocate.*600000000$"):
        OrtDataLoader(X, device=SIMULATED)


@pytest.mark.parametrize(
    ("said", "kind", "message"),
    [
        (NO_MEMORY, MemoryError, "smaller batch_size"),
        (failure("2: out of memory"), MemoryError, "smaller batch_size"),
        (NO_CUDNN, RuntimeError, "needs cuDNN.*pip install"),
    ],
)
def test_a_fault_in_a_step_says_what_to_do_and_loses_nothing(said, kind, message, monkeypatch):
    trainer, wanted = (Trainer(mlp(), "cross_entropy", device=SIMULATED) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(_replay.Replayer, "_bind", raising(RuntimeError(said)))
        with pytest.raises(kind, match=message):
            trainer.step(X, y)
    assert trainer.step(X, y) == wanted.step(X, y)
    assert_same_parameters(trainer, wanted)


FORKS = """
import os
from ortdata import OrtDataLoader
from ortdata._runtime.cuda import gate
from ortdata._runtime.devices import SIMULATED

loader = OrtDataLoader([1.0], device=SIMULATED)
gate.started[0] = os.getpid()
if os.fork() == 0:
    try:
        next(loader.iter_ortvalue())
    except RuntimeError as error:
        print(error, list(OrtDataLoader([2.0])))
else:
    print(os.wait()[1], next(loader.iter_ortvalue()).numpy())
"""


@systems.forks
def test_a_child_forked_after_cuda_is_told_to_spawn_and_can_use_the_cpu():
    result = python(FORKS)
    child, parent = result.stdout.splitlines()
    assert "'spawn' or 'forkserver'" in child
    assert child.endswith("[array([2.])]")
    assert parent == "0 [1.]"


def test_a_capture_waits_for_other_threads_and_then_keeps_them_out():
    events, is_inside, may_leave = [], threading.Event(), threading.Event()

    def capture():
        with _cuda.alone():
            is_inside.set()
            may_leave.wait(30)
            events.append("captured")

    def copy():
        with _cuda.using():
            events.append("copied")

    capturing, copying = threading.Thread(target=capture), threading.Thread(target=copy)
    with _cuda.using():
        capturing.start()
        assert not is_inside.wait(0.05)
    assert is_inside.wait(30)
    copying.start()
    copying.join(0.05)
    may_leave.set()
    capturing.join(), copying.join()
    assert events == ["captured", "copied"]


@pytest.mark.parametrize(("tf32", "capture"), [(True, False), (False, True)])
def test_tf32_and_capture_reach_the_provider(tf32, capture, monkeypatch):
    def refuse(model, options, providers, **_):
        raise LookupError(options, providers)

    monkeypatch.setattr(ort, "InferenceSession", refuse)
    with pytest.raises(LookupError) as caught:
        _session.Session(echo_model(x="f4"), Device("cuda", 1), tf32=tf32, capture=capture)
    options, providers = caught.value.args
    settings = {"use_tf32": tf32, "enable_cuda_graph": capture, "device_id": 1}
    assert providers == [("CUDAExecutionProvider", settings)]
    assert options.get_session_config_entry("session.disable_cpu_ep_fallback") == str(int(capture))


@pytest.fixture
def as_if_on_cuda(monkeypatch):
    """What is saved from the simulated device names a GPU that no machine has."""
    monkeypatch.setattr(Device, "__str__", lambda self: "cuda:99" if self.is_simulated else "cpu")
    return SIMULATED


def test_a_loader_from_cuda_opens_on_the_cpu(as_if_on_cuda):
    loader = OrtDataLoader(X, y, device=as_if_on_cuda)
    loader.set_epoch(2)
    with pytest.warns(UserWarning, match="loader was on cuda:99, and now runs on the CPU"):
        twin = pickle.loads(pickle.dumps(loader))
    assert twin.device == "cpu"
    np.testing.assert_equal(epoch(twin), epoch(loader))


@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_trainer_from_cuda_opens_on_the_cpu_and_goes_on(precision, as_if_on_cuda, tmp_path):
    trainer = Trainer(mlp(), "cross_entropy", device=as_if_on_cuda, precision=precision)
    trainer.fit(OrtDataLoader(X, y, device=as_if_on_cuda))
    trainer.save(path := tmp_path / "saved")
    with pytest.warns(UserWarning, match="trainer was on cuda:99, and now runs on") as caught:
        twins = [Trainer.load(path), pickle.loads(pickle.dumps(trainer))]
    assert len(caught) == 2
    trainer.step(X, y)
    for twin in twins:
        twin.step(X, y)
        assert twin.device == "cpu"
        assert_same_parameters(twin, trainer, 1e-7)
    with pytest.raises(RuntimeError, match=r"onnxruntime-gpu|GPU number 99"):
        Trainer.load(path, device="cuda:99")


@pytest.mark.parametrize(
    "make", [OrtMLPClassifier, lambda **options: OrtClassifier(mlp(), **options)]
)
def test_an_estimator_from_cuda_opens_on_the_cpu_and_predicts_the_same(make, as_if_on_cuda):
    model = make(device=as_if_on_cuda).partial_fit(X, y, classes=[0, 1, 2])
    with pytest.warns(UserWarning, match="now runs on the CPU"):
        twin = pickle.loads(pickle.dumps(model))
    assert twin.device == "cpu"
    for _ in range(2):
        np.testing.assert_allclose(twin.predict_proba(X), model.predict_proba(X), atol=1e-6)
        twin.partial_fit(X, y), model.partial_fit(X, y)


def test_the_benchmark_says_that_it_has_no_gpu(capsys):
    cuda.main(["--device", "cuda:99"])
    assert "No GPU can be used" in capsys.readouterr().out
