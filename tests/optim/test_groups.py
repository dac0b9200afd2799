import numpy as np
import pytest
import torch

from ortdata import Trainer, optim
from tests.models import assert_same_parameters, blobs, mlp

X, y = blobs()


def torch_loss(weights):
    hidden = (torch.tensor(X) @ weights["0.weight"] + weights["0.bias"]).tanh()
    logits = hidden @ weights["2.weight"] + weights["2.bias"]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(y))


def test_groups_equal_several_of_torchs_optimizers(device, tmp_path):
    groups = {
        "*.bias": optim.Adagrad(0.1, initial_accumulator_value=0.5),
        "0.*": optim.ClipByGlobalNorm(optim.RMSprop(optim.LinearDecay(0.02, 4)), 0.05),
        "*": optim.AdamW(0.03, weight_decay=0.5),
    }
    optimizer = optim.ClipByGlobalNorm(optim.Groups(groups), 0.3)
    trainer = Trainer(mlp(), "cross_entropy", optimizer, device=device, tf32=False)
    weights = {n: torch.tensor(x, requires_grad=True) for n, x in trainer.get_parameters().items()}
    theirs = [
        torch.optim.Adagrad(
            [weights["0.bias"], weights["2.bias"]], 0.1, initial_accumulator_value=0.5
        ),
        torch.optim.RMSprop([weights["0.weight"]], 0.02),
        torch.optim.AdamW([weights["2.weight"]], 0.03, weight_decay=0.5),
    ]
    decay = torch.optim.lr_scheduler.LinearLR(theirs[1], 1, 0, 4)
    for _ in range(6):
        torch_loss(weights).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.3)
        torch.nn.utils.clip_grad_norm_(weights["0.weight"], 0.05)
        for each in theirs:
            each.step()
            each.zero_grad()
        decay.step()
        trainer.step(X, y)
    assert_same_parameters(trainer, {n: x.detach().numpy() for n, x in weights.items()}, 1e-5)
    trainer.save(tmp_path / "a.ckpt")
    twin = Trainer.load(tmp_path / "a.ckpt", device=device)
    for each in (trainer, twin):
        each.fit([(X, y)] * 2, accumulate=2)
    assert_same_parameters(trainer, twin)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"*.bias": optim.SGD()}, r"No pattern of Groups matches '0\.weight', '2\.weight'"),
        ({"head": optim.SGD(), "*": optim.SGD()}, "Groups has 'head', which matches none"),
    ],
)
def test_patterns_that_do_not_fit_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        Trainer(mlp(), optimizer=optim.Groups(groups))


class Halving(optim.Schedule):
    def rate(self, step):
        return (step == 0).where(0.5, 0.5**step * 0.5)


class Lion(optim.Optimizer):
    learning_rate = Halving()

    def slots(self):
        return {"mean": 0}

    def update(self, weight, grad, slots, factors):
        direction = (slots["mean"] * 0.9 + grad * 0.1).op("Sign")
        return weight - direction * factors["rate"], {"mean": slots["mean"] * 0.99 + grad * 0.01}


def test_a_users_optimizer_and_schedule_train_and_are_given_again_to_load(tmp_path):
    trainer = Trainer(mlp(), "cross_entropy", Lion())
    weights, mean = trainer.get_parameters()["2.bias"], 0
    for step in range(3):
        grad = trainer.gradients(X, y)[1]["2.bias"]
        weights = weights - np.sign(mean * 0.9 + grad * 0.1) * 0.5 ** (step + 1)
        mean = mean * 0.99 + grad * 0.01
        trainer.step(X, y)
        trainer.save(tmp_path / "a.ckpt")
        trainer = Trainer.load(tmp_path / "a.ckpt", optimizer=Lion())
    np.testing.assert_allclose(trainer.get_parameters()["2.bias"], weights, atol=1e-6)
    with pytest.raises(ValueError, match=r"Trainer.load\(optimizer="):
        Trainer.load(tmp_path / "a.ckpt")


@pytest.mark.parametrize(
    "spoil", [lambda x: x.sum(), lambda x: x > 0, lambda x: x.cast("float64"), lambda x: 1.0]
)
def test_a_next_slot_that_is_unlike_its_weight_is_refused(spoil):
    class Spoilt(Lion):
        def update(self, weight, grad, slots, factors):
            return weight - grad, {"mean": spoil(grad)}

    with pytest.raises(TypeError, match=r"'mean' from Spoilt.update .* weight's type and shape"):
        Trainer(mlp(), "cross_entropy", Spoilt()).step(X, y)
