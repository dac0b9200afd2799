"""From an image to a model's input, as its folder states and as transformers or timm computes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from ortdata._folders import Folder
from ortdata._options import check_number

PREPROCESSOR = "preprocessor_config.json"
# Pillow's filters, in the order of their numbers.
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_MAX_PIXELS = 2**26
# A training crop's height and width, each as a share of the usual crop's.
_ZOOM = (0.8, 1.15)

# What each of transformers' image processors takes for a key that the file leaves out.
_USUAL = {"size": 224, "crop_size": 224, "resample": 3, "image_mean": 0.5, "image_std": 0.5}
_USUAL |= {"do_resize": True, "do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}
_CROPPED = {"do_center_crop": True, "default_to_square": False}
_CLIP = _CROPPED | {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_MOBILENET = _CROPPED | {"size": 256, "resample": 2}
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"resample": 2},
    "Beit": {},
    "Siglip": {"default_to_square": False, "size": (224, 224)},
    "DeiT": {"size": 256, "do_center_crop": True},
    "ConvNext": {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": _CROPPED
    | {"crop_size": 256, "do_normalize": False, "do_flip_channel_order": True},
    "EfficientNet": {"size": 346, "crop_size": 289, "include_top": True},
}
_BY_MODEL_TYPE = {name.lower(): name for name in _PROCESSORS} | {"dinov2": "Bit"}
_BY_MODEL_TYPE |= dict.fromkeys(("resnet", "regnet", "convnextv2", "cvt"), "ConvNext")

# (height, width)
Size = tuple[int, int]


@dataclass(frozen=True)
class Preprocessing:
    """Resizes an RGB image, crops its centre, and scales each channel."""

    # A number is the length of the shorter side.
    resize: Size | int
    crop: Size
    resample: int
    # A pixel becomes (pixel * scale - mean) / std.
    scale: float
    mean: Any
    std: Any
    is_bgr: bool = False
    # torchvision rounds half an odd margin to the even side, where transformers rounds it down.
    rounds_margin: bool = False

    def __post_init__(self) -> None:
        for length in (*np.ravel(self.resize).tolist(), *self.crop):
            check_number("A size", length, 1, _MAX_PIXELS**0.5, whole=True)
        check_number("resample", self.resample, 0, len(_FILTERS) - 1, whole=True)
        if not np.isfinite(self._levels).all():
            raise ValueError("Its means and deviations give no finite pixels.")

    @classmethod
    def of(cls, folder: Folder) -> Self:
        stated, config = folder.config(PREPROCESSOR), folder.config("config.json")
        if not (stated or config.get("pretrained_cfg")):
            raise ValueError(
                f"The folder {folder.name!r} has no {PREPROCESSOR}, which says how to resize and "
                'scale images. Copy the model\'s own into it, or write one: {"size": 224, '
                '"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}.'
            )
        try:
            return cls._of_transformers(stated, config) if stated else cls._of_timm(config)
        except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
            reason = f"It has no {error}." if isinstance(error, KeyError) else error
            name = PREPROCESSOR if stated else "config.json"
            raise ValueError(f"The {name} of {folder.name!r} cannot be used. {reason}") from error

    @classmethod
    def _of_transformers(cls, stated: dict[str, Any], config: dict[str, Any]) -> Self:
        name = stated.get("image_processor_type") or stated.get("feature_extractor_type") or ""
        name = name.partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
        name = name or _BY_MODEL_TYPE.get(config.get("model_type", "").replace("_", ""), "ViT")
        if name not in _PROCESSORS:
            raise ValueError(f"It is for {name!r:.80}, but must be for one of {list(_PROCESSORS)}.")
        given: dict[str, Any] = _USUAL | _PROCESSORS[name]
        given |= {key: value for key, value in stated.items() if value is not None}
        resize = _size(given["size"], given.get("default_to_square", True))
        crop = _size(given["crop_size"], True) if given.get("do_center_crop") else resize
        if name == "ConvNext" and isinstance(resize, int):
            crop = (resize, resize)
            resize = int(resize / given["crop_pct"]) if resize < 384 else crop
        if isinstance(crop, int) or not given["do_resize"]:
            raise ValueError("It leaves images in different sizes, but a batch needs one.")
        scale = given["rescale_factor"] if given["do_rescale"] else 1
        mean, std = (given["image_mean"], given["image_std"]) if given["do_normalize"] else (0, 1)
        if name == "EfficientNet":
            mean = np.add(mean, bool(given["do_rescale"] and given.get("rescale_offset")))
            std = np.multiply(std, given["image_std"] if given["include_top"] else 1)
        is_bgr = name == "MobileViT" and given["do_flip_channel_order"]
        return cls(resize, crop, given["resample"], scale, mean, std, is_bgr)

    @classmethod
    def _of_timm(cls, config: dict[str, Any]) -> Self:
        given = config["pretrained_cfg"]
        (_, height, width), mode = given["input_size"], given.get("crop_mode", "center")
        if mode != "squash" and (mode != "center" or height != width):
            raise ValueError(f"It crops {height} x {width} by {mode!r}, which is not supported.")
        larger = [int(length / given.get("crop_pct", 0.875)) for length in (height, width)]
        resize = (larger[0], larger[1]) if mode == "squash" else larger[0]
        resample = _FILTERS.index(given.get("interpolation", "bicubic"))
        levels = 1 / 255, given["mean"], given["std"]
        return cls(resize, (height, width), resample, *levels, rounds_margin=True)

    def reduced(self, image: Any) -> Any:
        """The smaller of the image and its resized form, which give the same `pixels`."""
        height, width = self._resized(image)
        is_larger = image.height * image.width > height * width
        return image.resize((width, height), self.resample) if is_larger else image

    def pixels(self, image: Any, rng: np.random.Generator | None) -> np.ndarray:
        """In float32 and (3, height, width). With `rng`, the crop is random, and may be flipped."""
        whole, crop = np.array(self._resized(image)), np.array(self.crop)
        if rng is None:
            top, left = (np.rint if self.rounds_margin else np.floor)((whole - crop) / 2)
            image = image.resize(whole[::-1].tolist(), self.resample)
            levels = np.asarray(image.crop((left, top, left + crop[1], top + crop[0])))
        else:
            shares = np.minimum(crop * rng.uniform(*_ZOOM, 2) / whole, 1)[::-1]
            start = rng.uniform(0, 1 - shares)
            box = (np.minimum([start, start + shares], 1) * image.size).ravel().tolist()
            levels = np.asarray(image.resize(self.crop[::-1], self.resample, box))
            levels = levels[:, :: rng.choice([1, -1])]
        planes = [table.take(levels[..., at]) for at, table in enumerate(self._levels)]
        return np.stack(planes[::-1] if self.is_bgr else planes)

    def _resized(self, image: Any) -> Size:
        if not isinstance(self.resize, int):
            return self.resize
        height, width = (self.resize * n // min(image.size) for n in image.size[::-1])
        if height * width > _MAX_PIXELS:
            raise ValueError(f"At {image.width} x {image.height} it is too narrow to scale up.")
        return height, width

    @cached_property
    def _levels(self) -> np.ndarray:
        """What each of the 256 levels becomes in each channel."""
        mean, std = (np.broadcast_to(np.float32(x), 3)[:, None] for x in (self.mean, self.std))
        with np.errstate(all="ignore"):
            return ((np.arange(256) * self.scale).astype(np.float32) - mean) / std


def _size(stated: Any, is_square: bool) -> Size | int:
    if isinstance(stated, dict):
        stated = {key: length for key, length in stated.items() if length is not None}
        if stated.keys() not in ({"height", "width"}, {"shortest_edge"}):
            raise ValueError(f"A size is {stated}, but needs height and width, or shortest_edge.")
        return stated.get("shortest_edge") or (stated["height"], stated["width"])
    if not isinstance(stated, list | tuple):
        check_number("A size", stated, 1, whole=True)
        return (stated, stated) if is_square else stated
    height, width = stated
    return height, width
