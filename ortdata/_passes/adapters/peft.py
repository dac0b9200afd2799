"""Trained adapters under the names and in the layouts that peft loads."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from ortdata._onnx.parameters import some_of
from ortdata._passes.adapters.lora import Adaptation, Weights
from ortdata._passes.adapters.torch_layout import FUSED, PACKED_ATTENTION, TorchLayout

# The factors A and B of each module.
Modules = dict[str, tuple[np.ndarray, np.ndarray]]
_PREFIX = "base_model.model."


def peft_files(
    adaptation: Adaptation, weights: Weights, trained: Collection[str]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The content of ``adapter_config.json``, and the arrays of the safetensors file."""
    layout, lora, scale = TorchLayout(adaptation.base), adaptation.lora, adaptation.scale
    modules = _modules(layout, adaptation, weights)
    besides = set(trained).difference(adaptation.parameters)
    # An export of peft's own model holds the copies that it has trained.
    besides |= {
        x for x in layout.weights.values() if ".modules_to_save." in layout.matcher.title(x)
    }
    arrays, whole = _besides(layout, modules, weights, besides)
    for module in [each for each in modules if is_inside(each, whole)]:
        # peft cannot adapt what it saves whole, so the adapter goes into that copy.
        (a, b), (adapter, _) = modules.pop(module), layout.by_module[module]
        delta = b * scale @ a
        name = module if module.endswith(PACKED_ATTENTION) else f"{module}.weight"
        stored = delta if adapter.sites[0].transposed else delta.T
        arrays[name] = arrays[name] + layout.turned(adapter.weight, stored)
    if not modules:
        raise ValueError(
            f"peft would save {some_of(whole)} whole, which leaves it no adapter. Train less "
            "besides the adapter, or save an .onnx_adapter."
        )
    # GPT-2's Conv1D holds its weight as (inputs, outputs).
    sites = (layout.by_module[module][0].sites[0] for module in modules)
    is_conv1d = all(not x.transposed and layout.title(x.weight) == x.weight for x in sites)
    modules = _fused(layout, modules) if layout.may_be_fused else modules
    modules = {name.removesuffix(PACKED_ATTENTION): pair for name, pair in modules.items()}
    modules |= (attentions := _whole_attentions(layout, modules))
    arrays = {_inside_wrappers(name, modules): value for name, value in arrays.items()}
    for module, (a, b) in modules.items():
        path = _inside_wrappers(module, modules)
        arrays[f"{path}.lora_A.weight"], arrays[f"{path}.lora_B.weight"] = a, b
    ranks = {f"^{re.escape(x)}": len(a) for x, (a, _) in modules.items() if len(a) != lora.rank}
    has_biases = any(x.endswith("bias") and not is_inside(x, whole) for x in arrays)
    config = {
        "peft_type": "LORA",
        "r": int(lora.rank),
        "lora_alpha": float(lora.alpha),
        "lora_dropout": float(lora.dropout),
        "rank_pattern": ranks,
        "alpha_pattern": {pattern: scale * rank for pattern, rank in ranks.items()},
        "target_modules": [each for each in modules if _inside_wrappers(each, modules) == each],
        "modules_to_save": whole or None,
        "bias": "all" if has_biases else "none",
        "fan_in_fan_out": is_conv1d,
        "inference_mode": True,
    }
    if attentions:
        # peft doubles the output projection's change in a file of an earlier or unknown version.
        config["peft_version"] = "0.22.0"
    return config, {_PREFIX + name: np.asarray(x, order="C") for name, x in sorted(arrays.items())}


def held_pair(layout: TorchLayout, module: str) -> tuple[str, str, float]:
    """The initializers A and B of a module's adapter in the file, and the scale that it applies."""
    a, b = ([x for x, y in layout.held.items() if y == (module, letter)] for letter in "AB")
    adapter, _ = layout.by_module.get(module, (None, None))
    # DoRA and lora_bias add parameters of their own.
    is_plain = not any(name.startswith(f"{module}.lora_") for name in layout.weights)
    if adapter and is_plain and len(a) == len(b) == len(adapter.factors) == 1:
        values, site = layout.values, layout.sites[b[0]][0]
        y, factors = site.y or "", [site.gain]
        if scaling := values.reader(y, "Mul"):
            stated = (values.numbers(name) or [] for name in scaling.input if name != y)
            y, factors = scaling.output[0], [site.gain * x for each in stated for x in each]
        writer = values.writer(y)
        # An optimizer may have fused the Add into the Gemm.
        is_added = values.reader(y, "Add") or (writer and len(writer.input) == 3)
        if is_added and len(factors) == 1:
            return a[0], b[0], factors[0]
    raise ValueError(
        f"The adapter that the file holds for {some_of([module])} is not one pair of factors "
        "beside one torch module, so peft's format cannot hold it. Use an .onnx_adapter."
    )


