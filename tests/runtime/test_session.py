import numpy as np
import pytest

from ortdata._runtime.devices import Device
from ortdata._runtime.session import Session, SessionCache
from tests import systems
from tests.loader.probes import echo_model, python
from tests.models import parse

MODEL = echo_model(x="f8")


@pytest.mark.parametrize(("threads", "expected"), [(2, 2), (None, 3)])
def test_a_session_always_has_a_stated_number_of_threads(threads, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    session = Session(MODEL, threads=threads)
    assert session.native.get_session_options().intra_op_num_threads == expected
    assert session.run({"x": np.ones(2)})[0].tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_cuda_that_does_not_start_is_an_error_and_no_run_on_the_cpu(monkeypatch):
    monkeypatch.setattr("onnxruntime.InferenceSession.get_providers", lambda self: ["CPU"])
    with pytest.raises(RuntimeError, match="onnxruntime-gpu could not start on cuda"):
        Session(MODEL, Device("cuda"))


def test_the_cache_drops_the_least_recently_used():
    cache = SessionCache(2)
    first, second = cache.get("first", object), cache.get("second", object)
    assert cache.get("first", object) is first
    cache.get("third", object)
    assert cache.get("first", object) is first
    assert cache.get("second", object) is not second


FORKS = """
import gc, os, signal, sys
import numpy as np
from ortdata._runtime.session import Session, SessionCache

cache = SessionCache(2)
def session():
    return cache.get("key", lambda: Session(bytes.fromhex(sys.argv[1]), threads=4))

session().made_by = "parent"
session().run({"x": np.ones(2)})
if os.fork() == 0:
    signal.alarm(30)
    inherited = hasattr(session(), "made_by")
    gc.collect()
    print(inherited, session().run({"x": np.ones(2)})[0])
    sys.exit()
status = os.wait()[1]
print(status, session().made_by)
"""


@systems.forks
def test_a_forked_child_makes_its_own_session_and_exits_cleanly():
    result = python(FORKS, MODEL.hex())
    assert result.stdout.splitlines() == ["False [1. 1.]", "0 parent"], result.stderr


def test_float64_nodes_are_not_fused_into_a_kernel_that_is_missing():
    graph = """g (double[2, 3, 4] X) => (double[2, 3, 3] out) {
        flipped = Transpose<perm = [0, 2, 1]>(X)
        square = MatMul(X, flipped)
        gate = Sigmoid(square)
        out = Mul(square, gate)
    }"""
    X = np.random.RandomState(0).randn(2, 3, 4)
    (found,) = Session(parse(graph).SerializeToString()).run({"X": X})
    square = X @ X.transpose(0, 2, 1)
    np.testing.assert_allclose(found, square / (1 + np.exp(-square)))
