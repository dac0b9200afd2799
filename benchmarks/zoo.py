"""Twelve architectures with layers of the usual sizes, though fewer of them than usual.

The kernels are tuned on the first six. The others show how well that carries over, so nothing may
be tuned on them. Each classifies random data, with random weights, and has no padding to skip.
"""

import hashlib
import warnings
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from benchmarks.steps import Work
from ortdata._disk import replacing

_EXPORTS = Path(__file__).parents[1] / "build" / "exports"
_WORDS = 8192

# A module, its inputs by their names, and labels.
Made = tuple[nn.Module, dict[str, torch.Tensor], torch.Tensor]


class Configured(nn.Module):
    """The logits of one of transformers' models."""

    def __init__(self, name: str, **settings: Any) -> None:
        import transformers

        super().__init__()
        kind = getattr(transformers, name)
        self.model = kind(kind.config_class(**settings))

    def forward(self, x: torch.Tensor, tokens: torch.Tensor | None = None) -> torch.Tensor:
        return self.model(x, **{} if tokens is None else {"decoder_input_ids": tokens}).logits


def _of_images(name: str, rows: int, side: int, **settings: Any) -> Made:
    module = Configured(f"{name}ForImageClassification", num_labels=100, **settings)
    return module, {"x": torch.randn(rows, 3, side, side)}, torch.randint(100, (rows,))


def _words(*shape: int) -> torch.Tensor:
    # Above the ids that stand for padding.
    return torch.randint(8, _WORDS, shape)


def _conv_block(before: int, after: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(before, after, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after), nn.ReLU())