def _modules(layout: TorchLayout, adaptation: Adaptation, weights: Weights) -> Modules:
    """The new adapters and the file's own, all for the adaptation's scale."""
    paths = {each.a: module for module, (_, each) in layout.by_module.items()}
    modules = {paths.get(x.a, x.module): (weights[x.a], weights[x.b]) for x in adaptation.factors}
    for module in {x for name, (x, _) in layout.file_factors.items() if weights[name].size}:
        *names, scale = held_pair(layout, module)
        a, b = (weights[x] if layout.sites[x][0].transposed else weights[x].T for x in names)
        b, (new_a, new_b) = b * (scale / adaptation.scale), modules.get(module, (a[:0], b[:, :0]))
        modules[module] = np.concatenate([a, new_a]), np.concatenate([b, new_b], 1)
    for module in modules:
        layout.check_module(module)
    return dict(sorted(modules.items()))


def _besides(
    layout: TorchLayout, modules: Modules, weights: Weights, besides: Collection[str]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays for what else has trained, and the modules that peft must save whole for it."""

    def in_torch(names: Collection[str]) -> dict[str, np.ndarray]:
        for name in names:
            layout.check_weight(layout.weights[name])
        return {x: layout.turned(layout.weights[x], weights[layout.weights[x]]) for x in names}

    def state_of(owner: str) -> dict[str, np.ndarray]:
        return in_torch([name for name in layout.weights if is_inside(name, [owner])])

    names = [name for name, weight in layout.weights.items() if weight in besides]
    arrays = in_torch(names)
    if lost := [layout.title(x) for x in set(besides).difference(map(layout.weights.get, names))]:
        raise ValueError(_NOT_KEPT.format(some_of(sorted(lost))))
    whole: list[str] = []
    adapted = {module.removesuffix(PACKED_ATTENTION): pair for module, pair in modules.items()}
    adapted |= _whole_attentions(layout, adapted)
    for name in names:
        if (owner := name.rpartition(".")[0]) in whole:
            continue
        if name.endswith("bias"):
            # peft keeps biases on their own too, so they need no copy of the weight.
            with suppress(ValueError):
                if owner and owner not in adapted:
                    arrays, whole = arrays | state_of(owner), [*whole, owner]
        elif owner:
            arrays, whole = arrays | state_of(owner), [*whole, owner]
        else:
            raise ValueError(_NOT_KEPT.format(some_of([name])))
    # peft needs every entry of a saved module. Exporters drop a bias of zeros, and this counter.
    for name in (x for x in layout.parameters if x not in arrays and is_inside(x, whole)):
        if (weight := arrays.get(name.removesuffix("bias") + "weight")) is None:
            raise ValueError(_NOT_KEPT.format(some_of([name])))
        sites = layout.sites.get(layout.weights[name.removesuffix("bias") + "weight"])
        arrays[name] = np.zeros(sites[0].outputs if sites else len(weight), weight.dtype)
    for name in [each for each in arrays if each.endswith(".running_mean")]:
        arrays[name.replace("running_mean", "num_batches_tracked")] = np.zeros((), np.int64)
    return arrays, [x for x in whole if not any(x.startswith(f"{outer}.") for outer in whole)]


_NOT_KEPT = (
    "peft keeps what trains besides an adapter as whole modules, but the file shows none that "
    "holds {}. Leave that out of `trainable`, or save an .onnx_adapter."
)


def is_inside(path: str, modules: Collection[str]) -> bool:
    """As peft matches `modules_to_save`: at any depth."""
    return any(f".{module}." in f".{path}." for module in modules)


def _fused(layout: TorchLayout, modules: Modules) -> Modules:
    """With Phi-3's modules. If the model may be a Llama, Llama's stay: peft takes those it has."""
    result = dict(modules)
    for parent in dict.fromkeys(module.rpartition(".")[0] for module in modules):
        for fused, names in FUSED.items():
            parts = [f"{parent}.{name}" for name in names]
            if not (adapted := [part for part in parts if part in modules]):
                continue
            ends = np.cumsum([0, *(len(layout.by_module[part][1].outputs) for part in parts)])
            pads = {part: (ends[i], ends[-1] - ends[i + 1]) for i, part in enumerate(parts)}
            a = np.concatenate([modules[part][0] for part in adapted])
            b = np.concatenate([np.pad(modules[x][1], [pads[x], (0, 0)]) for x in adapted], 1)
            result[f"{parent}.{fused}"] = a, b
            for part in adapted if layout.architecture else ():
                del result[part]
    return result


def _whole_attentions(layout: TorchLayout, modules: Modules) -> Modules:
    """Both projections of each adapted attention, with zeros for one that was no target."""
    found = {}
    for title in layout.weights:
        attention = title.removesuffix(PACKED_ATTENTION)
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
