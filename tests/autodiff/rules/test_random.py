import pickle

import numpy as np
import pytest
from scipy import special, stats

from ortdata import Trainer, optim
from tests.autodiff.rules.running import Traced
from tests.importer.files import normal, parse

ZEROS = np.zeros((200, 100), np.float32)
DISTRIBUTIONS = {
    "RandomNormalLike<mean = 1.0, scale = 3.0>(x)": stats.norm(1, 3),
    "RandomNormal<shape = [200, 100]>()": stats.norm(),
    "RandomUniformLike<low = -1.0, high = 3.0>(x)": stats.uniform(-1, 4),
    "RandomUniform<shape = [200, 100]>()": stats.uniform(),
}
OPERATORS = {"Bernoulli", "Multinomial", *(each.partition("<")[0] for each in DISTRIBUTIONS)}


@pytest.mark.parametrize("node", DISTRIBUTIONS)
def test_samples_have_their_distribution_and_are_independent(node):
    nodes = f"r = {node} y = Add(x, r)"
    traced = Traced(nodes, x=ZEROS)
    y = traced.value()
    assert stats.kstest(y.ravel(), DISTRIBUTIONS[node].cdf).pvalue > 1e-4
    np.testing.assert_array_equal(Traced(nodes, x=ZEROS, dynamic_shapes=True).value(), y)
    second_node = Traced(f"first = {node} {nodes}", x=ZEROS).value()
    others = traced.value(1), Traced(nodes, x=ZEROS, seed=1).value(), second_node
    for other in (*others, np.roll(y, 1), np.roll(y, 1, 0)):
        assert stats.pearsonr(y.ravel(), other.ravel()).pvalue > 1e-4
    np.testing.assert_array_equal(traced.gradients(ZEROS + 1)[0], 1)


def test_bernoulli_has_its_probabilities():
    y = Traced("y = Bernoulli(x)", x=np.tile(np.float32([0, 0.2, 1]), (9000, 1))).value()
    assert (y[:, 0].max(), y[:, 2].min()) == (0, 1)
    assert stats.binomtest(int(y[:, 1].sum()), len(y), 0.2).pvalue > 1e-4


def test_multinomial_has_the_softmax_of_its_logits():
    logits = np.float32([[0, 1, 2], [3, 0, 1]])
    y = Traced("k = Multinomial<sample_size = 9000>(x) y = Cast<to = 1>(k)", x=logits).value()
    for row, p in zip(y.astype(int), special.softmax(np.float64(logits), 1), strict=True):
        assert stats.chisquare(np.bincount(row), p * 9000).pvalue > 1e-4


NOISE = "r = RandomNormalLike(h) n = Mul(r, s) o = Add(h, n)"
IN_LOOP = f"""all = Loop(two, "") <body = cell (int64 i, bool go) => (bool on, float[N, 3] o) {{
    on = Identity(go) {NOISE} }}> Y = ReduceSum<keepdims = 0>(all, first)"""


@pytest.mark.parametrize("kernels", ["standard", "native"])
@pytest.mark.parametrize("ending", [f"{NOISE} Y = Identity(o)", IN_LOOP], ids=["plain", "loop"])
def test_a_noisy_model_trains_and_resumes_exactly(ending, kernels):
    model = parse(f"h = MatMul(X, W) {ending}", W=(3, 3), s=(3,), two=2, first=[0])
    options = {"trainable": ["W", "s"], "seed": 0, "threads": 1, "kernels": kernels}
    trainer, X = Trainer(model, optimizer=optim.SGD(0.2), **options), normal(64, 3)
    assert not np.array_equal(trainer.predict(X), trainer.predict(X))
    first = trainer.step(X, X)
    copy = pickle.loads(pickle.dumps(trainer))
    losses = [trainer.step(X, X) for _ in range(80)]
    assert losses == [copy.step(X, X) for _ in range(80)]
    # Only a right gradient for the noise's scale takes that to zero.
    assert losses[-1] < 1e-4 * first
