"""Attention operators that take each row's length, in graphs that sum those from a mask."""

import numpy as np
import pytest
import torch

from ortdata import Trainer, losses
from tests.importer.files import normal, parse

MASKS = {
    "right": [[1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 1, 0]],
    "left": [[0, 0, 0, 1, 1, 1], [0, 1, 1, 1, 1, 1]],
    "holes": [[0, 1, 0, 0, 1, 1], [1, 1, 0, 1, 1, 1]],
}
ROTATE = "com.microsoft.RotaryEmbedding"


def as_genai_writes(decoder, rotary, window):
    """Its one layer, with the subgraph for the mask that onnxruntime-genai's builder makes."""
    turned = f"q = {ROTATE}(q0, positions, cos, sin) k = {ROTATE}(k0, positions, cos, sin)"
    inside = rotary == "inside"
    body = f"""
        count = ReduceSum<keepdims = 0>(attention_mask, ones) last = Sub(count, ones)
        seqlens_k = Cast<to = 6>(last) shape = Shape(attention_mask) length = Gather(shape, one)
        total = Cast<to = 6>(length) x = Gather(embed, input_ids)
        h = SimplifiedLayerNormalization<epsilon = 1e-6>(x, unit)
        q0 = MatMul(h, Q) k0 = MatMul(h, K) v = MatMul(h, V)
        {"q = Identity(q0) k = Identity(k0)" if inside else turned}
        a, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1,
            do_rotary = {int(inside)}, local_window_size = {window or -1}>(
            q, k, v, "", "", seqlens_k, total {", cos, sin" * inside})
        o = MatMul(a, O) r = Add(x, o) n = SimplifiedLayerNormalization<epsilon = 1e-6>(r, unit)
        logits = MatMul(n, head)"""
    names = ["input_ids", "attention_mask", *["positions"] * (not inside)]
    ports = f"({', '.join(f'int64[N, T] {name}' for name in names)}) => (float[N, T, 11] logits)"
    attention = decoder.model.layers[0].self_attn
    weights = {x.upper(): getattr(attention, f"{x}_proj").weight.T for x in "qkvo"}
    weights |= {"embed": decoder.model.embed_tokens.weight, "head": decoder.lm_head.weight.T}
    angles = torch.arange(8)[:, None] * decoder.model.rotary_emb.inv_freq
    weights |= {"cos": angles.cos(), "sin": angles.sin(), "unit": torch.ones(32)}
    return parse(
        body, ports, ones=[1], one=1, **{n: x.detach().numpy() for n, x in weights.items()}
    )


@pytest.mark.stock_only
@pytest.mark.parametrize(("rotary", "window"), [("inside", None), ("outside", None), ("inside", 2)])
def test_any_padding_gives_what_transformers_gives_for_right_padding(rotary, window):
    from transformers import MistralConfig, MistralForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 4, "num_hidden_layers": 1, "vocab_size": 11}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": window}
    decoder = MistralForCausalLM(MistralConfig(**sizes, **heads, initializer_range=0.3)).eval()
    decoder.model.layers[0].mlp.down_proj.weight.data.zero_()
    ids, labels = torch.randint(11, (2, 2, 6))
    right = torch.tensor(MASKS["right"]) == 1
    wanted = torch.nn.functional.cross_entropy(decoder(ids, right).logits[right], labels[right])
    (grad,) = torch.autograd.grad(wanted, decoder.model.layers[0].self_attn.k_proj.weight)

    loss = losses.CrossEntropy(ignore_index=-100)
    trainer = Trainer(as_genai_writes(decoder, rotary, window), loss, trainable=["K"], threads=1)
    # Later rows are more, so that the graph with dynamic dimensions is tried too.
    for copies, mask in enumerate(map(np.array, [*MASKS.values()] * 2), 1):
        X, y = {"input_ids": np.full((2, 6), 7), "attention_mask": mask}, np.full((2, 6), -100)
        X["input_ids"][mask == 1], y[mask == 1] = ids[right], labels[right]
        if rotary == "outside":
            X["positions"] = (mask.cumsum(1) - 1).clip(0)
        X, y = {name: np.tile(x, (copies, 1)) for name, x in X.items()}, np.tile(y, (copies, 1))
        found, grads = trainer.gradients(X, y)
        assert found == pytest.approx(wanted.item(), rel=1e-5)
        np.testing.assert_allclose(grads["K"], grad.T, atol=1e-5)


def test_an_encoders_summed_mask_hides_what_the_mask_hides():
    def predicted(given):
        body = f"""ends = ReduceSum<keepdims = 0>(mask, ones)
            Y = com.microsoft.Attention<num_heads = 2>(X, W, B, {given})"""
        ports = "(float[N, T, 4] X, int32[N, T] mask) => (float[N, T, 4] Y)"
        trainer = Trainer(parse(body, ports, ones=[1], W=(4, 12), B=(12,)))
        return trainer.predict({"X": normal(2, 6, 4), "mask": np.int32(MASKS["holes"])})

    np.testing.assert_allclose(predicted("ends"), predicted("mask"), atol=1e-6)


def test_a_mask_that_numbers_packed_texts_is_refused():
    body = """count = ReduceSum<keepdims = 0>(mask, ones) last = Sub(count, ones) Z = Mul(X, W)
        Y, k, v = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
            Z, Z, Z, "", "", last, total)"""
    ports = "(float[N, 4, 8] X, int64[N, 4] mask) => (float[N, 4, 8] Y)"
    trainer = Trainer(parse(body, ports, W=(8,), ones=[1], total=np.int32(4)))
    X = {"X": normal(1, 4, 8), "mask": np.array([[1, 1, 2, 2]])}
    for run in (lambda: trainer.step(X, X["X"]), lambda: trainer.predict(X)):
        with pytest.raises(ValueError, match="mask of 0 and 1"):
            run()
