from tests.autodiff.rules.harness import case, floats, on_new_onnx

CASES = [
    on_new_onnx(case("Log1p", floats(3, 4, low=-0.8), opset=29)),
    on_new_onnx(case("Expm1", floats(3, 4), opset=29)),
]