def _two_blocks(before: int, after: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(_conv_block(before, after, stride), _conv_block(after, after))


def resnet() -> Made:
    widths = [64, 128, 256, 512]
    return _of_images("ResNet", 8, 128, layer_type="basic", depths=[2] * 4, hidden_sizes=widths)


def mobilenet() -> Made:
    return _of_images("MobileNetV2", 8, 160, classifier_dropout_prob=0.0)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_two_blocks, (3, *widths), widths))
        self.up = nn.ModuleList(_two_blocks(3 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 5, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for block in self.up:
            x = functional.interpolate(x, scale_factor=2.0, mode="bilinear")
            x = block(torch.cat([x, skips.pop()], 1))
        return self.head(x)


def unet() -> Made:
    return UNet(), {"x": torch.randn(4, 3, 80, 80)}, torch.randint(5, (4, 80, 80))


def vit() -> Made:
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    return _of_images("ViT", 4, 224, num_hidden_layers=3, **sizes)


def decoder() -> Made:
    module = Configured(
        "LlamaForCausalLM",
        vocab_size=_WORDS,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        use_cache=False,
    )
    return module, {"x": _words(2, 512)}, _words(2, 512)


class Recommender(nn.Module):
    """As DLRM: the dot products of each two fields' embeddings go through an MLP."""

    def __init__(self, fields: int, ids: int, width: int = 64) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ids, width) for _ in range(fields))
        self.bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, width), nn.ReLU())
        first = nn.Linear(width + (fields + 1) ** 2, 512)
        self.top = nn.Sequential(
            first, nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 2)
        )

    def forward(self, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        x = self.bottom(x)
        fields = torch.stack([x, *(table(ids[:, at]) for at, table in enumerate(self.tables))], 1)
        return self.top(torch.cat([x, (fields @ fields.transpose(1, 2)).triu(1).flatten(1)], 1))


def recommender() -> Made:
    inputs = {"x": torch.randn(1024, 13), "ids": torch.randint(50_000, (1024, 8))}
    return Recommender(8, 50_000), inputs, torch.randint(2, (1024,))


def convnext() -> Made:
    return _of_images("ConvNext", 8, 128, depths=[1, 1, 3, 1], layer_scale_init_value=0.1)


class Detector(nn.Module):
    """A feature pyramid, and one tower that classifies each cell of each level, as in FCOS."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256), width: int = 128) -> None:
        super().__init__()
        self.stem = nn.Sequential(_conv_block(3, 32, 2), _conv_block(32, 32, 2))
        self.stages = nn.ModuleList(map(_two_blocks, (32, *widths), widths, [2] * 3))
        self.lateral = nn.ModuleList(nn.Conv2d(each, width, 1) for each in widths)
        self.smooth = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in widths)
        tower = [nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(32, width), nn.ReLU()]
        self.head = nn.Sequential(*tower, nn.Conv2d(width, 81, 3, padding=1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, levels = self.stem(x), []
        for stage, lateral in zip(self.stages, self.lateral, strict=True):
            levels.append(lateral(x := stage(x)))
        for at in (1, 0):
            levels[at] = levels[at] + functional.interpolate(levels[at + 1], scale_factor=2.0)
        cells = [self.head(smooth(x)) for smooth, x in zip(self.smooth, levels, strict=True)]
        return torch.cat([each.flatten(2).transpose(1, 2) for each in cells], 1)


def detector() -> Made:
    return Detector(), {"x": torch.randn(4, 3, 256, 256)}, torch.randint(81, (4, 1024 + 256 + 64))


def _two_stacks(name: str, **settings: Any) -> nn.Module:
    sizes = {"layers": 2, "attention_heads": 6, "ffn_dim": 1536}
    settings |= {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    kind = f"{name}ForConditionalGeneration"
    return Configured(kind, vocab_size=_WORDS, d_model=384, use_cache=False, **ids, **settings)


def bart() -> Made:
    return _two_stacks("Bart"), {"x": _words(4, 128), "tokens": _words(4, 64)}, _words(4, 64)


def whisper() -> Made:
    inputs = {"x": torch.randn(2, 80, 1000), "tokens": _words(2, 32)}
    return _two_stacks("Whisper", max_source_positions=500), inputs, _words(2, 32)


class WaveNet(nn.Module):
    """Gated causal convolutions, whose dilation doubles from each to the next."""

    def __init__(self, width: int = 64, depth: int = 8) -> None:
        super().__init__()
        self.first, self.head = nn.Conv1d(1, width, 1), nn.Conv1d(width, 256, 1)
        dilated = (nn.Conv1d(width, 2 * width, 3, dilation=2**at) for at in range(depth))
        self.dilated = nn.ModuleList(dilated)
        self.mixers = nn.ModuleList(nn.Conv1d(width, width, 1) for _ in range(depth))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        for dilated, mixer in zip(self.dilated, self.mixers, strict=True):
            value, gate = dilated(functional.pad(x, (2 * dilated.dilation[0], 0))).chunk(2, 1)
            x = x + mixer(value.tanh() * gate.sigmoid())
        return self.head(x.relu()).transpose(1, 2)


def wavenet() -> Made:
    return WaveNet(), {"x": torch.randn(4, 1, 4000)}, torch.randint(256, (4, 4000))


def swin() -> Made:
    return _of_images("Swin", 4, 224, depths=[2, 2], num_heads=[3, 6], drop_path_rate=0.0)


class Architecture(NamedTuple):
    title: str
    make: Callable[[], Made]
    # Within which both sides' losses agree.
    rtol: float = 3e-3
    # The older exporter is the quicker, but cannot trace every model.
    needs_dynamo: bool = False


TUNING = {
    "resnet": Architecture("ResNet-18, 8 images of 128 x 128", resnet),
    "mobilenet": Architecture("MobileNetV2, 8 images of 160 x 160", mobilenet),
    "unet": Architecture("U-Net of widths 32 to 256, 4 images of 80 x 80", unet),
    "vit": Architecture("3 layers of ViT-S, 4 images of 224 x 224", vit),
    "decoder": Architecture(
        "2 Llama layers of width 384, 2 x 512 tokens", decoder, needs_dynamo=True
    ),
    "recommender": Architecture("8 tables of 50,000 x 64, 1,024 rows", recommender),
}
HELD_OUT = {
    "convnext": Architecture("6 blocks of ConvNeXt-T, 8 images of 128 x 128", convnext),
    "detector": Architecture("a feature pyramid of width 128, 4 images of 256 x 256", detector),
    # Each side samples its own masks.
    "bart": Architecture("2 + 2 layers with dropout, 4 x (128 + 64) tokens", bart, 1e-2),
    "whisper": Architecture(
        "2 + 2 layers of Whisper-tiny, 2 x 10 s of sound", whisper, needs_dynamo=True
    ),
    "wavenet": Architecture("8 dilated 1-D convolutions of width 64, 4 x 4,000 steps", wavenet),
    "swin": Architecture("2 stages of Swin-T, 4 images of 224 x 224", swin),
}
MODELS = TUNING | HELD_OUT


def load(name: str) -> Work:
    """The model in training mode. Its file is kept until this one or a library changes."""
    torch.manual_seed(0)
    module, inputs, y = MODELS[name].make()
    origin = Path(__file__).read_text("utf-8") + version("torch") + version("transformers")
    path = _EXPORTS / f"{name}-{hashlib.sha256(origin.encode()).hexdigest()[:12]}.onnx"
    if not path.exists():
        _EXPORTS.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft, warnings.catch_warnings(action="ignore"):
            _export(module, inputs, draft, MODELS[name].needs_dynamo)
    return Work(module, path, {key: x.numpy() for key, x in inputs.items()}, y.numpy())


def _export(module: nn.Module, inputs: dict[str, torch.Tensor], path: Path, dynamo: bool) -> None:
    options: dict[str, Any] = {
        "dynamic_axes": {name: {0: "rows"} for name in inputs},
        "do_constant_folding": False,
        "training": torch.onnx.TrainingMode.PRESERVE,
    }
    if dynamo:
        shapes = [{0: torch.export.Dim.DYNAMIC} for _ in inputs]
        options = {"dynamic_shapes": shapes, "external_data": False, "verbose": False}
    example = tuple(inputs.values())
    torch.onnx.export(module, example, path, input_names=[*inputs], dynamo=dynamo, **options)
