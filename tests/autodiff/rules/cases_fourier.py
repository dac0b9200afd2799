from tests.autodiff.rules.harness import case, floats

CASES = [
    case("DFT", floats(2, 6, 1), None, 1, free=([0],)),
    case("DFT", floats(2, 5, 2), 8, 1, inverse=1, free=([0],)),
    case("DFT", floats(2, 7, 1), 4, 1, onesided=1, free=([0],)),
    case("STFT", floats(2, 12, 1), 3, floats(4), free=([0, 1],), oracle="runtime"),
]
