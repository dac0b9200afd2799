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

import numpy as np
import onnxruntime
import torch
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

from ortdata import DivergenceError, Trainer, optim
from tests.differential.blocks import BLOCKS, WIDTHS, Chain
from tests.exported.torch_oracle import export, with_distinct_weights

TARGETS = ("standard", "native")
RATE, MOMENTUM = 0.05, 0.5
# The dynamo exporter takes as long as ten whole seeds of the other.
DYNAMO_EVERY = 25
EXAMPLE = (2, 5)


class ExporterError(Exception):
    """torch cannot export the module, or writes a file that computes something else."""


@dataclass(frozen=True)
class Case:
    seed: int
    blocks: tuple
    # The (rows, steps) of each batch. The last is predicted, and the others trained on.
    batches: tuple
    exporter: str = "torchscript"
    width: int = 4
    loss: str = "squared_error"
    fixed_shape: bool = False
    training_mode: bool = False
    partly_frozen: bool = False
    weighted: bool = False

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        blocks = [(rng.choice(list(BLOCKS)), rng.randrange(999)) for _ in range(rng.randint(2, 5))]
        steps, exporter = rng.sample(range(2, 10), 3), "torchscript"
        if seed % DYNAMO_EVERY == 0:
            exporter = "dynamo"
        rows = rng.sample([1, rng.randint(2, 5)], 2)
        batches = [(n, steps[0]) for n in rows[: rng.randint(1, 2)]]
        batches += [(rng.randint(2, 4), steps[1]), (1, steps[2]), (rng.randint(1, 3), steps[1])]
        return cls(
            seed,
            tuple(blocks),
            tuple(batches),
            exporter,
            width=rng.choice(WIDTHS),
            loss=rng.choice(["squared_error", "cross_entropy"]),
            fixed_shape=rng.random() < (0.4 if exporter == "dynamo" else 0.1),
            training_mode=exporter == "torchscript" and rng.random() < 0.4,
            partly_frozen=rng.random() < 0.2,
            weighted=rng.random() < 0.2,
        )

    def module(self, dtype=torch.float32):
        torch.manual_seed(self.seed)
        chain = Chain(self.width, self.blocks, pooled=self.loss == "cross_entropy")
        return with_distinct_weights(chain).train(self.training_mode).to(dtype)

    def simpler(self):
        for at in range(len(self.blocks)):
            yield replace(self, blocks=self.blocks[:at] + self.blocks[at + 1 :])
        for at in range(len(self.batches) - 1):
            yield replace(self, batches=self.batches[:at] + self.batches[at + 1 :])
        for option in ("fixed_shape", "training_mode", "partly_frozen", "weighted"):
            if getattr(self, option):
                yield replace(self, **{option: False})


def check(case, targets=TARGETS):
    """Raise if training on any target differs from torch's."""
    module = case.module()
    start = parameters_to_vector(module.parameters()).detach().numpy().copy()
    model = _exported(case, module)
    try:
        wanted = None
        for target in targets:
            trainer = _trainer(case, model, target)
            places = _places(trainer, start)
            if wanted is None:
                reference = _Reference(case, module, trainer, places)
                wanted = reference.run(torch.float64)
            try:
                found = _run(trainer, reference.batches, places, start)
            except DivergenceError:
                if all(np.isfinite(x).all() for x in reference.run(torch.float32)):
                    raise
                continue
            if not _agree(found, wanted, wanted):
                # Only an ill-conditioned module differs as much between torch's own precisions.
                rounded = reference.run(torch.float32)
                assert _agree(found, wanted, rounded), f"{target} differs from torch"
    except Exception:
        _check_file(case, model)
        raise


def _exported(case, module):
    example = torch.randn(*EXAMPLE, case.width)
    try:
        return export(module, example, case.exporter, free=() if case.fixed_shape else (0, 1))
    except Exception as error:
        raise ExporterError(str(error)[:200]) from error


def _check_file(case, model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    for shape in [EXAMPLE] if case.fixed_shape else case.batches:
        X = torch.randn(*shape, case.width)
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), options)
            (found,) = session.run(None, {session.get_inputs()[0].name: X.numpy()})
            np.testing.assert_allclose(found, case.module()(X).detach(), rtol=1e-3, atol=1e-4)
        except Exception as error:
            raise ExporterError(str(error)[:200]) from error


