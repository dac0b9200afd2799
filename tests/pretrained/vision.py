"""A tiny vision model's folder, and images that it can learn."""

import json

import numpy as np
import onnx
from PIL import Image

from tests.models import parse

COLOURS = {"007": (200, 40, 40), "NA": (40, 200, 40), "été": (40, 40, 200)}
PREPROCESSOR = {"size": 8, "crop_pct": 0.8, "image_processor_type": "ConvNextImageProcessor"}
PREPROCESSOR |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def photos(count, seed=0):
    """Arrays of several sizes, and their labels."""
    rng, labels = np.random.RandomState(seed), [[*COLOURS][row % 3] for row in range(count)]
    noises = (rng.randint(-40, 40, (*rng.randint(6, 20, 2), 3)) for _ in labels)
    return [(x + COLOURS[y]).astype(np.uint8) for x, y in zip(noises, labels, strict=True)], labels


def write_photos(folder, count, seed=0):
    paths = []
    for row, (pixels, label) in enumerate(zip(*photos(count, seed), strict=True)):
        paths.append(folder / label / f"{row:02}.png")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(paths[-1])
    return sorted(paths)


def network(ending="logits"):
    """A classifier of five classes, or a backbone that ends in maps, attention or tokens."""
    body, output = {
        "logits": (
            "p = GlobalAveragePool(maps) f = Flatten(p) logits = MatMul(f, fc)",
            "float[n, 5] logits",
        ),
        "attention": (
            "a = Softmax(maps) b = Mul(a, maps) d = Softmax(b) attention = Mul(d, maps)",
            "float[n, 6, 6, 6] attention",
        ),
        "maps": ("", "float[n, 6, 6, 6] maps"),
        "tokens": (
            "s = Constant<value_ints = [0, 6, 36]>() r = Reshape(maps, s) "
            "tokens = Transpose<perm = [0, 2, 1]>(r)",
            "float[n, 36, 6] tokens",
        ),
    }[ending]
    shapes = {"conv": (6, 3, 3, 3)} | ({"fc": (6, 5)} if ending == "logits" else {})
    weights = {
        k: np.random.RandomState(0).normal(0, 0.3, x).astype("f4") for k, x in shapes.items()
    }
    body = f"c = Conv(pixel_values, conv) maps = Relu(c) {body}"
    return parse(f"g (float[n, 3, 8, 8] pixel_values) => ({output}) {{ {body} }}", **weights)


def write_folder(folder, model=None, preprocessor=PREPROCESSOR, **config):
    folder.mkdir(parents=True)
    config = {"architectures": ["ResNetModel"]} | config
    for name, content in {"config.json": config, "preprocessor_config.json": preprocessor}.items():
        if content:
            (folder / name).write_text(json.dumps(content), encoding="utf-8")
    onnx.save(model or network(), folder / "model.onnx")
    return folder
