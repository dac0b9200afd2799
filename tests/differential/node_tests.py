"""The installed onnx package's node tests, made trainable: their float inputs become weights.

`python -m tests.differential.node_tests` lists every test that is not right. Any
arguments are patterns for the names to run.
"""

import re
import sys
import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from ortdata import Trainer
from ortdata._onnx.importer import import_model
from ortdata._onnx.tracing import learnable_weights

FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)
STEPS = (1e-3, -1e-3, 1e-4, -1e-4, 1e-2, -1e-2)
RIGHT, REFUSED, WRONG, CRASHED = "right", "refused", "wrong", "crashed"
LEFT_OUT = (
    # The expected values hold numpy's random samples.
    "test_training_dropout",
    "test_bernoulli",
    # It divides by what a window overhangs the padding too, unlike the runtime and PyTorch.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
)
# The derivative is infinite at the test's own inputs.
STEEP = ("test_acosh_example", "test_mvn_zero_variance_expanded")
# Gradients pass straight through rounding, and a nudge changes how many elements are unique.
NO_DERIVATIVE = re.compile("quantize|test_unique")


@cache
def trainable_tests():
    """Those of tensors alone, with a float input and a float output that are finite."""
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases()
    return [t for t in tests if _weights(t) and _outputs(t) and not t.name.startswith(LEFT_OUT)]


def verdict(test, kernels="auto"):
    """What becomes of the test, and why. It is None where no gradient can reach a weight."""
    try:
        model = _as_trainable(test)
        reached = learnable_weights(import_model(model), "scaled")
        if not (names := [name for name in _weights(test) if name in reached]):
            return None, ""
        _check(test, Trainer(model, trainable=names, threads=1, kernels=kernels))
    except AssertionError as error:
        return WRONG, str(error)
    except (ValueError, NotImplementedError) as error:
        return REFUSED, str(error)
    except Exception as error:
        return CRASHED, repr(error)
    return RIGHT, ""


def _check(test, trainer):
    """The values against the test's, and the gradients against finite differences of them."""
    one, wanted = np.ones((1, 1)), _joined(_outputs(test).values())[None]
    tolerance = max(test.atol, 1e-5 * abs(wanted).max())
    if not _is_in_training_mode(test):
        np.testing.assert_allclose(trainer.predict(one), wanted, test.rtol, tolerance)
    loss, grads = trainer.gradients(one, wanted)
    assert loss <= np.mean((tolerance + test.rtol * abs(wanted)) ** 2), "training sees other values"
    is_finite = all(np.isfinite(grad).all() for grad in grads.values())
    assert is_finite or test.name.startswith(STEEP), "a gradient is not finite"
    rng, start = np.random.RandomState(0), trainer.get_parameters()
    start = {name: start[name] for name in trainer.trainable}
    # The inputs often lie on a kink, and any one nearby point may have another in reach.
    trials = (_has_its_derivative(trainer, start, wanted, step, rng) for step in STEPS)
    assert NO_DERIVATIVE.search(test.name) or any(trials), "a gradient is not the derivative"


def _has_its_derivative(trainer, start, wanted, step, rng):
    one, y = np.ones((1, 1)), wanted + rng.normal(size=wanted.shape) * (0.1 + wanted.std())
    sizes = {name: 0.1 + abs(x) for name, x in start.items()}
    away = {name: np.copysign(size, start[name]) * np.sign(step) for name, size in sizes.items()}
    point = {n: x + rng.uniform(0.01, 0.05, x.shape) * away[n] for n, x in start.items()}
    shift = {name: rng.uniform(-1, 1, size.shape) * size * step for name, size in sizes.items()}

    def at(sign):
        trainer.set_parameters({name: x + sign * shift[name] for name, x in point.items()})
        return trainer.gradients(one, y)

    (loss, grads), change = at(0), (at(1)[0] - at(-1)[0]) / 2
    terms = _joined(grads[name] * shift[name] for name in shift)
    return abs(terms.sum() - change) <= 0.02 * np.linalg.norm(terms) + 1e-7 * loss


def _arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for x in values]


def _inputs(test):
    ports = test.model.graph.input
    return {port.name: x for port, x in zip(ports, _arrays(test.data_sets[0][0]), strict=True)}


def _weights(test):
    if not all(port.type.HasField("tensor_type") for port in test.model.graph.input):
        return []
    inputs = _inputs(test)
    floats = [p.name for p in test.model.graph.input if p.type.tensor_type.elem_type in FLOATS]
    return [name for name in floats if inputs[name].size and np.isfinite(inputs[name]).all()]


def _is_in_training_mode(test):
    return test.name.endswith("training_mode")


def _outputs(test):
    pairs = zip(test.model.graph.output, _arrays(test.data_sets[0][1]), strict=True)
    # The running variance that follows is PyTorch's unbiased one, on purpose.
    pairs = list(pairs)[: 2 if _is_in_training_mode(test) else None]
    floats = {port.name: x for port, x in pairs if port.type.tensor_type.elem_type in FLOATS}
    return {name: x for name, x in floats.items() if x.size and np.isfinite(x).all()}


def _as_trainable(test):
    """One row, which holds all the outputs end to end, times an input X."""
    model = onnx.ModelProto.FromString(test.model.SerializeToString())
    graph, outputs = model.graph, _outputs(test)
    if not any(each.domain in ("", "ai.onnx") for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 21))
    constants = _inputs(test) | {"one_row": np.array([1, -1])}
    graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()
    )
    for name in outputs:
        graph.node.append(helper.make_node("Reshape", [name, "one_row"], [f"{name}.row"]))
        graph.node.append(helper.make_node("Cast", [f"{name}.row"], [f"{name}.wide"], to=11))
    graph.node.append(
        helper.make_node("Concat", [f"{n}.wide" for n in outputs], ["joined"], axis=1)
    )
    graph.node.append(helper.make_node("Mul", ["joined", "ones"], ["scaled"]))
    graph.value_info.extend(graph.output)
    del graph.input[:], graph.output[:]
    graph.input.append(helper.make_tensor_value_info("ones", TensorProto.DOUBLE, ["rows", 1]))
    graph.output.append(helper.make_tensor_value_info("scaled", TensorProto.DOUBLE, ["rows", None]))
    return model


def _joined(arrays):
    return np.concatenate([np.ravel(x).astype(np.float64) for x in arrays])


def main():
    counts = Counter()
    for test in (t for t in trainable_tests() if re.search("|".join(sys.argv[1:]), t.name)):
        result, reason = verdict(test)
        counts[result] += 1
        if result not in (RIGHT, None):
            print(result, test.name, " ".join(reason.split())[:200])
    print(dict(counts))


if __name__ == "__main__":
    main()
