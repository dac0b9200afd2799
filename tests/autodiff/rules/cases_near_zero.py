from tests.autodiff.rules.harness import case, floats

CASES = [case("Log1p", floats(3, 4, low=-0.8), opset=29), case("Expm1", floats(3, 4), opset=29)]
