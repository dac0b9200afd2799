import pickle

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from ortdata import Trainer, layers
from tests.exported.torch_oracle import EXPORTERS, export, with_distinct_weights
from tests.importer.files import assert_pickles, normal, operators, parse, run


def case(layer, module, *row):
    return pytest.param(layer, module, row, id=f"{layer}-{len(row)}")


CASES = [
    case(layers.Linear(3), nn.Linear(4, 3), 2, 4),
    case(layers.Linear(3, bias=False), nn.Linear(4, 3, bias=False), 4),
    case(layers.Flatten(), nn.Flatten(), 2, 3),
    case(layers.ReLU(), nn.ReLU(), 4),
    case(layers.LeakyReLU(0.2), nn.LeakyReLU(0.2), 4),
    case(layers.GELU(), nn.GELU(), 4),
    case(layers.Tanh(), nn.Tanh(), 4),
    case(layers.Sigmoid(), nn.Sigmoid(), 4),
    case(layers.Softmax(1), nn.Softmax(1), 3, 4),
    case(layers.Conv(3, 2, padding="same"), nn.Conv1d(2, 3, 2, padding="same"), 2, 7),
    case(
        layers.Conv(4, (3, 2), stride=2, padding=(1, 0), dilation=(1, 2), groups=2),
        nn.Conv2d(2, 4, (3, 2), stride=2, padding=(1, 0), dilation=(1, 2), groups=2),
        *(2, 6, 7),
    ),
    case(layers.Conv(2, 2, bias=False), nn.Conv3d(1, 2, 2, bias=False), 1, 3, 4, 3),
    case(layers.MaxPool(2), nn.MaxPool2d(2), 2, 5, 4),
    case(layers.MaxPool(3, stride=2, padding=1), nn.MaxPool1d(3, 2, 1), 2, 7),
    case(layers.AveragePool(3, stride=2, padding=1), nn.AvgPool2d(3, 2, 1), 2, 5, 6),
    case(layers.GlobalAveragePool(), nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), 2, 3, 4),
    case(layers.GlobalMaxPool(), nn.Sequential(nn.AdaptiveMaxPool1d(1), nn.Flatten()), 2, 4),
    case(layers.MeanPool(), lambda x: x.mean(1), 3, 4),
    case(layers.BatchNorm(momentum=0.3), nn.BatchNorm1d(4, momentum=0.3), 4),
    case(layers.BatchNorm(epsilon=0.1), nn.BatchNorm2d(2, eps=0.1), 2, 3, 4),
    case(layers.LayerNorm(epsilon=0.1), nn.LayerNorm(4, eps=0.1), 3, 4),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("layer", "module", "row"), CASES)
def test_a_layer_equals_torchs_in_training_and_in_inference(layer, module, row):
    # The layer before it shows the gradient that it passes back.
    model = layers.sequential([layers.Linear(row[-1]), layer], row, seed=0)
    onnx.checker.check_model(model, full_check=True)
    trainer, X = Trainer(model), normal(5, *row)
    network = nn.ModuleList(
        [nn.Linear(row[-1], row[-1]), *[module] * isinstance(module, nn.Module)]
    )

    def torch_layout(name, array):
        is_linear = isinstance(network[int(name[0])], nn.Linear)
        return array.T if is_linear else array

    weights = trainer.get_parameters()
    assert list(weights) == [name for name in network.state_dict() if "tracked" not in name]
    for name, parameter in network.named_parameters():
        parameter.data.copy_(torch.from_numpy(torch_layout(name, weights[name])))
    output = module(network[0](torch.from_numpy(X)))
    y = normal(*output.shape, seed=1)
    loss = nn.functional.mse_loss(output, torch.from_numpy(y))
    loss.backward()
    grads = trainer.gradients(X, y)[1]
    for name, parameter in network.named_parameters():
        np.testing.assert_allclose(torch_layout(name, grads[name]), parameter.grad, atol=1e-5)
    assert trainer.step(X, y) == pytest.approx(loss.item(), rel=1e-5)
    trainer.set_parameters({name: weights[name] for name in trainer.trainable})
    expected = module(network.eval()[0](torch.from_numpy(X))).detach()
    np.testing.assert_allclose(run(trainer.to_onnx(), X)[0], expected, atol=1e-5)


