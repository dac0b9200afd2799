"""What the flags say of which parameters train."""

import argparse
from typing import Any

from ortdata import LoRA


def choice_of(arguments: argparse.Namespace, usual: list[str] | None = None) -> dict[str, Any]:
    """Trainer's `trainable` and `adapter`. `usual` trains if no flag says otherwise."""
    given = {
        "rank": arguments.lora_rank,
        "alpha": arguments.lora_alpha,
        "targets": arguments.lora_target,
    }
    if settings := {name: value for name, value in given.items() if value is not None}:
        return {"trainable": arguments.trainable, "adapter": LoRA(**settings)}
    return {"trainable": arguments.trainable or usual, "adapter": None}