def _trainer(case, model, target):
    settings = {"threads": 1, "kernels": target}
    if case.partly_frozen:
        names = Trainer(model).trainable
        settings["trainable"] = random.Random(case.seed).sample(names, (len(names) + 1) // 2)
    return Trainer(model, case.loss, optim.SGD(RATE, MOMENTUM), **settings)


def _places(trainer, start):
    """Where each element of each parameter lies among torch's, whatever layout it was given."""
    order, places = start.argsort(), {}
    for name, weight in trainer.get_parameters().items():
        places[name] = order[np.searchsorted(start[order], weight).clip(max=len(start) - 1)]
        assert np.array_equal(start[places[name]], weight), f"{name} is not torch's parameter"
    everywhere = np.concatenate([at.ravel() for at in places.values()])
    assert len(set(everywhere)) == len(everywhere), "a parameter has become several"
    return places


def _shapes(case, trainer):
    if not case.fixed_shape:
        return case.batches
    rows = trainer.to_onnx().graph.input[0].type.tensor_type.shape.dim[0].dim_value
    return [(rows or n, EXAMPLE[1]) for n, _ in case.batches]


class _Reference:
    """The same run in torch."""

    def __init__(self, case, exported, trainer, places):
        self._case, self._shapes, trainable = case, _shapes(case, trainer), trainer.trainable
        # Exporting in training mode advances the running statistics.
        self._state = exported.state_dict()
        # A parameter that the trainer has overlooked moves here, and so shows.
        self._frozen = [i for name, at in places.items() if name not in trainable for i in at.flat]

    def run(self, dtype):
        case, rng = self._case, np.random.RandomState(self._case.seed)
        module = case.module(dtype)
        module.load_state_dict(self._state)
        parameters, velocity, results, self.batches = list(module.parameters()), 0, [], []
        start = parameters_to_vector(parameters).detach()
        for shape in self._shapes[:-1]:
            X = rng.normal(size=(*shape, case.width)).astype(np.float32)
            output = module(torch.tensor(X, dtype=dtype))
            if case.loss == "cross_entropy":
                y = rng.randint(3, size=len(X))
                by_row = F.cross_entropy(output, torch.tensor(y), reduction="none")
            else:
                y = rng.normal(size=output.shape).astype(np.float32)
                by_row = (output - torch.tensor(y)).square().mean((1, 2))
            weight = rng.uniform(0.5, 2, len(X)) if case.weighted else np.ones(len(X))
            loss = (by_row * torch.tensor(weight / weight.sum())).sum()
            grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
            flat = torch.cat([grad.reshape(-1) for grad in grads])
            flat[self._frozen] = 0
            velocity = velocity * MOMENTUM + flat
            moved = parameters_to_vector(parameters).detach() - RATE * velocity
            torch.nn.utils.vector_to_parameters(moved.clone(), parameters)
            results += [loss.item(), (moved - start).numpy()]
            self.batches.append((X, y, weight if case.weighted else None))
        X = rng.normal(size=(*self._shapes[-1], case.width)).astype(np.float32)
        self.batches.append(X)
        return [*results, module.eval()(torch.tensor(X, dtype=dtype)).detach().numpy()]


def _run(trainer, batches, places, start):
    """Each step's loss and change of the weights since the start, then a prediction."""
    results = []
    for batch in batches[:-1]:
        loss, current = trainer.step(*batch), start.copy()
        for name, weight in trainer.get_parameters().items():
            current[places[name]] = weight
        results += [loss, current - start]
    return [*results, trainer.predict(batches[-1])]


def _agree(found, wanted, rounded):
    return all(_is_close(*each) for each in zip(found, wanted, rounded, strict=True))


def _is_close(ours, exact, single):
    if np.shape(ours) != np.shape(exact):
        return False
    # A run that has diverged past float32's range in torch must do so here too.
    if not np.isfinite(single).all():
        return not np.isfinite(ours).all()
    tolerance = 1e-6 + 2e-4 * np.abs(exact).max() + 30 * np.abs(single - exact).max()
    return np.abs(ours - exact).max() <= tolerance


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
        counts[f"{case.exporter} {result}"] += 1
        if (seed + 1) % 250 == 0 or seed + 1 == arguments.stop:
            done = f"Seeds {arguments.first} to {seed} on {', '.join(TARGETS)}"
            print(f"{done}, {time.process_time():.0f} s: {dict(counts)}", flush=True)
    return any(key.endswith("failed") for key in counts)


if __name__ == "__main__":
    sys.exit(main())