@pytest.mark.parametrize("last", [False, True])
def test_embedding_and_lstm_equal_torchs_with_given_weights_and_state(last):
    torch.manual_seed(0)
    lstm, state = nn.LSTM(3, 4, batch_first=True), torch.randn(2, 4)
    given = [parameter.detach() for parameter in lstm.parameters()]
    ours = layers.LSTM(
        4, last=last, weights=[x.numpy() for x in given], initial_state=state.numpy()
    )
    trainer = Trainer(layers.sequential([layers.Embedding(7, 3), ours], [None], seed=0))
    assert trainer.trainable == ["0.weight", "1.weight", "1.recurrent_weight", "1.bias"]
    table = torch.tensor(trainer.get_parameters()["0.weight"], requires_grad=True)
    for steps in (5, 2):
        X = np.random.RandomState(0).randint(7, size=(6, steps), dtype=np.int64)
        output = lstm(table[X], tuple(each.repeat(1, 6, 1) for each in state))[0]
        output = output[:, -1] if last else output
        np.testing.assert_allclose(run(trainer.to_onnx(), X)[0], output.detach(), atol=1e-5)
        (expected,) = torch.autograd.grad(output.square().mean(), table)
        found = trainer.gradients(X, np.zeros(output.shape))[1]["0.weight"]
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_dropout_drops_its_share_in_training_alone():
    trainer = Trainer(layers.sequential([layers.Linear(500), layers.Dropout(0.2)], 1), seed=0)
    trainer.set_parameters({"0.weight": np.zeros((1, 500)), "0.bias": np.ones(500)})
    X, y = np.zeros((100, 1)), np.zeros((100, 500))
    assert trainer.evaluate((X, y)) == pytest.approx(1)
    assert trainer.step(X, y) == pytest.approx(1 / 0.8, rel=0.01)


def encoder(opset=11):
    return parse(
        "E = Gather(table, ids) output = Softmax<axis = 2>(E) old = MatMul(output, W)",
        "(int64[N, T] ids, int64[N, T] mask) => (float[N, T, 3] output, float[N, T, 2] old)",
        opset,
        table=(7, 3),
        W=(3, 2),
    )


BATCH = {"ids": np.arange(9).reshape(3, 3) % 7, "mask": np.array([[1, 1, 1], [1, 1, 0], [0, 0, 0]])}


@pytest.mark.parametrize("opset", [11, 21])
def test_a_head_pools_the_steps_that_are_not_masked(opset):
    model = layers.with_head(encoder(opset), [layers.MeanPool("mask"), layers.Linear(2)], seed=0)
    onnx.checker.check_model(model, full_check=True)
    trainer, states = Trainer(model, "cross_entropy"), run(encoder(opset), BATCH)[0]
    assert trainer.trainable == ["table", "head.1.weight", "head.1.bias"]
    _, weight, bias = trainer.get_parameters().values()
    pooled = np.stack([states[0].mean(0), states[1, :2].mean(0), np.zeros(3)])
    np.testing.assert_allclose(run(model, BATCH)[0], pooled @ weight + bias, atol=1e-6)
    assert_pickles(trainer, BATCH, [0, 1, 0])


def test_a_head_takes_the_first_step_or_the_last_that_is_not_masked():
    batch = BATCH | {"mask": np.array([[0, 1, 1], [1, 1, 0], [0, 0, 0]])}
    states = run(encoder(), batch)[0]
    first = Trainer(layers.with_head(encoder(), [layers.FirstStep()])).predict(batch["ids"])
    np.testing.assert_allclose(first, states[:, 0], atol=1e-6)
    last = run(layers.with_head(encoder(), [layers.LastStep("mask")]), batch)[0]
    np.testing.assert_allclose(last, [states[0, 2], states[1, 1], np.zeros(3)], atol=1e-6)


def test_a_head_replaces_what_follows_a_value_and_can_take_another():
    model = layers.with_head(encoder(), [layers.Linear(5)], after="E")
    assert "Softmax" not in operators(model)
    assert [port.name for port in model.graph.input] == ["ids"]
    twice = layers.with_head(model, [layers.Dropout(), layers.Linear(1, bias=False)])
    onnx.checker.check_model(twice, full_check=True)
    trainer = Trainer(twice)
    assert trainer.trainable == ["table", "head.0.weight", "head.0.bias", "head_1.1.weight"]
    expected = run(model, BATCH["ids"])[0] @ trainer.get_parameters()["head_1.1.weight"]
    np.testing.assert_allclose(trainer.predict(BATCH["ids"]), expected, atol=1e-6)


