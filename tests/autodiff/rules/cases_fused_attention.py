from functools import partial

import numpy as np

from tests.autodiff.rules.harness import case, floats

contrib = partial(case, domain="com.microsoft", opset=1, oracle="runtime")
small = partial(floats, low=-1.0, high=1.0)
X, KEYS = small(2, 3, 8), small(2, 5, 8)
MASK = np.int32([[1, 1, 0], [0, 1, 1]])
ANGLES = np.random.RandomState(0).normal(size=(9, 8))
TURNS = np.cos(ANGLES), np.sin(ANGLES)
NARROW = [table[:, :2] for table in TURNS]

attention = partial(contrib, "Attention", X, num_heads=2, free=[(1,)])
projection = small(8, 12), small(12)
multi_head = partial(contrib, "MultiHeadAttention", num_heads=2, free=[(1,)] * 3)
grouped = partial(
    contrib, "GroupQueryAttention", num_heads=4, kv_num_heads=2, outputs=3, free=[(0,)] * 3
)
QKV = small(2, 3, 64), small(2, 3, 32), small(2, 3, 32)
PROMPT = None, None, np.int32([2, 2]), np.int32(3)
LATER = small(1, 2, 2, 16), small(1, 2, 2, 16), np.int32([4]), np.int32(5)
rotary = partial(contrib, "RotaryEmbedding", free=[(0, 1)])

CASES = [
    attention(*projection),
    attention(*projection, MASK, None, small(2, 2, 3, 3), scale=0.3, free=[]),
    attention(*projection, np.int32([2, 3]), mask_filter_value=-3.0),
    attention(*projection, np.int32([2, 3, 0, 1])),
    attention(*projection, np.tile(MASK[:, None], (1, 3, 1)), free=[]),
    attention(small(8, 14), small(14), qkv_hidden_sizes=[4, 4, 6]),
    attention(*projection, None, small(2, 2, 2, 4, 2), unidirectional=1, outputs=2),
    multi_head(X, KEYS, small(2, 5, 6), small(22)),
    multi_head(X, small(2, 2, 5, 4), small(2, 2, 5, 4), free=[(1,), (2,), (2,)]),
    multi_head(X, X, X, None, None, None, *[small(2, 2, 4, 4)] * 2, unidirectional=1, outputs=3),
    grouped(*QKV, *PROMPT),
    grouped(small(2, 3, 128), None, None, *PROMPT, *TURNS, do_rotary=1, scale=0.2),
    grouped(*QKV, *PROMPT, *TURNS, do_rotary=1, rotary_interleaved=1, free=[]),
    rotary(X, [[0, 1, 2], [4, 2, 2]], *NARROW),
    rotary(small(2, 2, 3, 4), [3], *NARROW, interleaved=1, free=[(0, 2)]),
    rotary(small(2, 3, 12), [0], *NARROW, num_heads=2, rotary_embedding_dim=4),
]
