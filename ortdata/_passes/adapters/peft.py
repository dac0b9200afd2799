"""Trained adapters under the names and in the layouts that peft loads."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from ortdata._onnx.model import Model
from ortdata._onnx.parameters import Matcher, is_made_up, joined_weights, some_of, torch_inputs
from ortdata._passes.adapters.lora import Adaptation
from ortdata._passes.adapters.sites import Values, find_sites

# The factors A and B of each module.
_Modules = dict[str, tuple[np.ndarray, np.ndarray]]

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
    sites = find_sites(values := Values(model))
    if changed := _unlike_torchs(model, values, [name for name in besides if name not in sites]):
        raise ValueError(
            f"peft needs each weight as torch holds it, but the exporter has rearranged "
            f"{some_of([matcher.title(name) for name in changed])}, or folded a BatchNorm in. "
            "Save an .onnx_adapter, or do not train those."
        )
    modules = {
        each.module.removesuffix(_PACKED_ATTENTION): (weights[each.a], weights[each.b])
        for each in factors
    }
    attentions = _whole_attentions(map(matcher.title, model.weights), modules)
    modules |= attentions
    arrays = {}
    for module, (a, b) in modules.items():
        path = _inside_wrappers(module, modules)
        arrays[f"{path}.lora_A.weight"], arrays[f"{path}.lora_B.weight"] = a, b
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
    if attentions:
        # peft doubles the output projection's change in a file of an earlier or unknown version.
        config["peft_version"] = "0.22.0"
    return config, {_PREFIX + name: np.ascontiguousarray(x) for name, x in sorted(arrays.items())}


def _without_torch_name(model: Model, adaptation: Adaptation, besides: list[str]) -> list[str]:
    """What has trained under a name that a tool made up, or as one weight where torch has three."""
    matcher = Matcher(model)
    adapted = [matcher.title(adapter.weight) for adapter in adaptation.adapters]
    others = list(map(matcher.title, besides))
    whole = {*(f"{each.module}.weight" for each in adaptation.factors), *others}
    joined = whole.intersection(map(matcher.title, joined_weights(model)))
    return [title for title in (*adapted, *others) if is_made_up(title) or title in joined]


def _unlike_torchs(model: Model, values: Values, names: list[str]) -> list[str]:
    """Those that the exporter computed, as it does a recurrent layer's and a folded Conv's."""
    recorded = torch_inputs(model.skeleton.graph).values()
    is_folded = any(
        each.name.endswith("running_mean") and each.name not in model.weights for each in recorded
    )
    return [
        name
        for name in names
        if is_made_up(name)
        or (is_folded and any(node.op_type.startswith("Conv") for node in values.readers(name)))
    ]


def _whole_attentions(titles: Iterable[str], modules: _Modules) -> _Modules:
    """Both projections of each adapted attention, with zeros for one that was no target."""
    found = {}
    for title in titles:
        attention = title.removesuffix(_PACKED_ATTENTION)
        parts = {attention: 3, f"{attention}.out_proj": 1}
        if attention != title and (adapted := [modules[x] for x in parts if x in modules]):
            a = np.zeros_like(adapted[0][0])
            for part, count in parts.items():
                found[part] = modules.get(part, (a, np.tile(a.T, (count, 1))))
    return found


def _inside_wrappers(path: str, modules: Collection[str]) -> str:
    """peft moves what an adapted module holds into its `base_layer`."""
    parent, _, last = path.rpartition(".")
    if not parent:
        return path
    return _inside_wrappers(parent, modules) + ".base_layer" * (parent in modules) + f".{last}"
