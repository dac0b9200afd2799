import numpy as np

from tests.autodiff.rules.harness import case, floats

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, ROWS, FEATURES, SIZE = 4, 3, 5, 2


def recurrent(op, given="B h c", lengths=None, outputs=None, **attributes):
    """ONNX's evaluator ignores most attributes, so the runtime's kernel is the usual oracle."""
    count, gates = 2 if attributes.get("direction") == "bidirectional" else 1, GATES[op] * SIZE
    batch_first = attributes.get("layout")
    state = floats(*((ROWS, count) if batch_first else (count, ROWS)), SIZE, low=-1, high=1)

    def weights(*shape):
        return floats(count, *shape, low=-0.6, high=0.6)

    inputs = [
        floats(*((ROWS, STEPS) if batch_first else (STEPS, ROWS)), FEATURES),
        weights(gates, FEATURES),
        weights(gates, SIZE),
        weights(2 * gates) if "B" in given else None,
        None if lengths is None else np.array(lengths, np.int32),
        state if "h" in given else None,
    ]
    if op == "LSTM":
        inputs += [state if "c" in given else None, weights(3 * SIZE) if "P" in given else None]
    outputs = outputs or (3 if op == "LSTM" else 2)
    attributes = {"oracle": "runtime"} | attributes
    return case(op, *inputs, outputs=outputs, hidden_size=SIZE, **attributes)


BOTH = {"direction": "bidirectional"}

CASES = [
    *(
        each
        for op in GATES
        for each in [
            recurrent(op, given="", outputs=1),
            recurrent(op, direction="reverse"),
            recurrent(op, lengths=[4, 1, 3], **BOTH),
            recurrent(op, clip=0.75),
        ]
    ),
    recurrent("GRU", linear_before_reset=1, clip=0.9, lengths=[2, 0, 4], **BOTH),
    recurrent("GRU", given="h", linear_before_reset=1),
    recurrent("GRU", layout=1, oracle="reference"),
    recurrent("LSTM", layout=1, oracle="reference", given="B h c P", **BOTH),
    recurrent("LSTM", given="B c P", clip=0.8, lengths=[0, 3, 2]),
    recurrent("LSTM", given="B h c P", input_forget=1),
    recurrent("RNN", activations=["Relu", "Sigmoid"], **BOTH),
    recurrent("RNN", activations=["LeakyRelu"], activation_alpha=[0.3]),
    recurrent("GRU", activations=["HardSigmoid", "Softsign"]),
    recurrent("GRU", activations=["Sigmoid", "Softplus"]),
    recurrent(
        "LSTM",
        activations=["HardSigmoid", "Tanh", "ScaledTanh", "Sigmoid", "Elu", "Affine"],
        activation_alpha=[0.3, 0.8, 0.6, 0.5],
        activation_beta=[0.4, 1.2, 0.1],
        **BOTH,
    ),
]
