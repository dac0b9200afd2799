"""Trains seeded random torch modules beside autograd, and shrinks any that differ: `make fuzz`.

`python -m tests.differential.fuzz 100 200` runs those seeds alone.
"""

import argparse
import logging
import random
import sys
import time
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import onnxruntime
import torch
from onnx import numpy_helper
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

from ortdata import DivergenceError, Trainer, losses, optim
from ortdata._passes.compaction import rewriter
from ortdata._step import signature
from tests.differential.blocks import BLOCKS, WIDTHS, Chain
from tests.exported.torch_oracle import export, with_distinct_weights

TARGETS = ("standard", "native")
RATE, MOMENTUM = 0.05, 0.5
TOKEN_LOSS = losses.CrossEntropy(axis=2, ignore_index=-100)
# The dynamo exporter takes as long as ten whole seeds of the other.
DYNAMO_EVERY = 25
# torch fails to export about one module in twenty. Many more would leave the run testing little.
MAX_SKIPPED = 0.2
OPTIONS = ("training_mode", "partly_frozen", "weighted", "unfolded", "zero_rows", "fresh")


class ExporterError(Exception):
    """torch cannot run or export the module, or writes a file that computes something else."""


@dataclass(frozen=True)
class Case:
    seed: int
    blocks: tuple
    # The (rows, steps) of each batch. The last is predicted, and the others trained on.
    batches: tuple
    exporter: str = "torchscript"
    width: int = 4
    loss: str = "squared_error"
    # The (rows, steps) that the exporter sees, and which of those axes it leaves dynamic.
    example: tuple = (2, 5)
    dynamic: tuple = (0, 1)
    training_mode: bool = False
    partly_frozen: bool = False
    weighted: bool = False
    unfolded: bool = False
    zero_rows: bool = False
    # With torch's initial weights, of which an exporter merges the equal ones.
    fresh: bool = False
    mask: str | None = None

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        blocks = [(rng.choice(list(BLOCKS)), rng.randrange(999)) for _ in range(rng.randint(2, 5))]
        steps, exporter = rng.sample(range(1, 10), 3), "torchscript"
        if seed % DYNAMO_EVERY == 0:
            exporter = "dynamo"
        rows = rng.sample([1, rng.randint(2, 5)], 2)
        batches = [(n, steps[0]) for n in rows[: rng.randint(1, 2)]]
        batches += [(rng.randint(2, 4), steps[1]), (1, steps[2]), (rng.randint(1, 3), steps[1])]
        dynamic = rng.choice([(0, 1), (0, 1), (0, 1), (0,), (1,), (), ()])
        example = [2, 5]
        for axis in {0, 1}.difference(dynamic):
            example[axis] = rng.choice([1, example[axis]])
        fresh = rng.random() < 0.15
        case = cls(
            seed,
            tuple(blocks),
            tuple(batches),
            exporter,
            width=rng.choice(WIDTHS),
            loss=rng.choice(["squared_error", "cross_entropy"]),
            example=tuple(example),
            dynamic=dynamic,
            training_mode=exporter == "torchscript" and rng.random() < 0.4,
            partly_frozen=not fresh and rng.random() < 0.2,
            weighted=rng.random() < 0.2,
            unfolded=rng.random() < 0.25,
            zero_rows=rng.random() < 0.15,
            fresh=fresh,
        )
        loss = "token_labels" if rng.random() < 0.25 else case.loss
        return replace(case, loss=loss, mask=rng.choice([None, None, None, "padding", "causal"]))

    def module(self, dtype=torch.float32):
        torch.manual_seed(self.seed)
        chain = Chain(self.width, self.blocks, self.loss == "cross_entropy", self.mask)
        chain = chain if self.fresh else with_distinct_weights(chain)
        return chain.train(self.training_mode).to(dtype)

    def shapes(self, rows=None):
        """Those of the batches, with any length that the file fixes."""
        fixed_steps = None if 1 in self.dynamic else self.example[1]
        return [(rows or n, fixed_steps or steps) for n, steps in self.batches]

    def simpler(self):
        for at in range(len(self.blocks)):
            yield replace(self, blocks=self.blocks[:at] + self.blocks[at + 1 :])
        for at in range(len(self.batches) - 1):
            yield replace(self, batches=self.batches[:at] + self.batches[at + 1 :])
        for option in OPTIONS:
            if getattr(self, option):
                yield replace(self, **{option: False})
        if self.mask:
            yield replace(self, mask=None)
        if len(self.dynamic) < 2:
            yield replace(self, example=(2, 5), dynamic=(0, 1))


# Modules this small would otherwise be left dense.
@mock.patch.object(rewriter, "WORTH_COMPACTING", 1)
def check(case, targets=TARGETS):
    """Raise if training on any target differs from torch's."""
    # One module in three is compiled as a large one is, with dynamic dimensions from the start.
    limit = 0 if case.seed % 3 == 1 else np.inf
    with mock.patch.multiple(signature, MANY_NODES=0, MANY_WEIGHTS=limit):
        _check(case, targets)


