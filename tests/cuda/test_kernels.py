"""The generated kernels against their twins in standard operators, on a GPU or on the host."""

import re

import numpy as np
import pytest

from ortdata import OrtDataLoader, Trainer, optim
from ortdata import layers as nn
from ortdata._autodiff import gradients
from ortdata._autodiff.rules.attention import AttentionSettings, ScoreTables, attention
from ortdata._backends import NATIVE_CUDA, CompileOptions, choose_library, serialize
from ortdata._backends.cuda import backend, sums
from ortdata._backends.cuda.compiling import compiled_for_device, cuda_headers
from ortdata._backends.native.build import SOURCES
from ortdata._ir import Graph
from ortdata._runtime import Session
from tests import systems
from tests.cuda.graphs import Sample, TensorCoreSample
from tests.models import assert_same_parameters, blobs, mlp

pytestmark = pytest.mark.stock_only


def assert_equals_its_twin(sample, device, tf32, tolerance):
    library = choose_library("native")
    wanted = Session(serialize(sample.outputs).model.SerializeToString()).run(sample.feeds)
    model = compiled_for_device(sample.outputs, device, library, tf32, np.inf).model
    session = Session(model.SerializeToString(), device, 1, library=library.path)
    for name, found, twin in zip(sample.outputs, session.run(sample.feeds), wanted, strict=True):
        if twin.dtype.kind == "f":
            slack = tolerance * np.abs(twin).mean(where=np.isfinite(twin))
            np.testing.assert_allclose(found, twin, tolerance, slack, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(found, twin, name, strict=True)
    return {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_kernel_equals_its_twin(dtype, launching):
    assert_equals_its_twin(Sample(dtype), launching, False, 1e-12 if dtype == np.float64 else 2e-5)


def test_the_tensor_cores_equal_their_twins(launching, monkeypatch):
    monkeypatch.setattr(sums, "SMALL_MATMUL", 0)
    # A GPU rounds each operand to 11 bits, and the host's tensor cores do not.
    tolerance = 2**-6 if launching.is_cuda else 2e-5
    operators = assert_equals_its_twin(TensorCoreSample(), launching, True, tolerance)
    assert operators <= {"Launch", "SimulatedLaunch", "Reshape"}


def test_scores_that_32_bits_cannot_count_are_refused():
    graph = Graph()
    x = graph.input("x", np.float32, [64, 16, 2048, 8])
    bias = graph.input("bias", np.float32, [2048, 2048])
    y = attention(x, x, x, ScoreTables(bias), AttentionSettings())
    of_x, of_bias = gradients(y, [x, bias])
    assert serialize({"grad": of_x}, NATIVE_CUDA, CompileOptions(tf32=True)).kernels
    with pytest.raises(ValueError, match="needs 4,294,967,296 scores"):
        serialize({"grad": of_bias}, NATIVE_CUDA, CompileOptions(tf32=True))


@systems.reads_sources
def test_the_sample_reaches_every_operation_of_a_chain():
    of_cpu = re.findall(
        r"^OPERATION\((\w+)", (SOURCES / "elementwise/operations.cpp").read_text(), re.M
    )
    source = "\n".join(serialize(Sample(np.float32).outputs, NATIVE_CUDA).kernels.values())
    functions = re.findall(r"^void (\w+)\(int block", cuda_headers(), re.M)
    assert len(of_cpu) > 30
    assert [name for name in of_cpu + functions if not re.search(rf"^{name}\W", source, re.M)] == []


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_fit_equals_the_standard_graphs(accumulate, launching, monkeypatch):
    monkeypatch.setattr(backend, "_MAX_STEPS", 3)
    stack = [nn.Linear(8), nn.BatchNorm(), nn.ReLU(), nn.Dropout(0.3), nn.Linear(3)]
    model, (X, y) = nn.sequential(stack, 4, dtype=np.float64, seed=0), blobs(32)
    optimizer = optim.ClipByGlobalNorm(optim.AdamW(optim.Cosine(0.02, 9)), 1.0)
    found, wanted = (
        Trainer(model, "cross_entropy", optimizer, device=device, kernels=kernels, seed=0)
        for device, kernels in ((launching, "native"), ("cpu", "standard"))
    )
    for trainer, device in (found, launching), (wanted, "cpu"):
        trainer.fit(OrtDataLoader(X, y, None, 8, device, seed=0), 2, accumulate=accumulate)
    assert found.kernels == "native"
    np.testing.assert_allclose(found.history["loss"], wanted.history["loss"], rtol=1e-9)
    assert_same_parameters(found, wanted, 1e-9)


def test_only_the_argument_chooses_them(accelerator, monkeypatch):
    monkeypatch.setenv("ORTDATA_KERNELS", "native")
    assert Trainer(mlp(), device=accelerator).kernels == "standard"


def test_a_checkpoint_of_the_cpus_kernels_does_not_choose_them(accelerator, tmp_path):
    Trainer(mlp(), kernels="native").save(path := tmp_path / "cpu.ckpt")
    assert Trainer.load(path, device=accelerator).kernels == "standard"
    assert Trainer.load(path, device=accelerator, kernels="native").kernels == "native"
