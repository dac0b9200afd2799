"""Turns a saved adapter, peft's or the runtime's, into weights that `attach` takes."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ortdata._onnx.model import Model
from ortdata._onnx.parameters import some_of
from ortdata._passes.adapters.lora import LoRA, Weights
from ortdata._passes.adapters.peft import Modules, held_pair, is_inside
from ortdata._passes.adapters.targets import FACTOR, Factors, Targets, unwrapped
from ortdata._passes.adapters.torch_layout import FUSED, PACKED_ATTENTION, TorchLayout

# peft's options under which an adapter is more than `B @ A * scale` beside an unchanged weight.
_VARIANTS = re.compile(
    r"use_(?!rslora)\w+|(?!eva|runtime|megatron)\w+_config|alora_\w+|layer_replication|lora_bias"
    r"|target_parameters|trainable_token_indices"
)
# A counter, and the copies of a saved module's bias that bias="all" adds.
_UNUSED = re.compile(r"\.(num_batches_tracked$|original_module\.|modules_to_save\.)")
# The other ways to start, such as PiSSA, change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def from_runtime(base: Model, arrays: Weights, lora: LoRA) -> dict[str, np.ndarray]:
    """The inverse of `runtime_arrays`. The file holds no scale, so `lora` gives one."""
    targets, rest = Targets(base), dict(arrays)
    found = {name: base.weights[name] for name in targets.held}
    for adapter in targets.adapters:
        for each in adapter.factors:
            # A joined matmul's arrays are named after the first of its modules that is adapted.
            down, up = f"{each.a}:down", f"{each.b}:up"
            # A base with inputs for adapters has taken the first choice of names.
            first = f"{each.module}.lora_A.weight:down"
            if first in rest and first in base.weights and not base.weights[first].size:
                down, up = first, f"{each.module}.lora_B.weight:up"
            if down in rest and up in rest:
                a, b = rest.pop(down).T, rest.pop(up).T * (lora.rank / lora.alpha)
                _check_shapes(each.module, a, b, adapter.sites[0].inputs, adapter.sites[0].outputs)
                for part in adapter.factors:
                    rows = b[part.outputs.start : part.outputs.stop]
                    # Each module has its own columns of B. An untrained B does not show which.
                    is_only = part is each and (len(adapter.factors) == 1 or not b.any())
                    if (own := rows.any(0) | is_only).any():
                        found |= {part.a: a[own], part.b: rows[:, own]}
    _check_known([name for name in rest if name not in base.weights])
    return found | rest


def from_peft(
    base: Model, config: Mapping[str, Any], arrays: Weights
) -> tuple[LoRA, dict[str, np.ndarray]]:
    """The adapter's settings and weights. Where a module has a scale of its own, B takes it up."""
    _check_plain(config)
    layout, rank = TorchLayout(base), config["r"]
    lora = LoRA(rank, _scale(config, "", rank) * rank, dropout=config.get("lora_dropout") or 0.0)
    named = {name: value for name, value in arrays.items() if not _UNUSED.search(name)}
    modules: Modules = {}
    for name in [each for each in named if each.endswith(".lora_A.weight")]:
        path = name.removesuffix(".lora_A.weight")
        a, b, module = named.pop(name), named.pop(f"{path}.lora_B.weight"), unwrapped(path)
        # An attention's output projection has its parent's settings.
        b = b * _scale(config, unwrapped(path.partition(".base_layer")[0]), len(a))
        packed = module + PACKED_ATTENTION
        modules[packed if packed in layout.by_module else module] = a, b
    modules = _unfused(layout, modules) if layout.is_from_builder else modules
    _check_known([module for module in modules if module not in layout.by_module])
    # The adapter takes the place of those in the file.
    found = {x: base.weights[x] * (letter == "A") for x, (_, letter) in layout.held.items()}
    for module, (a, b) in modules.items():
        layout.check_module(module)
        adapter, factors = layout.by_module[module]
        _check_shapes(module, a, b, adapter.sites[0].inputs, len(factors.outputs))
        if (module, "A") in layout.held.values():
            found |= _into_held(layout, factors, a, b)
        else:
            found |= {factors.a: a, factors.b: b * (lora.rank / lora.alpha)}
    return lora, found | _whole_weights(layout, named, config.get("modules_to_save") or ())