def _check(case, targets):
    module = case.module()
    start = parameters_to_vector(module.parameters()).detach().numpy().copy()
    model = _exported(case, module)
    try:
        default = Trainer(model)
        reference = _Reference(case, module, start, default)
        wanted = reference.run(torch.float64)
        for target in targets:
            optimizer, settings = optim.SGD(RATE, MOMENTUM), {"threads": 1, "kernels": target}
            loss = TOKEN_LOSS if case.loss == "token_labels" else case.loss
            trainer = Trainer(model, loss, optimizer, trainable=reference.chosen, **settings)
            found = _run(trainer, reference)
            if not _agree(found, wanted, wanted):
                # Only an ill-conditioned module differs as much between torch's own precisions.
                rounded = reference.run(torch.float32)
                assert _agree(found, wanted, rounded), f"{target} differs from torch"
    except Exception:
        _check_file(case, model)
        raise


def _exported(case, module):
    example = torch.randn(*case.example, case.width)
    try:
        return export(module, example, case.exporter, case.dynamic, fold=not case.unfolded)
    except Exception as error:
        raise ExporterError(str(error)[:200]) from error


def _check_file(case, model):
    tensors = [*model.graph.initializer, *(a.t for n in model.graph.node for a in n.attribute)]
    held = _flat(numpy_helper.to_array(x) for x in tensors if x.data_type == x.FLOAT)
    if not np.isin(parameters_to_vector(case.module().parameters()).detach(), held).all():
        raise ExporterError("It has folded a parameter into other values.")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    for shape in case.shapes(None if 0 in case.dynamic else case.example[0]):
        X = torch.randn(*shape, case.width)
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), options)
            (found,) = session.run(None, {session.get_inputs()[0].name: X.numpy()})
            np.testing.assert_allclose(found, case.module()(X).detach(), rtol=1e-3, atol=1e-4)
        except Exception as error:
            raise ExporterError(str(error)[:200]) from error


def _places(weights, start):
    """Where each element of each parameter lies among torch's, whatever layout it was given."""
    order, places = start.argsort(), {}
    for name, weight in weights.items():
        places[name] = order[np.searchsorted(start[order], weight).clip(max=len(start) - 1)]
    return places


def _flat(arrays):
    return np.concatenate([np.ravel(x) for x in arrays])


