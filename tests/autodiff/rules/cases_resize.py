import numpy as np

from tests.autodiff.rules.harness import case, floats

COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
CROP = {"roi": np.float32([0, 0, 0.2, 0.1, 1, 1, 0.9, 1.2]), "extrapolation_value": 2.0}
CROP["coordinate_transformation_mode"] = "tf_crop_and_resize"


def resize(shape, scales=None, sizes=None, roi=None, **attributes):
    target = [np.float32(scales)] if sizes is None else [None, sizes]
    return case("Resize", floats(*shape), roi, *target, oracle="runtime", **attributes)


CASES = [
    *(
        resize((2, 2, 4, 7), [1, 1, 2.6, 0.6], mode=mode, coordinate_transformation_mode=name)
        for mode in ["nearest", "linear", "cubic"]
        for name in COORDINATES
    ),
    *(
        resize((1, 2, 3, 4), [1, 1, 2, 3], nearest_mode=rounding)
        for rounding in ["floor", "ceil", "round_prefer_ceil"]
    ),
    resize((1, 2, 4, 3), [1, 1, 1.2, 2], mode="linear"),
    resize((1, 2, 4, 3), [1, 1, 1.2, 1.2], mode="linear"),
    resize((2, 2, 5), sizes=[2, 2, 8], mode="linear"),
    resize((1, 2, 5, 4), sizes=[1, 2, 1, 9], mode="linear"),
    resize((1, 2, 5, 4), sizes=[7, 3], axes=[3, 2]),
    resize((1, 1, 3, 2, 4), [1, 1, 2, 1.5, 0.5], mode="linear"),
    resize((1, 3, 4, 2), [1, 2, 2, 1], mode="linear"),
    resize((1, 2, 9, 8), sizes=[1, 2, 4, 3], mode="linear", antialias=1),
    *(
        resize((1, 2, 5, 6), sizes=[1, 2, 5, 7], mode=mode, **CROP)
        for mode in ["nearest", "linear"]
    ),
    *(
        resize((1, 2, 5, 4), sizes=[7, 9], axes=[2, 3], mode=mode, keep_aspect_ratio_policy=policy)
        for mode, policy in [("linear", "not_larger"), ("nearest", "not_smaller")]
    ),
    case("DepthToSpace", floats(2, 8, 2, 3), blocksize=2),
    case("DepthToSpace", floats(2, 8, 2, 3), blocksize=2, mode="CRD"),
    case("SpaceToDepth", floats(2, 2, 4, 6), blocksize=2),
]
