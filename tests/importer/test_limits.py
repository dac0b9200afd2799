"""Files that are odd or very large work, or are refused quickly and briefly."""

import numpy as np
import pytest
from onnx import TensorProto, external_data_helper, helper, numpy_helper

from ortdata import Trainer
from ortdata._onnx.model import functions
from tests.importer.files import normal, parse

IMAGES = "(float[N, 1, 4] X) => (float[N, 1, M] Y)"


def nested(depth, call):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    functions = [f"{header} f{n} (x) => (y) {{ {call(f'local.f{n + 1}')} }}" for n in range(depth)]
    more = " ".join([*functions, f"{header} f{depth} (x) => (y) {{ y = Neg(x) }}"])
    return parse("Z = Mul(X, W) Y = local.f0(Z)", more=more, W=np.ones(3, "f"))


def test_functions_nest_to_any_depth():
    trainer = Trainer(nested(2000, lambda callee: f"y = {callee}(x)"))
    np.testing.assert_array_equal(trainer.predict(normal(2, 3)), -normal(2, 3))


def test_functions_that_double_are_refused_before_any_is_inlined(monkeypatch):
    monkeypatch.delattr(functions, "body_of")
    with pytest.raises(ValueError, match="expand to over 500,000 nodes"):
        Trainer(nested(40, lambda callee: f"z = {callee}(x) y = {callee}(z)"))


@pytest.mark.parametrize("place", ["inline", "external", "external with a length", "sparse"])
def test_a_weight_that_is_stated_as_terabytes_is_refused(place, tmp_path):
    model, dims = parse("Y = MatMul(X, W)"), [400_000, 10**6]
    weight = TensorProto(name="W", data_type=TensorProto.FLOAT, dims=dims, raw_data=bytes(64))
    if place.startswith("external"):
        (tmp_path / "data").write_bytes(bytes(64))
        external_data_helper.set_external_data(weight, "data", 0, 16 * 10**11 * ("length" in place))
        weight.ClearField("raw_data")
    if place == "sparse":
        parts = numpy_helper.from_array(normal(1), "W"), numpy_helper.from_array(np.array([0]))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, dims))
    else:
        model.graph.initializer.append(weight)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match=r"'W' (is damaged|is stated as 1,600,|stands for 400,)"):
        Trainer(tmp_path / "model.onnx")


def test_a_path_that_names_no_file_gets_a_short_error(tmp_path):
    with pytest.raises(OSError, match="aaa") as caught:
        Trainer("a" * 10**6)
    assert len(str(caught.value)) < 400
    with pytest.raises(FileNotFoundError, match=r"model\.onnx"):
        Trainer(tmp_path / "model.onnx")
    (tmp_path / "model.onnx").touch()
    with pytest.raises(ValueError, match=r"model\.onnx' is not an ONNX model"):
        Trainer(tmp_path)


def test_subgraphs_nest_to_a_stated_depth():
    def within_if(callee):
        branches = f"then_branch = a () => (p) {{ p = {callee}(x) }}, "
        branches += "else_branch = b () => (q) { q = Neg(x) }"
        return f"c = Constant<value = bool {{1}}>() y = If<{branches}>(c)"

    with pytest.raises(ValueError, match="nest over 30 deep"):
        Trainer(nested(500, within_if))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Conv<strides = [0]>(X, W)", r"strides=\[0\], but that must be positive"),
        ("Conv<dilations = [-1]>(X, W)", "dilations"),
        ("Conv<group = 0>(X, W)", "group=0"),
        ('Conv<auto_pad = "SAME">(X, W)', "auto_pad='SAME', but that must be one of NOTSET"),
        ('ScatterElements<reduction = "median">(X, at, W)', "reduction='median'"),
    ],
)
def test_an_attribute_that_no_rule_knows_is_refused(node, message):
    with pytest.raises(ValueError, match=message):
        Trainer(parse(f"Y = {node}", IMAGES, W=(1, 1, 1), at=[[[0]]]))


@pytest.mark.parametrize("place", ["initializer", "constant"])
def test_a_sparse_tensor_reads_no_file_of_the_working_folder(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.float32([7]).tofile("private.bin")
    values = TensorProto(name="S", data_type=TensorProto.FLOAT, dims=[1])
    values.data_location = TensorProto.EXTERNAL
    values.external_data.add(key="location", value="private.bin")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([0])), [3])
    model = parse("Z = Mul(X, W) Y = Add(Z, S)", W=(3,))
    if place == "initializer":
        model.graph.sparse_initializer.append(sparse)
    else:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["S"], sparse_value=sparse))
    with pytest.raises(ValueError, match="keeps 'S' in another file"):
        Trainer(model.SerializeToString())


@pytest.mark.parametrize("node", ["Range(zero, many, one)", "ConstantOfShape(shape)"])
def test_a_huge_constant_is_refused_before_it_is_made(node):
    body = f"R = {node} C = Cast<to = 1>(R) S = ReduceMax(C) Z = Mul(X, W) Y = Add(Z, S)"
    model = parse(body, W=(3,), zero=0, many=4 * 10**8, one=1, shape=[4 * 10**8])
    with pytest.raises(ValueError, match="400,000,000 elements, but the limit is 268,435,456"):
        Trainer(model).predict(normal(2, 3))


def test_many_unsupported_nodes_make_a_short_message():
    chain = " ".join(f"v{n + 1} = local.Op{n % 50}(v{n})" for n in range(200))
    with pytest.raises(ValueError, match=r"Op0 'v1', local.Op0 'v51' \(4 in all\)") as caught:
        Trainer(parse(f"v0 = Mul(X, W) {chain} Y = Neg(v200)", W=(3,)))
    assert len(str(caught.value)) < 800


def test_a_weight_is_followed_through_any_number_of_views():
    views = " ".join(f"v{n + 1} = Transpose(v{n})" for n in range(1500))
    trainer = Trainer(parse(f"{views} Y = MatMul(X, v1500)", v0=(3, 3)))
    assert "9 of 9 values train" in str(trainer.summary())