class _Reference:
    """The same run in torch. A step's result is its loss, and the weights' change so far."""

    def __init__(self, case, exported, start, trainer):
        self._case, self._start = case, start
        # Exporting in training mode advances the running statistics.
        self._state = exported.state_dict()
        self._names, weights = trainer.trainable, trainer.get_parameters()
        weights = {name: weights[name] for name in self._names}
        found = np.sort(_flat(weights.values()))
        assert np.array_equal(found, np.sort(start)), (
            f"{len(found)} weights train, which are not torch's {len(start)}: {self._names}"
        )
        self._places, self.chosen, self._frozen = _places(weights, start), None, []
        if case.partly_frozen:
            self.chosen = random.Random(case.seed).sample(self._names, (len(weights) + 1) // 2)
            self._frozen = [
                i for name, at in self._places.items() if name not in self.chosen for i in at.flat
            ]
        # A file for one row means the same for each of several, unless it keeps statistics.
        keeps_statistics = case.training_mode and any("running_" in key for key in self._state)
        self._by_row = 0 not in case.dynamic and case.example[0] == 1 and not keeps_statistics
        rows = trainer.to_onnx().graph.input[0].type.tensor_type.shape.dim[0].dim_value
        self._shapes = case.shapes(None if self._by_row else rows)
        # torch's BatchNorm and GroupNorm refuse a single value.
        if not rows and (keeps_statistics or "channel_norm" in dict(case.blocks)):
            self._shapes = [(n + (n * steps == 1), steps) for n, steps in self._shapes]

    def change(self, weights):
        """That of a trainer's weights."""
        values = _flat(weights[name] for name in self._names)
        return self._change(values[_flat(self._places.values()).argsort()])

    def _change(self, values):
        # Equal weights cannot be told apart, so they are compared by rank.
        return np.sort(values) - np.sort(self._start) if self._case.fresh else values - self._start

    def _forward(self, module, X, dtype):
        X = torch.tensor(X, dtype=dtype)
        try:
            return torch.cat([module(row) for row in X.split(1)]) if self._by_row else module(X)
        except ValueError as error:
            # As its norms do, where a block has left a single value.
            raise ExporterError(f"torch refuses the batch: {error}") from error

    def run(self, dtype):
        case, rng = self._case, np.random.RandomState(self._case.seed)
        module = case.module(dtype)
        module.load_state_dict(self._state)
        parameters, velocity, results, self.batches = list(module.parameters()), 0, [], []
        for shape in self._shapes[:-1]:
            X = rng.normal(size=(*shape, case.width)).astype(np.float32)
            X[: int(case.zero_rows)] = 0
            output = self._forward(module, X, dtype)
            counts = np.ones(len(X))
            if case.loss == "token_labels":
                y = np.where(rng.rand(*output.shape[:2]) < 0.5, -100, rng.randint(3))
                y[-1, -1] = rng.randint(3)
                scores, counts = output.transpose(1, 2), (y != -100).sum(1)
                by_row = F.cross_entropy(scores, torch.tensor(y), reduction="none").sum(1)
            elif case.loss == "cross_entropy":
                y = rng.randint(3, size=len(X), dtype=np.int64)
                by_row = F.cross_entropy(output, torch.tensor(y), reduction="none")
            else:
                y = rng.normal(size=output.shape).astype(np.float32)
                by_row = (output - torch.tensor(y)).square().mean((1, 2))
            weight = rng.uniform(0.5, 2, len(X)) if case.weighted else np.ones(len(X))
            loss = (by_row * torch.tensor(weight / (weight @ counts))).sum()
            grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
            flat = torch.cat([grad.reshape(-1) for grad in grads])
            flat[self._frozen] = 0
            velocity = velocity * MOMENTUM + flat
            moved = parameters_to_vector(parameters).detach() - RATE * velocity
            torch.nn.utils.vector_to_parameters(moved.clone(), parameters)
            results.append((loss.item(), self._change(moved.numpy())))
            self.batches.append((X, y, weight if case.weighted else None))
        X = rng.normal(size=(*self._shapes[-1], case.width)).astype(np.float32)
        self.batches.append(X)
        return [*results, (self._forward(module.eval(), X, dtype).detach().numpy(),)]


def _run(trainer, reference):
    """Each step's result, then a prediction. A step that diverges is the last, and is NaN."""
    results = []
    for batch in reference.batches[:-1]:
        try:
            loss = trainer.step(*batch)
        except DivergenceError:
            return [*results, (np.nan,)]
        results.append((loss, reference.change(trainer.get_parameters())))
    return [*results, (trainer.predict(reference.batches[-1]),)]


def _agree(found, wanted, rounded):
    """Whether both runs overflow at the same step or never, and are close until then."""
    for ours, exact, single in zip(found, wanted, rounded, strict=False):
        overflows = [not np.isfinite(_flat(each)).all() for each in (ours, single)]
        if any(overflows):
            return all(overflows)
        if not all(_is_close(*each) for each in zip(ours, exact, single, strict=True)):
            return False
    return True


def _is_close(ours, exact, single):
    tolerance = 1e-6 + 2e-4 * np.abs(exact).max() + 30 * np.abs(single - exact).max()
    return np.shape(ours) == np.shape(exact) and np.abs(ours - exact).max() <= tolerance


def outcome(case, targets=TARGETS):
    """One of "passed", "skipped" for a fault of the exporter, or the error."""
    try:
        check(case, targets)
    except ExporterError:
        return "skipped"
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:300]
    return "passed"


def shrunk(case, fails):
    """A case that still fails, and from which nothing more can be taken."""
    while simpler := next(filter(fails, case.simpler()), None):
        case = simpler
    return case


def complaint(counts):
    """Why a run fails, from the counts of each (exporter, outcome)."""
    for exporter in {exporter for exporter, _ in counts}:
        passed, skipped, failed = (counts[exporter, x] for x in ("passed", "skipped", "failed"))
        if failed:
            return f"{failed} modules of the {exporter} exporter differ from torch."
        # Among a few seeds, one or two may be skipped by chance.
        if skipped > 2 + MAX_SKIPPED * (passed + skipped):
            return f"{skipped} modules of the {exporter} exporter were skipped, and {passed} ran."
    return None if any(result == "passed" for _, result in +counts) else "No module ran."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("stop", type=int, nargs="?", default=5000)
    arguments, counts = parser.parse_args(), Counter()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable()
    for seed in range(arguments.first, arguments.stop):
        case = Case.draw(seed)
        if (result := outcome(case)) not in ("passed", "skipped"):
            case = shrunk(case, lambda each: outcome(each) not in ("passed", "skipped"))
            print(f"{case}\n    {outcome(case)}", flush=True)
            result = "failed"
        counts[case.exporter, result] += 1
        if (seed + 1) % 250 == 0 or seed + 1 == arguments.stop:
            done = f"Seeds {arguments.first} to {seed} on {', '.join(TARGETS)}"
            print(f"{done}, {time.process_time():.0f} s: {dict(counts)}", flush=True)
    return complaint(counts)


if __name__ == "__main__":
    sys.exit(main())
