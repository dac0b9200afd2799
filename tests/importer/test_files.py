import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from ortdata import Trainer
from ortdata._onnx.importer import import_model
from tests.importer.files import assert_trains, normal, operators, parse, run

X = normal(5, 3)


def dense(**options):
    return parse("Z = MatMul(X, W) S = Add(Z, B) Y = Tanh(S)", W=(3, 2), B=(2,), **options)


def test_the_standard_domain_may_be_spelt_out():
    model, expected = dense(opset=11), run(dense(), X)[0]
    for each in (model.opset_import[0], *model.graph.node):
        each.domain = "ai.onnx"
    assert_trains(model, X, expected)


def test_in_ir_3_initializers_are_inputs_too():
    body = "Z = Add(X, B) T = Tanh(Z) Y = Add(T, B)"
    model = parse(body, "(float[N, 3] X, float[3] B) => (float[N, 3] Y)", 9, B=np.zeros(3, "f"))
    model.ir_version = 3
    exported = assert_trains(model, X).to_onnx()
    assert exported.ir_version == 3
    assert [port.name for port in exported.graph.input] == ["X", "B", "B_1"]
    onnx.checker.check_model(exported)


FUNCTIONS = """
<domain: "local", opset_import: ["": 17, "local": 1]>
Block<slope>(x, w) => (y) { z = MatMul(x, w) y = local.Bend<slope: float = @slope>(z) }
<domain: "local", opset_import: ["": 17]>
Bend<slope: float = 0.5>(z) => (y) { t = LeakyRelu<alpha: float = @slope>(z) y = Neg(t) }
"""


def test_local_functions_nest_and_pass_attributes():
    body = "z = local.Block<slope = 0.25>(X, W) Y = local.Bend(z)"
    z = X @ normal(3, 2, seed=1)
    z = -np.maximum(z, 0.25 * z)
    model = parse(body, opset=17, more=FUNCTIONS, W=(3, 2))
    trainer = assert_trains(model, X, -np.maximum(z, 0.5 * z))
    onnx.checker.check_model(trainer.to_onnx(), full_check=True)
    np.testing.assert_allclose(run(trainer.to_onnx(), X)[0], trainer.predict(X), atol=1e-6)


def test_a_function_that_calls_itself_is_refused():
    looping = '<domain: "local", opset_import: ["local": 1]> F(x) => (y) { y = local.F(x) }'
    with pytest.raises(ValueError, match="'F' calls itself"):
        Trainer(parse("Y = local.F(X)", more=looping))


@pytest.fixture
def split_file(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(dense(), path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def test_external_data_is_read_from_beside_the_file(split_file):
    trainer = Trainer(split_file)
    np.testing.assert_allclose(trainer.predict(X), run(dense(), X)[0], atol=1e-6)
    assert trainer.to_onnx().graph.initializer == dense().graph.initializer


def test_external_data_that_is_not_loaded_is_named(split_file):
    for source in (split_file.read_bytes(), onnx.load(split_file, load_external_data=False)):
        with pytest.raises(ValueError, match="keeps 'W' in another file"):
            Trainer(source)


@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_text("?")])
def test_external_data_that_is_missing_or_short_is_named(split_file, damage):
    damage(split_file.with_name("weights"))
    with pytest.raises(ValueError, match=r"external data of .*model\.onnx"):
        Trainer(split_file)


def test_a_model_knows_its_files(split_file):
    assert import_model(split_file).files == (split_file, split_file.with_name("weights"))
    assert import_model(dense()).files == ()


@pytest.mark.parametrize("homes", [("blobs/aa", "blobs/bb"), ("models--a--b/blobs", "blobs/bb")])
def test_links_into_two_folders_of_the_hugging_face_cache(split_file, tmp_path, homes):
    repository = tmp_path / "hub/models--a--b"
    (snapshot := repository / "snapshots/main/onnx").mkdir(parents=True)
    for name, home in zip(("model.onnx", "weights"), homes, strict=True):
        blob, link = tmp_path / "hub" / home / f"hash-{name}", repository / f"blobs/etag-{name}"
        for each in (blob, link):
            each.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to((tmp_path / name).rename(blob))
        (snapshot / name).symlink_to(f"../../../blobs/etag-{name}")
    found = Trainer(snapshot / "model.onnx").predict(X)
    np.testing.assert_allclose(found, run(dense(), X)[0], atol=1e-6)


@pytest.mark.parametrize("location", ["../weights", "{}/weights", "link", "folder/weights"])
def test_external_data_outside_the_models_folder_is_refused(split_file, tmp_path, location):
    model = onnx.load(split_file, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(tmp_path)
    (inner := tmp_path / "inner").mkdir()
    (inner / "model.onnx").write_bytes(model.SerializeToString())
    (inner / "link").symlink_to(tmp_path / "weights")
    (inner / "folder").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="leads out of the model's folder"):
        Trainer(inner / "model.onnx")


def test_a_sparse_initializer_is_a_weight():
    model = parse("Y = MatMul(X, W)")
    values, places = np.float32([2, 3]), np.int64([[0, 1], [2, 0]])
    parts = numpy_helper.from_array(values, "W"), numpy_helper.from_array(places)
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [3, 2]))
    assert_trains(model, X, X[:, [2, 0]] * [3, 2])


def test_nodes_may_come_in_any_order():
    model = dense(opset=11)
    model.graph.node.reverse()
    assert operators(assert_trains(model, X).to_onnx()) == ["MatMul", "Add", "Tanh"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("Y = MatMul(X, V)", "MatMul 'Y' reads 'V', which is no input"),
        ("Z = MatMul(X, W)", "Nothing in the model computes its output 'Y'"),
        ("Y = MatMul(X, W) Y = Relu(X)", "defines 'Y' more than once"),
        ("Z = Relu(Y) Y = MatMul(Z, W)", "form a cycle: Relu 'Z'"),
        ("Y = MatMul(X, W, W)", "MatMul 'Y' is not valid"),
        ("Z = MatMul(X, W) Y = Unsqueeze(Z)", "(?s)Unsqueeze 'Y' is not valid.*axes"),
        ("Z = MatMul(X, W) Y = unheard.Of(Z)", "no opset for its domain"),
    ],
)
def test_a_malformed_graph_is_refused(body, message):
    with pytest.raises(ValueError, match=message):
        Trainer(parse(body, opset=11, W=(3, 3)))


def test_a_weight_cut_short_is_named():
    model = dense()
    model.graph.initializer[0].raw_data = b"\0" * 8
    with pytest.raises(ValueError, match="initializer 'W' is damaged"):
        Trainer(model)


def test_several_inputs_and_outputs():
    ports = "(float[N, 3] X, int64[N] I) => (int64[N, 1] L, float[N, 2] Y, float[N, 2] E)"
    body = "E = Gather(T, I) Z = MatMul(X, W) Y = Add(Z, E) L = ArgMax<axis = 1>(Y)"
    model, batch = parse(body, ports, W=(3, 2), T=(5, 2)), {"X": X, "I": np.arange(5)}
    trainer = Trainer(model)
    trainer.step(batch, normal(5, 2))
    np.testing.assert_allclose(run(trainer.to_onnx(), batch)[1], trainer.predict(batch), atol=1e-6)
    assert Trainer(model, output="E").trainable == ["T"]
