"""The library's pool, and whole fits that give the same bits on any number of threads."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from onnx import helper
from torch import nn

from ortdata import LoRA, Trainer, layers, optim
from ortdata._ir import Graph
from tests.exported.torch_oracle import export
from tests.kernels.engines import Crash, Replayed
from tests.kernels.running import written
from tests.models import assert_same_parameters


def rows(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def mlp():
    stack = [layers.Linear(300), layers.ReLU(), layers.Linear(200), layers.ReLU(), layers.Linear(5)]
    return layers.sequential(stack, 700, seed=0), rows(250, 700)


def cnn():
    def block(before, after, size, **options):
        conv = nn.Conv2d(before, after, size, padding=size // 2, **options)
        return nn.Sequential(conv, nn.BatchNorm2d(after), nn.ReLU())

    blocks = block(3, 32, 5), block(32, 48, 3), nn.MaxPool2d(2), block(48, 48, 3, groups=48)
    head = block(48, 64, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 5)
    return exported(nn.Sequential(*blocks, *head), rows(40, 3, 20, 20))


def transformer():
    layer = nn.TransformerEncoderLayer(96, 4, 200, dropout=0.1, batch_first=True)
    module = nn.Sequential(nn.Embedding(3000, 96), layer, nn.Flatten(), nn.Linear(70 * 96, 5))
    return exported(module, np.random.default_rng(0).integers(3000, size=(40, 70)))


def exported(module, X):
    return export(module.train(), torch.from_numpy(X), "torchscript"), X


def fitted(model, X, threads, **options):
    optimizer = optim.ClipByGlobalNorm(optim.AdamW(1e-3), 0.1)
    trainer = Trainer(model, "cross_entropy", optimizer, threads=threads, seed=0, **options)
    y, cut = np.arange(len(X)) % 5, len(X) * 3 // 5
    trainer.fit([(X[:cut], y[:cut]), (X[cut:], y[cut:])], epochs=2)
    return trainer.get_parameters() | {"predictions": trainer.predict(X)}


@pytest.mark.parametrize(
    ("make", "options"),
    [(mlp, {}), (cnn, {}), (transformer, {}), (transformer, {"adapter": LoRA()})],
    ids=["mlp", "cnn", "transformer", "lora"],
)
def test_a_fit_gives_the_same_bits_on_any_number_of_threads(make, options):
    torch.manual_seed(0)
    model, X = make()
    alone, *shared = (fitted(model, X, n, kernels="native", **options) for n in (1, 3, 32))
    for found in shared:
        assert_same_parameters(found, alone)


def test_trainers_on_several_threads_at_once_get_their_own_results():
    model, X = mlp()
    scales = [1, 2, 3]
    with ThreadPoolExecutor(len(scales)) as pool:
        found = [*pool.map(lambda scale: fitted(model, X * scale, 4, kernels="native"), scales)]
    for scale, each in zip(scales, found, strict=True):
        assert_same_parameters(each, fitted(model, X * scale, 1, kernels="native"))


def test_every_thread_flushes_denormals(engine):
    x = Graph().input("x", np.float32, [100_000])
    (y,) = engine.run(written([x * 1e30], threads=4), {"x": np.full(100_000, 1e-40, np.float32)}, 4)
    assert not y.any()


@pytest.mark.skipif(sys.platform != "linux", reason="It counts threads in /proc.")
def test_one_pool_serves_all_trainers_sleeps_when_idle_and_survives_a_fork_and_the_exit():
    script = """
        import os, time
        from ortdata import Trainer
        from tests.models import blobs, mlp

        def started_by_a_step(trainer):
            before = len(os.listdir("/proc/self/task"))
            trainer.step(*blobs(200))
            return len(os.listdir("/proc/self/task")) - before

        model = mlp(hidden=3000)
        trainers = [Trainer(model, "cross_entropy", threads=4, kernels="native") for _ in "abc"]
        print(*map(started_by_a_step, trainers), flush=True)
        if os.fork() == 0:
            print(started_by_a_step(trainers[0]), flush=True)
        else:
            print(os.wait()[1])
            states = lambda: [open(f"/proc/self/task/{x}/stat").read().split()[2]
                              for x in os.listdir("/proc/self/task")]
            while states().count("R") > 1:
                time.sleep(0.01)
            trainers[0].step(*blobs(200))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    found = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (found.returncode, found.stdout.split()) == (0, ["3", "0", "0", "3", "0"]), found.stderr


def run_checked(call):
    """Run one of `races.cpp`'s kernels under ThreadSanitizer."""
    node = helper.make_node("Region", [], [], program=f"0 8 1 -1 0 0 {call}")
    engine = Replayed("races")
    engine.run(helper.make_model(helper.make_graph([node], "races", [], [])), {})
    engine.close()


@pytest.mark.slow
def test_the_pool_has_no_race_and_runs_each_task_once():
    run_checked("stress_pool")


@pytest.mark.slow
def test_the_sanitizer_finds_a_planted_race(capfd):
    run_checked("count_tiles 0")
    with pytest.raises(Crash):
        run_checked("count_tiles 1")
    assert "ThreadSanitizer: data race" in capfd.readouterr().err
