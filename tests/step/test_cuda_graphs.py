"""The steps that a GPU gets can be captured: none of their nodes is left to the CPU provider."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from ortdata import OrtDataLoader, Trainer, losses, optim
from ortdata import layers as nn
from ortdata._compiler.capturable import make_capturable
from ortdata._compiler.serializing import serialize
from ortdata._step.cursor import CursorGraph
from ortdata._step.signature import WEIGHT, Field
from ortdata._step.terms import TARGET
from tests.models import parse

FLOATS = {TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE}
ALL_FLOATS = FLOATS | {TensorProto.BFLOAT16}
INTEGERS = {TensorProto.INT32, TensorProto.INT64}
ANY = ALL_FLOATS | INTEGERS | {TensorProto.BOOL, TensorProto.UINT8}

# Part of the CUDA provider's kernel registry in onnxruntime-gpu 1.32, at opset 21. Its
# `get_all_opkernel_def()` and docs/OperatorKernels.md have the rest.
KERNELS = {
    op: types
    for ops, types in {
        "Cast Concat Expand Flatten Gather GatherElements Identity Reshape": ANY,
        "ScatterElements Slice Split Squeeze Transpose Unsqueeze": ANY,
        "Abs Add Div Max Min Mul Neg ReduceSum Sub Where": ALL_FLOATS | INTEGERS,
        "Exp Gemm MatMul Pad ReduceMean Relu Softmax Sqrt Tanh": ALL_FLOATS,
        "BatchNormalization Conv ConvTranspose LogSoftmax MaxPool ReduceSumSquare": FLOATS,
        "Reciprocal": FLOATS,
        "Equal Greater GreaterOrEqual Less": FLOATS | INTEGERS,
        "BitwiseAnd BitwiseOr BitwiseXor": INTEGERS,
        "And Not": {TensorProto.BOOL},
    }.items()
    for op in ops.split()
}
# These read all but their first input on the host, where a replay cannot update them.
SHAPED_BY_INPUTS = {
    *("Expand", "Pad", "ReduceMean", "ReduceSum", "ReduceSumSquare"),
    *("Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"),
}


def mlp(depth=2):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(16), nn.ReLU())]
    return [*hidden, nn.Dropout(0.1), nn.Linear(3)], (20,)


def cnn():
    block = [nn.Conv(8, 3, padding=1), nn.BatchNorm(), nn.ReLU()]
    stack = [*block, nn.MaxPool(2), *block, nn.MaxPool(3, stride=2), nn.Flatten(), nn.Linear(3)]
    return stack, (3, 12, 12)


CASES = {
    f"{network.__name__} {precision}": (network(), {"precision": precision})
    for network in (mlp, cnn)
    for precision in (None, "float16", "bfloat16")
} | {
    "deep": (mlp(18), {"optimizer": optim.SGD(0.1, momentum=0.9, nesterov=True)}),
    "clipped": (
        mlp(),
        {"optimizer": optim.ClipByGlobalNorm(optim.AdamW(), 1.0), "penalty": losses.L2(0.1)},
    ),
}


def trainer_and_rows(case, device="cpu"):
    (stack, shape), options = CASES[case]
    trainer = Trainer(nn.sequential(stack, shape), "cross_entropy", device=device, **options)
    return trainer, np.ones((8, *shape), np.uint8)


@pytest.mark.stock_only
@pytest.mark.parametrize("case", CASES)
def test_every_node_has_a_cuda_kernel_and_no_shape_is_computed(case):
    trainer, rows = trainer_and_rows(case)
    recipe = trainer._recipe
    if recipe.precision:
        recipe = replace(recipe, precision=replace(recipe.precision, has_kernels=True))
    batch = {"X": rows, TARGET: np.zeros((8, 1), np.int64), WEIGHT: np.ones(8)}
    signature = tuple(Field(name, x.dtype, x.shape) for name, x in batch.items())
    model = serialize(CursorGraph(1)(recipe, signature).outputs).model
    make_capturable(model.graph)
    graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    ports = (*graph.input, *graph.value_info, *graph.output)
    constants = {tensor.name: tensor.data_type for tensor in graph.initializer}
    types = constants | {port.name: port.type.tensor_type.elem_type for port in ports}

    products = set()
    for node in graph.node:
        element = types[node.input[node.op_type == "Where"]]
        assert element in KERNELS.get(node.op_type, ()), (node.op_type, element)
        assert len(node.input) <= 32
        if node.op_type in SHAPED_BY_INPUTS:
            assert set(filter(None, node.input[1:])) <= set(constants), node.op_type
        if node.op_type == "Gemm":
            products.add(helper.tensor_dtype_to_np_dtype(element).name)
    assert (CASES[case][1].get("precision") or "float32") in products


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("accelerator", ["cuda"], indirect=True)
def test_a_gpu_captures_the_step(case, accelerator, capsys):
    trainer, rows = trainer_and_rows(case, accelerator)
    trainer.fit(OrtDataLoader(rows, np.zeros(8), None, 3, accelerator), verbose=True)
    assert "without a CUDA graph" not in capsys.readouterr().err


@pytest.mark.parametrize("count", [32, 33, 65, 1100])
def test_a_wide_concat_becomes_a_tree_with_the_same_result(count):
    parts = {f"c{k}": np.float32([[k]]) for k in range(count - 1)}
    names = ", ".join([*parts, "X"])
    ports = f"(float[1, 1] X) => (float[1, {count}] out)"
    model = parse(f"g {ports} {{ [joined] out = Concat <axis = 1> ({names}) }}", **parts)
    make_capturable(model.graph)
    assert max(len(node.input) for node in model.graph.node) == 32
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert session.run(None, {"X": np.float32([[count - 1]])})[0].tolist() == [list(range(count))]
