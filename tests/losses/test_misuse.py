"""InfoNCE's pairs and a decoder's labels: the right result, or a refusal that names the way out."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from ortdata import OrtDataLoader, Trainer, layers, losses, optim
from ortdata.data import Dataset

pytestmark = pytest.mark.filterwarnings("ignore")
WORDS = 12


class Sequences(nn.Module):
    def __init__(self, mixing, pools=False):
        super().__init__()
        torch.manual_seed(0)
        self.mixing, self.pools = mixing, pools
        self.embedding, self.out = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)
        self.gru = nn.GRU(8, 8, batch_first=True)

    def forward(self, ids):
        h = self.embedding(ids)
        if self.mixing == "recurrent":
            h = self.gru(h)[0]
        elif self.mixing:
            scores, at = h @ h.transpose(1, 2) / 8, torch.arange(ids.shape[1])
            if self.mixing == "causal":
                scores = scores.masked_fill(at[:, None] < at, -1e9)
            h = h + scores.softmax(-1) @ h
        return self.out(h.mean(1) if self.pools else h)


def exported(module, length=None):
    file, free = io.BytesIO(), {0: "rows"} | ({} if length else {1: "tokens"})
    ids = torch.zeros(2, length or 5, dtype=torch.int64)
    torch.onnx.export(
        module, (ids,), file, input_names=["ids"], dynamic_axes={"ids": free}, dynamo=False
    )
    return file.getvalue()


def tokens(*shape):
    return np.random.default_rng(0).integers(0, WORDS, shape)


def masked(ids):
    """Labels as transformers takes them, with a prompt and padding that do not count."""
    labels = ids.copy()
    labels[1::2, :2], labels[::3, -2:] = -100, -100
    return labels


@pytest.mark.parametrize("weighted", [False, True])
def test_next_token_is_torchs_loss_on_shifted_labels(weighted):
    module, ids = Sequences("causal"), tokens(6, 7)
    labels, weights = masked(ids), np.arange(1.0, 7.0) if weighted else None
    logits, following = module(torch.tensor(ids))[:, :-1], torch.tensor(labels[:, 1:])
    each = functional.cross_entropy(logits.transpose(1, 2), following, reduction="none")
    shares = (following != -100) * (torch.tensor(weights)[:, None] if weighted else 1)
    (wanted := (each * shares).sum() / shares.sum()).backward()

    trainer = Trainer(exported(module), "next_token", optim.SGD(0.0))
    loss, gradients = trainer.gradients(ids, labels, weights)
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    np.testing.assert_allclose(gradients["out.bias"], module.out.bias.grad, atol=1e-6)
    loader = OrtDataLoader(ids, labels, weights, batch_size=2)
    assert trainer.evaluate(loader) == pytest.approx(loss, rel=1e-5)
    for accumulate in (1, 2):
        assert trainer.fit(loader, accumulate=accumulate)["loss"] == pytest.approx([loss], rel=1e-5)
    right = ((logits.argmax(-1) == following) * shares).sum() / shares.sum()
    assert trainer.score(loader, ["accuracy"]) == pytest.approx({"accuracy": right.item()})


def test_next_token_takes_new_lengths_and_survives_a_checkpoint(tmp_path):
    module = Sequences("causal")
    Trainer(exported(module), losses.NextToken(0), optim.SGD(0.0)).save(tmp_path / "a.ckpt")
    trainer = Trainer.load(tmp_path / "a.ckpt")
    for length in range(2, 8):
        ids = torch.tensor(tokens(3, length))
        logits = module(ids)[:, :-1].transpose(1, 2)
        wanted = functional.cross_entropy(logits, ids[:, 1:], ignore_index=0)
        assert trainer.step(ids.numpy(), ids.numpy()) == pytest.approx(wanted.item(), rel=1e-5)


@pytest.mark.parametrize("mixing", ["causal", "recurrent"])
@pytest.mark.parametrize("loss", ["cross_entropy", losses.CrossEntropy(ignore_index=-100)])
@pytest.mark.parametrize("labelled", [np.copy, masked])
def test_a_decoder_is_not_taught_to_copy(mixing, loss, labelled):
    trainer, ids = Trainer(exported(Sequences(mixing)), loss), tokens(6, 7)
    with pytest.raises(ValueError, match="next_token"):
        trainer.step(ids, labelled(ids))
    with pytest.raises(ValueError, match="next_token"):
        trainer.fit(OrtDataLoader(ids, labelled(ids), batch_size=2))
    assert trainer.steps == 0
    assert trainer.step(ids[:, :-1], ids[:, 1:]) > 0


@pytest.mark.parametrize("mixing", ["both ways", None])
def test_an_autoencoder_may_be_taught_its_input(mixing):
    module, ids = Sequences(mixing), torch.tensor(tokens(6, 7))
    wanted = functional.cross_entropy(module(ids).transpose(1, 2), ids).item()
    trainer = Trainer(exported(module), "cross_entropy")
    assert trainer.step(ids.numpy(), ids.numpy()) == pytest.approx(wanted, rel=1e-5)


def test_labels_are_not_shifted_twice():
    trainer, ids = Trainer(exported(Sequences("causal")), "next_token"), tokens(6, 7)
    with pytest.raises(ValueError, match="already 'ids' moved on by one token"):
        trainer.step(ids[:, :-1], ids[:, 1:])


@pytest.mark.parametrize("items", [2, 3])
def test_a_row_holds_a_query_its_passage_and_hard_negatives(items):
    module = Sequences("both ways", pools=True)
    trainer = Trainer(exported(module), "info_nce")
    for rows, length in [(4, 5), (3, 6), (5, 4)]:
        module.zero_grad()
        ids = tokens(rows, items, length)
        first, *others = (functional.normalize(module(x)) for x in torch.tensor(ids).unbind(1))
        scores = first @ torch.cat(others).T / 0.05
        (wanted := functional.cross_entropy(scores, torch.arange(rows))).backward()
        loss, gradients = trainer.gradients(ids)
        assert loss == pytest.approx(wanted.item(), rel=1e-4)
        np.testing.assert_allclose(gradients["out.bias"], module.out.bias.grad, atol=1e-4)


def pairs(count=128):
    """Two views of each point, which agree in their first four features alone."""
    X = np.random.default_rng(0).normal(size=(count, 2, 12)).astype(np.float32)
    X[:, 1, :4] = X[:, 0, :4]
    return X


def embedder():
    return Trainer(layers.sequential([layers.Linear(4)], 12, seed=0), "info_nce", optim.Adam(0.03))


def test_pairs_in_rows_are_learned_under_the_default_shuffle():
    trainer, X = embedder(), pairs()
    trainer.fit(OrtDataLoader(X, batch_size=32), epochs=30)
    queries, passages = (
        functional.normalize(torch.tensor(trainer.predict(x))) for x in X.swapaxes(0, 1)
    )
    assert ((queries @ passages.T).argmax(1) == torch.arange(len(X))).float().mean() > 0.9


@pytest.mark.parametrize(
    "parted",
    [
        lambda X: OrtDataLoader(X, batch_size=16),
        lambda X: Dataset.from_arrays(X).shuffle(0).batch(16),
    ],
)
def test_neighbours_that_the_data_would_part_are_refused(parted):
    trainer, X = embedder(), pairs().reshape(-1, 12)
    with pytest.raises(ValueError, match=r"parts the pairs.*\(rows, 2, \.\.\.\)"):
        trainer.fit(parted(X))
    assert trainer.steps == 0


def test_neighbours_in_their_order_train_as_pairs_in_rows():
    X, found = pairs(), []
    for data, size in [(X, 8), (X.reshape(-1, 12), 16)]:
        found.append(
            embedder().fit(OrtDataLoader(data, batch_size=size, random_iter=False))["loss"]
        )
    assert found[0] == pytest.approx(found[1], rel=1e-4)


@pytest.mark.parametrize(
    ("mixing", "length"), [("both ways", 5), ("causal", None), ("recurrent", 5), (None, None)]
)
@pytest.mark.parametrize("shape", [(4, 5), (4, 2, 5)])
def test_tokens_are_not_taken_for_negatives(mixing, length, shape):
    with pytest.raises(ValueError, match="MeanPool"):
        Trainer(exported(Sequences(mixing), length), "info_nce").step(tokens(*shape))


def test_negatives_are_not_lost_to_accumulation():
    with pytest.raises(ValueError, match=r"accumulate=4.*one larger batch"):
        embedder().fit(OrtDataLoader(pairs(), batch_size=8), accumulate=4)
