import numpy as np
import pytest
from scipy import stats

from tests.autodiff.rules.running import Traced

DROPOUT = "y = Dropout(x, ratio, on)"
ONES = np.ones((256, 256), np.float32)


def dropout(x=ONES, nodes=DROPOUT, ratio=0.5, on=True, **options):
    return Traced(nodes, x=x, ratio=ratio, on=on, **options)


def assert_fair(signs):
    """Independent signs sum to within 4.5 deviations of zero, but for 7 times in a million."""
    assert abs(signs.sum()) < 4.5 * np.sqrt(signs.size)


@pytest.mark.parametrize("shape", [(40000,), (200, 200), (1, 200, 200), (4, 4, 50, 50)])
@pytest.mark.parametrize("ratio", [0.1, 0.9])
def test_drops_the_ratio_and_scales_the_rest(shape, ratio):
    x = np.random.RandomState(0).uniform(1, 2, shape).astype(np.float32)
    traced = dropout(x, ratio=ratio)
    y = traced.value()
    assert stats.binomtest(int((y == 0).sum()), y.size, ratio).pvalue > 1e-4
    np.testing.assert_allclose(y[y != 0], x[y != 0] / (1 - ratio), rtol=1e-5)
    np.testing.assert_allclose(traced.gradients(x)[0], y, rtol=1e-6)


def test_the_mask_is_the_same_in_every_graph_and_release():
    wanted = "111100110100101000011010"
    for options in [{}, {"dynamic_shapes": True}, {"threads": 2, "on": np.array(True)}]:
        mask = dropout(np.ones((2, 3, 4), np.float32), seed=7, **options).value(2**52 + 5) != 0
        assert "".join(map(str, mask.ravel().astype(int))) == wanted


def test_steps_nodes_and_seeds_are_uncorrelated():
    traced = dropout()
    masks = [traced.value(counter) for counter in [0, 1, 2, 3, 2**32, 2**32 + 1, 2**53 - 1]]
    masks += [dropout(seed=seed).value() for seed in (1, 2, 2**32)]
    masks += [dropout(nodes="z = Abs(x) y = Dropout(z, ratio, on)", seed=s).value() for s in (0, 1)]
    for index, mask in enumerate(masks):
        for other in masks[:index]:
            assert_fair((mask - 1) * (other - 1))


def test_rows_and_columns_leave_no_pattern():
    signs = dropout().value() - 1
    pairs = np.triu_indices(256, 1)
    for matrix in (signs, signs.T):
        assert_fair(matrix[1:] * matrix[:-1])
        assert 0.85 < matrix.sum(1).std() / 16 < 1.15
        # A mask of low rank would have rows far more alike than chance makes them.
        assert 0.97 < (matrix @ matrix.T)[pairs].std() / 16 < 1.03
    assert_fair(signs[1:, 1:] * signs[:-1, 1:] * signs[1:, :-1] * signs[:-1, :-1])


def test_each_element_is_dropped_as_often_over_the_steps():
    traced = dropout(np.ones((16, 16), np.float32))
    signs = np.stack([traced.value(counter) - 1 for counter in range(1024)])
    assert 0.85 < signs.sum(0).std() / 32 < 1.15
    assert_fair(signs[1:] * signs[:-1])


@pytest.mark.parametrize("options", [{"training": False}, {"on": False}, {"on": np.array(False)}])
def test_is_the_identity_outside_training(options):
    np.testing.assert_array_equal(dropout(**options).value(), ONES)


def test_a_ratio_of_one_drops_everything():
    np.testing.assert_array_equal(dropout(ratio=1.0).value(), 0)
