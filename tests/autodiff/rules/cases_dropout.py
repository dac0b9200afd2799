from tests.autodiff.rules.harness import case, floats

# No other evaluator draws the same masks: test_dropout.py checks the active mode.
CASES = [
    case("Dropout", floats(3, 4)),
    case("Dropout", floats(3, 4), 0.5, False, outputs=2),
    case("Dropout", floats(3, 4), 0.0, True),
]
