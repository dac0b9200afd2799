"""Trained adapters under the names and in the layouts that peft loads."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ortdata._adapters.lora import Adaptation
from ortdata._adapters.sites import Values, find_sites
from ortdata._model import Matcher, Model, is_made_up, joined_weights, some_of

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
    factors, lora, matcher = adaptation.factors, adaptation.lora, Matcher(model)
    besides = sorted(set(trained).difference(adaptation.parameters))
    if unknown := _without_torch_name(model, adaptation, besides):
        raise ValueError(
            f"peft needs each weight's name in torch, but the file does not show that of "
            f"{some_of(unknown)}. Save an .onnx_adapter, or do not train those."
        )
    modules = [each.module.removesuffix(_PACKED_ATTENTION) for each in factors]
    arrays = {}
    for each, module in zip(factors, modules, strict=True):
        path = _inside_wrappers(module, modules)
        arrays[f"{path}.lora_A.weight"] = weights[each.a]
        arrays[f"{path}.lora_B.weight"] = weights[each.b]
    sites = find_sites(Values(model))
    for name in besides:
        title = matcher.title(name)
        # An exporter renames a Linear's weight because it transposes it.
        is_flipped = name in sites and not sites[name][0].transposed and title != name
        arrays[_inside_wrappers(title, modules)] = weights[name].T if is_flipped else weights[name]
    targets = [each for each in modules if _inside_wrappers(each, modules) == each]
    config = {
        "peft_type": "LORA",
        "r": int(lora.rank),
        "lora_alpha": float(lora.alpha),
        "lora_dropout": float(lora.dropout),
        "target_modules": targets,
        "inference_mode": True,
    }
    return config, {_PREFIX + name: np.ascontiguousarray(x) for name, x in sorted(arrays.items())}


def _without_torch_name(model: Model, adaptation: Adaptation, besides: list[str]) -> list[str]:
    """What has trained under a name that a tool made up, or as one weight where torch has three."""
    matcher = Matcher(model)
    adapted = [matcher.title(adapter.weight) for adapter in adaptation.adapters]
    others = list(map(matcher.title, besides))
    whole = {*(f"{each.module}.weight" for each in adaptation.factors), *others}
    joined = whole.intersection(map(matcher.title, joined_weights(model)))
    return [title for title in (*adapted, *others) if is_made_up(title) or title in joined]


def _inside_wrappers(path: str, modules: Collection[str]) -> str:
    """peft moves what an adapted module holds into its `base_layer`."""
    parent, _, last = path.rpartition(".")
    if not parent:
        return path
    return _inside_wrappers(parent, modules) + ".base_layer" * (parent in modules) + f".{last}"