def _check_plain(config: Mapping[str, Any]) -> None:
    unusual = [key for key, value in config.items() if value and _VARIANTS.fullmatch(key)]
    unusual += ["peft_type"] * (config.get("peft_type") != "LORA")
    unusual += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
    if unusual:
        raise ValueError(
            f"it has {unusual[0]:.50}={config.get(unusual[0])!r:.80}, and only plain LoRA can be "
            "loaded. Merge it into its model with peft, and export that"
        )


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}) if module else {}
    alphas = (x for key, x in patterns.items() if re.match(rf"(.*\.)?({key})$", module))
    alpha = next(alphas, config["lora_alpha"])
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _unfused(layout: TorchLayout, modules: Modules) -> Modules:
    """Phi-3's modules as the genai builder takes them apart, unless the parts are given too."""
    result = {}
    for module, (a, b) in modules.items():
        parent, _, last = module.rpartition(".")
        parts = [f"{parent}.{name}" for name in FUSED.get(last, ())]
        if not parts or not all(part in layout.by_module for part in parts):
            result[module] = a, b
        elif not any(part in modules for part in parts):
            ends = np.cumsum([len(layout.by_module[part][1].outputs) for part in parts])
            for part, rows in zip(parts, np.split(b, ends[:-1]), strict=True):
                if (own := rows.any(0) | (not b.any())).any():
                    result[part] = a[own], rows[:, own]
    return result


def _into_held(layout: TorchLayout, factors: Factors, a: np.ndarray, b: np.ndarray) -> Weights:
    first, second, scale = held_pair(layout, unwrapped(factors.module))
    if (rank := layout.sites[first][0].outputs) != len(a):
        raise ValueError(
            f"it has rank {len(a)} for {some_of([factors.module])}, where the model holds an "
            f"adapter of rank {rank}. Open the model that has no adapters"
        )
    pairs = {first: a, second: b / scale}
    return {name: x if layout.sites[name][0].transposed else x.T for name, x in pairs.items()}


def _whole_weights(
    layout: TorchLayout, named: Weights, saved: Collection[str]
) -> dict[str, np.ndarray]:
    """The saved modules and biases, by initializer."""
    given = {unwrapped(name): value for name, value in named.items()}
    # Exporters drop a bias of zeros.
    missing = (name for name in given if name not in layout.weights)
    _check_known([x for x in missing if not x.endswith("bias") or given[x].any()])
    own, found = layout.model.weights, {}
    values = {x: layout.turned(y, given[x]) for x, y in layout.weights.items() if x in given}
    for name, value in values.items():
        # peft also saves what has not trained, such as the weight of an adapted head.
        weight = layout.weights[name]
        if is_inside(name, saved) or not np.array_equal(value, own[weight]):
            layout.check_weight(weight)
            found[weight] = value
    for name, weight in layout.weights.items():
        value = values.get(name, own[weight])
        if weight in found and not np.array_equal(value, found[weight], equal_nan=True):
            raise ValueError(
                f"it unties {some_of([name])}, which shares its weight in this model. Merge it "
                "into its model with peft, and export that"
            )
    return found


def _check_known(unknown: list[str]) -> None:
    if unknown:
        modules = [match[1] if (match := FACTOR.fullmatch(x)) else x for x in unknown]
        raise ValueError(
            f"this model has no place for {some_of(list(dict.fromkeys(modules)))}. Open the model "
            "that the adapter was trained on"
        )


def _check_shapes(module: str, a: np.ndarray, b: np.ndarray, inputs: int, outputs: int) -> None:
    if (a.shape, b.shape) != ((len(a), inputs), (outputs, len(a))):
        raise ValueError(
            f"its factors for {some_of([module])} have shapes {a.shape} and {b.shape}, but this "
            f"model's layer has {inputs} inputs and {outputs} outputs"
        )
