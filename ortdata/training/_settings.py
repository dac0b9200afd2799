"""The choices that a trainer is made with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ortdata._backends import Library, check_kernels, choose_library
from ortdata._execution import check_autodiff, check_precision
from ortdata._onnx.importer import import_model, with_constants, with_text_encoded
from ortdata._onnx.model import Model, ModelSource
from ortdata._options import check_flag
from ortdata._passes.adapters import LoRA
from ortdata._runtime import check_threads, require_device, require_nvrtc
from ortdata._step import LossSource, PenaltySource
from ortdata.optim import Optimizer, check_optimizer


@dataclass(frozen=True)
class Settings:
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

    def __post_init__(self) -> None:
        check_precision(self.precision, self.tf32)
        check_autodiff(self.autodiff)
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
        obstacle = None
        # The CUDA kernels have not yet run on a GPU, so only this argument can choose them.
        if (device := require_device(self.device)).has_own_memory and self.kernels != "native":
            return None
        if device.is_cuda:
            require_nvrtc()
        if self.autodiff != "ortdata":
            obstacle = f"autodiff is {self.autodiff!r}"
        return choose_library(self.kernels, obstacle)

    def with_available_kernels(self) -> "Settings":
        """Stored settings open wherever their kernels cannot run."""
        try:
            self.library()
        except (ValueError, RuntimeError):
            return replace(self, kernels="auto")
        return self

    def imported(self, source: ModelSource) -> Model:
        """The model as a trainer with these settings feeds it."""
        return with_text_encoded(with_constants(import_model(source), self.constants or {}))
