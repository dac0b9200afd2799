import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from ortdata._folders import Folder
from ortdata._pretrained.pixels import Preprocessing
from ortdata.data import rgb_image

RNG = np.random.RandomState(0)
SHAPES = [(301, 457, 3), (420, 333, 3), (37, 50, 3), (261, 280, 4)]
IMAGES = [Image.fromarray(RNG.randint(256, size=shape, dtype=np.uint8)) for shape in SHAPES]
TIMM = {"input_size": [3, 8, 8], "crop_pct": 0.75, "interpolation": "bilinear"}
TIMM |= {"mean": [0.1, 0.2, 0.3], "std": [1, 2, 4]}


def preprocessing(stated, **config):
    files = {"preprocessor_config.json": stated, "config.json": config}
    return Preprocessing.of(Folder(files={k: json.dumps(x).encode() for k, x in files.items()}))


def assert_equal_pixels(ours, theirs, atol=0.0):
    for image in IMAGES:
        wanted = theirs(image, do_convert_rgb=True, return_tensors="np").pixel_values[0]
        assert_allclose(ours.pixels(ours.reduced(rgb_image(image)), None), wanted, 0, atol)


@pytest.mark.stock_only
@pytest.mark.parametrize(
    ("name", "stated"),
    [
        *((name, {}) for name in ("ViT", "Beit", "Siglip", "DeiT", "ConvNext", "Bit", "CLIP")),
        *((name, {}) for name in ("MobileNetV1", "MobileNetV2", "MobileViT", "EfficientNet")),
        ("ViT", {"size": {"height": 30, "width": 41}, "do_rescale": False, "resample": 0}),
        ("ViT", {"size": 33, "do_normalize": False}),
        ("ConvNext", {"size": 61, "crop_pct": 0.9}),
        ("CLIP", {"size": 40, "crop_size": 45}),
        ("MobileViT", {"size": 72, "crop_size": 64}),
        ("EfficientNet", {"size": 20, "rescale_offset": True, "image_std": [0.2, 0.3, 0.4]}),
    ],
    ids=str,
)
def test_pixels_are_those_of_transformers(name, stated):
    import transformers

    theirs = getattr(transformers, f"{name}ImageProcessorPil")(**stated)
    # As an old release saved it, with few keys, and as this one does.
    old = stated | {"feature_extractor_type": f"{name}FeatureExtractor"}
    assert_equal_pixels(ours := preprocessing(old), theirs, 1e-5 * (name == "EfficientNet"))
    new = preprocessing(json.loads(theirs.to_json_string()))
    assert_array_equal(new.pixels(IMAGES[2], None), ours.pixels(IMAGES[2], None))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google/vit-base-patch16-224", "microsoft/resnet-50", "facebook/dinov2-small"]
)
def test_pixels_are_those_of_transformers_for_published_folders(name):
    from huggingface_hub import snapshot_download
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    folder = snapshot_download(name, allow_patterns=["*config.json"])
    ours = Preprocessing.of(Folder.around(f"{folder}/model.onnx"))
    assert_equal_pixels(ours, AutoImageProcessor.from_pretrained(folder, backend="pil"))


def test_timms_config_crops_as_torchvision_does():
    # The shorter side is 8 / 0.75, rounded down. Half the margins, 1 and 3.5, round to 1 and 4.
    pixels = RNG.randint(256, size=(10, 15, 3), dtype=np.uint8)
    wanted = (pixels[1:9, 4:12] / 255 - TIMM["mean"]) / TIMM["std"]
    found = preprocessing({}, pretrained_cfg=TIMM).pixels(Image.fromarray(pixels), None)
    assert_allclose(found, wanted.transpose(2, 0, 1), atol=1e-6)


def test_training_crops_lie_inside_the_image_and_half_are_flipped():
    ours, rng = preprocessing({"size": 16, "do_normalize": False}), np.random.default_rng(0)
    ramp = Image.fromarray(np.tile(np.linspace(55, 255, 50).astype(np.uint8), (30, 1)))
    rows = np.array([ours.pixels(rgb_image(ramp), rng)[0, 8] for _ in range(200)]) * 255
    spans = rows[:, -1] - rows[:, 0]
    assert rows.min() >= 55
    assert 0.4 < np.mean(spans > 0) < 0.6
    assert 145 < abs(spans).min() < 160 < 185 < abs(spans).max()


@pytest.mark.parametrize(
    ("stated", "config", "message"),
    [
        ({}, {}, "has no preprocessor_config.json"),
        ({"image_processor_type": "LevitImageProcessor"}, {}, "It is for 'Levit'"),
        ({"size": {"shortest_edge": 8}}, {}, "different sizes"),
        ({"size": {"shortest_edge": 8, "longest_edge": 9}}, {}, "needs height and width"),
        ({"size": 0}, {}, "A size is"),
        ({"size": "large"}, {}, "preprocessor_config.json .* cannot be used"),
        ({"image_mean": [0, 1]}, {}, "cannot be used"),
        ({"image_std": 0}, {}, "no finite pixels"),
        ({}, {"pretrained_cfg": {"input_size": [3, 8, 8]}}, "config.json .* has no 'mean'"),
        ({}, {"pretrained_cfg": TIMM | {"crop_mode": "border"}}, "by 'border'"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(stated, config, message):
    with pytest.raises(ValueError, match=message):
        preprocessing(stated, **config)
