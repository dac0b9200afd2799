"""The choices that a trainer is made with."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ortdata._backends import Library, check_kernels, choose_library
from ortdata._onnx.importer import import_model, with_constants, with_text_encoded
from ortdata._onnx.model import Model, ModelSource, copy_of, rename_values, replace_all
from ortdata._options import check_flag
from ortdata._passes import Precision
from ortdata._passes.adapters import LoRA
from ortdata._runtime import (
    HAS_TRAINING,
    Device,
    check_threads,
    require_device,
    require_nvrtc,
    require_training,
    with_available_device,
)
from ortdata._step import ENGINES, SCALING_SLOTS, LossSource, PenaltySource, Recipe
from ortdata.optim import Optimizer, check_optimizer

_PRECISIONS = (None, "float16", "bfloat16")


@dataclass(frozen=True)
class TrainerSettings:
    """`Trainer`'s arguments, less the model and the communicator.

    Checkpoints store these fields by name. The default of a field must be what a trainer did
    before the field existed.
    """

    loss: LossSource
    optimizer: Optimizer
    trainable: Sequence[str] | None = None
    output: str | None = None
    penalty: PenaltySource = None
    device: Any = "cpu"
    threads: int | None = None
    seed: int | None = None
    autodiff: str = "ortdata"
    precision: str | None = None
    tf32: bool = True
    kernels: str = "auto"
    adapter: LoRA | None = None
    recompute: bool = False
    constants: Mapping[str, Any] | None = None
    # No argument: whether weights that an exporter has merged are apart. A stored adapter needs to
    # know, as its base file is imported again.
    unties: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.precision, str | None) and self.precision in _PRECISIONS):
            raise ValueError(
                f"precision is {self.precision!r}, but must be 'float16', 'bfloat16' or None."
            )
        if not isinstance(self.tf32, bool):
            raise ValueError(f"tf32 is {self.tf32!r}, but must be True or False.")
        if not (isinstance(self.autodiff, str) and self.autodiff in ENGINES):
            raise ValueError(
                f"autodiff is {self.autodiff!r}, but must be 'ortdata' or 'onnxruntime'."
            )
        if self.autodiff == "onnxruntime":
            require_training("autodiff='onnxruntime'")
        check_optimizer(self.optimizer)
        check_threads(self.threads)
        check_kernels(self.kernels)
        check_flag("recompute", self.recompute)
        if not isinstance(self.adapter, LoRA | None):
            raise TypeError(f"adapter is {self.adapter!r:.80}, but must be ortdata.LoRA(...).")
        if not isinstance(self.constants, Mapping | None):
            raise TypeError(f"constants is {self.constants!r:.80}, but must be a dict by input.")
        if self.constants is not None:
            plain = {name: np.asarray(value).tolist() for name, value in self.constants.items()}
            object.__setattr__(self, "constants", plain)

    def library(self) -> Library | None:
        """The native kernels, unless the standard graph is to run."""
        obstacle = None if self.autodiff == "ortdata" else f"autodiff is {self.autodiff!r}"
        # Today's CUDA kernels have not run on a GPU, so only this argument can choose them.
        if (device := require_device(self.device)).has_own_memory and self.kernels != "native":
            return None
        if device.is_cuda:
            require_nvrtc()
        return choose_library(self.kernels, obstacle)

    @classmethod
    def restored(cls, stored: dict[str, Any], kernels: str | None = None) -> Self:
        """Stored settings, such that they also open where their device or kernels are missing."""
        stored = with_available_device(stored, "This trainer")
        if stored.get("autodiff") == "onnxruntime" and not HAS_TRAINING:
            warnings.warn(
                "This trainer was saved with autodiff='onnxruntime', but onnxruntime-training is "
                "not installed. It continues with autodiff='ortdata'.",
                stacklevel=3,
            )
            stored = stored | {"autodiff": "ortdata"}
        settings = cls(**stored)
        if kernels is None:
            try:
                settings.library()
            except (ValueError, RuntimeError):
                kernels = "auto"
        return replace(settings, kernels=kernels) if kernels else settings

    def with_precision(self, recipe: Recipe, device: Device) -> Recipe:
        if (precision := self.precision) is None:
            return recipe
        if self.autodiff != "ortdata":
            raise ValueError(f"precision={precision!r} needs autodiff='ortdata'.")
        for group in recipe.layout.trained:
            if group.dtype != np.float32:
                raise ValueError(
                    f"precision={precision!r} needs float32 weights, but "
                    f"{next(iter(group.members))!r} is {group.dtype}. Export the model in float32, "
                    "or leave `precision` out."
                )
        # bfloat16 has the range of float32.
        layout = replace(recipe.layout, scaling=SCALING_SLOTS if precision == "float16" else {})
        return replace(recipe, layout=layout, precision=Precision(precision, device.is_cuda))

    def imported(self, source: ModelSource, saved: Collection[str] = ()) -> Model:
        """The model as a trainer with these settings feeds it."""
        model = import_model(source)
        model = model if self.unties else tied(model, saved)
        return with_text_encoded(with_constants(model, self.constants or {}))


def tied(model: Model, saved: Collection[str]) -> Model:
    """The model as up to 0.1: each untied copy that is not `saved` is its original again."""
    if not (originals := {copy: name for copy, name in model.copies.items() if copy not in saved}):
        return model
    skeleton, nodes = copy_of(model.skeleton), [*map(copy_of, model.nodes)]
    for node in (*skeleton.graph.node, *nodes):
        rename_values(node, lambda name: originals.get(name, name))
    stubs = skeleton.graph.initializer
    replace_all(stubs, [stub for stub in stubs if stub.name not in originals])
    weights = {name: x for name, x in model.weights.items() if name not in originals}
    return replace(model, skeleton=skeleton, nodes=nodes, weights=weights, copies={})
