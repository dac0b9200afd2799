from functools import partial

import numpy as np

from tests.autodiff.rules.harness import case, floats

attention = partial(case, "Attention", opset=23, free=[(0, 2)] * 3)
rotary = partial(case, "RotaryEmbedding", opset=23, free=[(0, 2)])

Q, K, V = floats(2, 2, 3, 4), floats(2, 2, 5, 4), floats(2, 2, 5, 3)
FLAT = floats(2, 3, 8), floats(2, 5, 4), floats(2, 5, 6)
PAST = floats(2, 2, 2, 4), floats(2, 2, 2, 3)
# The second query may attend to nothing.
MASK = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]], bool)
POSITIONS = [[0, 1, 2], [4, 2, 2]]

CASES = [
    attention(Q, K, V),
    attention(Q, K, V, is_causal=1, scale=0.3),
    attention(Q, K, V, MASK),
    attention(Q, K, V, np.where(MASK, 0.5, -np.inf), is_causal=1),
    attention(Q, K, V, floats(2, 1, 3, 5), softcap=2.0),
    attention(floats(2, 4, 3, 4), K, V),
    attention(*FLAT, q_num_heads=4, kv_num_heads=2, free=[(0, 1)] * 3),
    attention(Q, K, V, None, *PAST, outputs=3, is_causal=1),
    *(
        attention(Q, K, V, floats(3, 7), *PAST, outputs=4, softcap=2.0, qk_matmul_output_mode=mode)
        for mode in [1, 2, 3]
    ),
    attention(Q, K, V, floats(3, 7), *PAST, outputs=4),
    attention(Q, K, V, MASK[:, :4], None, None, [4, 3], opset=24, is_causal=1),
    attention(Q, K, V, opset=25, left_window_size=1, right_window_size=0),
    rotary(Q, floats(2, 3, 2), floats(2, 3, 2)),
    rotary(Q, floats(5, 2), floats(5, 2), POSITIONS, interleaved=1),
    rotary(floats(2, 2, 3, 6), floats(5, 2), floats(5, 2), POSITIONS, rotary_embedding_dim=4),
    rotary(floats(2, 3, 8), floats(5, 2), floats(5, 2), POSITIONS, num_heads=2, free=[(0, 1)]),
]
