"""Trained adapters under the names and in the layouts that peft loads."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ortdata._adapters.lora import Adaptation
from ortdata._adapters.sites import Values, find_sites
from ortdata._model import Matcher, Model, some_of

_PREFIX = "base_model.model."
# peft adapts a torch.nn.MultiheadAttention as one module, with its output projection inside.
_PACKED_ATTENTION = ".in_proj_weight"


def peft_files(
    model: Model,
    adaptation: Adaptation,
    weights: Mapping[str, np.ndarray],
    trained: Collection[str],
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The content of ``adapter_config.json``, and the arrays of the safetensors file."""
    adapters, lora = adaptation.adapters, adaptation.lora
    if fused := [each.module for each in adapters if each.sites[0].is_fused]:
        raise ValueError(
            f"peft has no module for the fused weights {some_of(fused)}. Save an .onnx_adapter, "
            "or leave them out of LoRA's targets."
        )
    modules = [each.module.removesuffix(_PACKED_ATTENTION) for each in adapters]
    arrays = {}
    for adapter, module in zip(adapters, modules, strict=True):
        path = _inside_wrappers(module, modules)
        arrays[f"{path}.lora_A.weight"] = weights[adapter.a]
        arrays[f"{path}.lora_B.weight"] = weights[adapter.b]
    matcher, sites = Matcher(model), find_sites(model, Values(model))
    for name in set(trained).difference(adaptation.parameters):
        title = matcher.title(name)
        # An exporter renames a Linear's weight because it transposes it.
        is_flipped = name in sites and not sites[name][0].transposed and title != name
        arrays[_inside_wrappers(title, modules)] = weights[name].T if is_flipped else weights[name]
    config = {
        "peft_type": "LORA",
        "r": int(lora.rank),
        "lora_alpha": float(lora.alpha),
        "lora_dropout": float(lora.dropout),
        "target_modules": [each for each in modules if _inside_wrappers(each, modules) == each],
        "inference_mode": True,
    }
    return config, {_PREFIX + name: np.ascontiguousarray(x) for name, x in sorted(arrays.items())}


def _inside_wrappers(path: str, modules: Collection[str]) -> str:
    """peft moves what an adapted module holds into its `base_layer`."""
    parent, _, last = path.rpartition(".")
    if not parent:
        return path
    return _inside_wrappers(parent, modules) + ".base_layer" * (parent in modules) + f".{last}"