class Classifier(nn.Module):
    """Its head has two layers, as RoBERTa's has, and `dense` is also the name of an earlier one."""

    def __init__(self):
        super().__init__()
        self.body = nn.ModuleDict({"dense": nn.Linear(4, 6), "norm": nn.LayerNorm(6)})
        self.classifier = nn.ModuleDict({"dense": nn.Linear(6, 5), "out": nn.Linear(5, 3, False)})

    def values(self, x):
        pooled = self.body.norm(self.body.dense(x))[:, 0]
        return pooled, self.classifier.dense(pooled).tanh()

    def forward(self, x):
        return self.classifier.out(self.values(x)[1]).softmax(1)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_head_takes_the_place_of_a_layer_by_its_source_name(exporter):
    module, X = with_distinct_weights(Classifier().eval()), normal(5, 2, 4)
    model = export(module, torch.from_numpy(X), exporter)
    pooled, hidden = (each.detach().numpy() for each in module.values(torch.from_numpy(X)))
    for name, read in {"classifier.dense": pooled, "out": hidden}.items():
        new = layers.with_head(model, [layers.Linear(7, bias=False)], replace=name)
        weight = Trainer(new).get_parameters()["head.0.weight"]
        np.testing.assert_allclose(run(new, X)[0], read @ weight, atol=1e-5)
    kept = Trainer(layers.with_head(model, [], replace="classifier"))
    assert "classifier" not in str(kept.summary())
    np.testing.assert_allclose(kept.predict(X), pooled, atol=1e-5)
    with pytest.raises(ValueError, match=r"fits 2 layers.*'classifier.dense', 'body.dense'"):
        layers.with_head(model, [], replace="dense")
    with pytest.raises(ValueError, match=r"'fc', which names no layer.*out', .*'body.dense'"):
        layers.with_head(model, [], replace="fc")


def test_a_head_in_place_of_a_quantized_layer_reads_floats(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    module, X = Classifier().eval(), torch.from_numpy(normal(5, 2, 4))
    onnx.save(export(module, X, "torchscript"), tmp_path / "float.onnx")
    quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx")
    found = run(layers.with_head(tmp_path / "int8.onnx", [], replace="classifier"), X.numpy())[0]
    np.testing.assert_allclose(found, module.values(X)[0].detach(), atol=0.1)


@pytest.mark.slow
def test_a_head_on_minilm_pools_its_token_embeddings():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.array([[101, 2307, 2143, 102], [101, 10634, 102, 0]])
    batch = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
    states = run(onnx.load(path), batch)[0]
    trainer = Trainer(layers.with_head(path, [layers.MeanPool("attention_mask")]))
    expected = [states[0].mean(0), states[1, :3].mean(0)]
    np.testing.assert_allclose(trainer.predict(batch), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: layers.sequential([layers.Conv(2, 3)], 4), r"Conv needs the axes \(rows, chan"),
        (lambda: layers.sequential([layers.Conv(2, 3)], (8, 8, 1)), "channels come first"),
        (lambda: layers.sequential([layers.Conv(4, 1, groups=2)], (3, 8)), "must divide both"),
        (lambda: layers.sequential([layers.MaxPool((2, 2))], (3, 8)), "has 1 axes after"),
        (lambda: layers.sequential([layers.Linear(2)], [None]), "last axis of fixed length"),
        (lambda: layers.sequential([layers.ReLU(), layers.Embedding(2, 2)], 3), "needs integers"),
        (lambda: layers.sequential([layers.LSTM(2, weights=[[0]])], (5, 3)), r"needs \[\(8, 3\)"),
        (lambda: layers.Conv(2, 3, padding="valid"), "padding is 'valid'"),
        (lambda: layers.Dropout(1), "rate is 1"),
        (lambda: layers.with_head(encoder(), [layers.MeanPool("m")]), "mask is 'm'.*'ids'"),
        (lambda: layers.with_head(encoder(), [], after="z"), "after is 'z'.*'output'"),
        (lambda: layers.with_head(encoder(), [], after="ids"), "holds int64"),
        (lambda: layers.with_head(encoder(), [], after="E", replace="W"), "not both"),
    ],
)
def test_a_layer_that_does_not_fit_says_why(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_layers_pickle_under_their_public_names():
    stored = pickle.dumps([layers.Conv(2, 3), layers.ReLU()])
    assert b"layers._" not in stored
    assert pickle.loads(stored) == [layers.Conv(2, 3), layers.ReLU()]
