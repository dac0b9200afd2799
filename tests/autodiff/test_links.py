from ortdata._ir import Graph, OutputKind, output_kind


def test_an_output_is_told_through_many_residual_blocks():
    x = Graph().input("x", "float32", [2, 3])
    logits, probabilities = x, x.op("Sigmoid")
    for _ in range(600):
        logits += logits.op("Sigmoid")
        probabilities *= abs(probabilities)
    assert output_kind(logits) is OutputKind.LOGITS
    assert output_kind(probabilities) is OutputKind.PROBABILITIES
