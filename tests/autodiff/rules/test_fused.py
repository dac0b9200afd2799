"""The options of fused operators that only the runtime's later releases get right on the CPU."""

from functools import partial

import numpy as np
import pytest

from ortdata import Trainer
from ortdata._autodiff import LOWERINGS
from ortdata._onnx.importer.attributes import _CONTRIB
from tests.autodiff.rules.cases_fused_attention import (
    KEYS,
    LATER,
    MASK,
    PROMPT,
    QKV,
    TURNS,
    X,
    contrib,
    grouped,
    multi_head,
    small,
)
from tests.autodiff.rules.harness import check
from tests.importer.files import normal, parse, run

pytestmark = pytest.mark.stock_only
causal = partial(contrib, "CausalConvWithState", X, outputs=2, free=[(0, 2)])
CASES = [
    multi_head(X, KEYS, small(2, 5, 6), small(22), np.int32([4, 2])),
    multi_head(X, X, X, None, MASK, small(1, 2, 3, 3), free=[]),
    *(multi_head(small(2, n, 8), X, X, unidirectional=1) for n in (1, 2, 4)),
    multi_head(
        X, KEYS, KEYS, None, None, None, *[small(2, 2, 4, 4)] * 2, unidirectional=1, outputs=3
    ),
    grouped(small(1, 3, 128), None, None, *LATER, *TURNS, do_rotary=1),
    contrib("SkipSimplifiedLayerNormalization", X, X, small(8), small(8)),
    grouped(*QKV, *PROMPT, local_window_size=2),
    grouped(*QKV, *PROMPT, softcap=0.5),
    causal(small(3, 1, 4), small(3), activation="silu"),
    causal(small(3, 1, 2), None, small(2, 3, 2), dilation=2, free=[(0, 2), (), (), (0,)]),
    grouped(*QKV, *PROMPT, smooth_softmax=1),
    grouped(*QKV, *PROMPT, causal=0),
    grouped(*QKV, *PROMPT, *TURNS, [[0, 1, 2]] * 2, small(1, 4, 3, 3), small(4), do_rotary=1),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradient_equals_finite_differences(case):
    check(case, dynamic_shapes=False)
    check(case, dynamic_shapes=True)


def grouped_model(settings=""):
    ports = """(float[N, T, 128] X, float[N, 2, P, 16] past_key, float[N, 2, P, 16] past_value,
        int32[N] last, int32 total) => (float[N, T, 64] Y)"""
    body = f"""Z = Mul(X, gain) Y, k, v = com.microsoft.GroupQueryAttention<
        num_heads = 4, kv_num_heads = 2, do_rotary = 1 {settings}>(
        Z, "", "", past_key, past_value, last, total, cos, sin)"""
    return parse(body, ports, gain=(128,), cos=np.float32(TURNS[0]), sin=np.float32(TURNS[1]))


@pytest.mark.parametrize(("length", "cached", "totals"), [(4, 0, [4, 2]), (1, 5, [6, 3])])
def test_rows_of_different_lengths_give_the_runtimes_values(length, cached, totals):
    X = {"X": normal(2, length, 128), "last": np.int32(totals) - 1}
    X |= {"past_key": normal(2, 2, cached, 16), "past_value": normal(2, 2, cached, 16, seed=1)}
    X["total"] = np.array(max(totals), np.int32)
    trainer, is_real = Trainer(grouped_model()), np.arange(length) < np.c_[totals]
    assert trainer.trainable == ["gain"]
    expected = run(grouped_model(), X)[0]
    np.testing.assert_allclose(trainer.predict(X)[is_real], expected[is_real], atol=1e-5)


def test_a_sliding_cache_may_be_empty_and_is_otherwise_named():
    X, window = {"X": normal(2, 5, 128), "last": [4, 4], "total": 5}, ", local_window_size = 2"
    trainer = Trainer(grouped_model(window + ", sliding_window_cache = 1"))
    np.testing.assert_array_equal(trainer.predict(X), Trainer(grouped_model(window)).predict(X))
    with pytest.raises(NotImplementedError, match="uses sliding_window_cache"):
        trainer.predict(X | dict.fromkeys(["past_key", "past_value"], normal(2, 2, 2, 16)))


@pytest.mark.parametrize(
    ("node", "named"),
    [
        ("Gelu<mystery = 0>(Z)", "mystery=0"),
        ("Gelu(Z, W)", "its input 'W'"),
        ("Attention<num_heads = 1, do_rotary = 1>(Z, W)", "do_rotary=1"),
        ('CausalConvWithState<activation = "relu">(Z, W)', "activation='relu'"),
    ],
)
def test_an_option_that_a_lowering_does_not_know_is_refused(node, named):
    with pytest.raises(NotImplementedError, match=f"uses {named}"):
        Trainer(parse(f"Z = Mul(X, W) Y = com.microsoft.{node}", W=(3,)))


def test_each_contrib_lowering_states_what_it_knows():
    assert {op for domain, op in LOWERINGS if domain.startswith("com.")} <= set(_CONTRIB)
