import numpy as np

from tests.autodiff.rules.harness import case, floats

ML = {"domain": "ai.onnx.ml", "opset": 1, "oracle": "runtime", "free": [(0,)]}
LINEAR = {"coefficients": [0.5, -1.0, 2.0, 0.3, 0.1, -0.7], "intercepts": [0.2, -0.4]}

CASES = [
    case("LinearRegressor", floats(4, 3), targets=2, **LINEAR, **ML),
    case("LinearRegressor", floats(4, 3), coefficients=[1.0, 2.0, 3.0], **ML),
    *(
        case(
            "LinearClassifier",
            floats(4, 3),
            outputs=2,
            post_transform=link,
            classlabels_ints=[5, 7],
            **LINEAR,
            **ML,
        )
        for link in ("NONE", "LOGISTIC", "SOFTMAX")
    ),
    case("Scaler", floats(4, 3), offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, -1.0], **ML),
    *(case("Normalizer", floats(4, 3), norm=norm, **ML) for norm in ("L1", "L2")),
    case("Normalizer", floats(4, 3, low=0.5), norm="MAX", **ML),
    case("Imputer", floats(4, 3), imputed_value_floats=[1.0], replaced_value_float=np.nan, **ML),
    case("ArrayFeatureExtractor", floats(4, 3), [2, 0, 2], **ML),
]
