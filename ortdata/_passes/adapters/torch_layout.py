"""How a file's weights lie in the torch model that it came from, as far as the file shows."""

import re
from functools import cached_property

import numpy as np
import onnx

from ortdata._ir import Kind, operator_of
from ortdata._onnx.model import Model
from ortdata._onnx.parameters import folded_from, is_made_up, module_of, some_of, torch_inputs
from ortdata._passes.adapters.targets import Targets, unwrapped

# peft adapts a torch.nn.MultiheadAttention as one module, with its output projection inside.
PACKED_ATTENTION = ".in_proj_weight"
# The modules of Phi-3, each of which the genai builder takes apart into Llama's.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# The builder gives every model Llama's names. These architectures have them in torch too.
_LIKE_LLAMA = re.compile(r"llama|mistral|qwen[23]|gemma[23]?(_text)?|granite|olmo|smollm3|nemotron")
_BUILDER_WEIGHT = re.compile(r"model\.layers\.\d+\.attn\.\w+\.MatMul\.")
# A node that has absorbed the next one keeps that one's output, by its name or its record.
_ABSORBED = re.compile(r"(^|/)(BatchNormalization|getitem|mul|div)(_\d+)?(_output_\d+)?$", re.I)
_ABSORBED_NORM = re.compile(r"BnFusion|FuseBatchNorm|target=torch\.ops\.aten\.\w*batch_norm")
_REARRANGED = re.compile(r"(t|transpose|permute|_?to(_copy)?)(_\d+)?")


class TorchLayout(Targets):
    """Gives weights the names and the orientation that they have in torch, or refuses to."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.is_from_builder = any(map(_BUILDER_WEIGHT.match, model.weights))

    @cached_property
    def architecture(self) -> str | None:
        """Of a builder's file. Only the configuration beside it tells Phi-3 from Llama."""
        config = self.model.folder.config("genai_config.json") if self.is_from_builder else {}
        return str(config["model"]["type"]) if config else None

    @property
    def may_be_fused(self) -> bool:
        return self.is_from_builder and self.architecture in (None, "phi3")

    @cached_property
    def weights(self) -> dict[str, str]:
        """The initializer for each name in torch. A tied weight has two names."""
        arrays = (name for name, x in self.model.weights.items() if x.ndim)
        found = {self.title(name): name for name in arrays if name not in self.file_factors}
        for weight in self.sites:
            if len(owners := self._owners(weight)) > 1:
                found |= {f"{module}.weight": weight for module in sorted(owners)}
        return found

    @cached_property
    def parameters(self) -> list[str]:
        """All of the torch model's, if the exporter has listed them."""
        listed = torch_inputs(self.model.skeleton.graph).values()
        return [unwrapped(each.name) for each in listed if each.kind == "PARAMETER"]

    def title(self, weight: str) -> str:
        return unwrapped(self.matcher.title(weight))

    def turned(self, weight: str, value: np.ndarray) -> np.ndarray:
        """From the file's orientation to torch's, or back."""
        # An exporter renames a Linear's weight because it transposes it.
        is_renamed = weight in self.sites and self.matcher.title(weight) != weight
        return value.T if is_renamed and not self.sites[weight][0].transposed else value

    def check_module(self, module: str) -> None:
        """Refuse an adapter that would not act in peft as it does here."""
        adapter, factors = self.by_module[module]
        weight, title = adapter.weight, self.title(factors.weight)
        is_in_linear = title.endswith((".weight", PACKED_ATTENTION)) or not self._has_modules
        if is_made_up(title) or not is_in_linear or factors.weight in self.joined:
            _refuse("the file does not show that of {}", title)
        if not (self.architecture in (None, "phi3") or _LIKE_LLAMA.fullmatch(self.architecture)):
            _refuse(f"the genai builder has renamed {{}}, as all of a {self.architecture}", title)
        if self._is_computed(weight):
            _refuse(_COMPUTED, title)
        if len(self._owners(weight)) > 1 and len(adapter.sites) > 1:
            _refuse("several modules share {}, of which peft would adapt one", title)
        matmul = self.values.writer(adapter.sites[0].y or "")
        is_packed = f"{module.removesuffix('.out_proj')}{PACKED_ATTENTION}" in self.weights
        is_packed = is_packed or module.endswith(PACKED_ATTENTION)
        if matmul and not is_packed and _is_outside(matmul, module):
            _refuse("the model reads {} without calling its module", title)

    def check_weight(self, weight: str) -> None:
        """Refuse a weight whose values are not those of a parameter in torch."""
        title = self.title(weight)
        if is_made_up(title) or weight in self.joined:
            _refuse("the file does not show that of {}", title)
        if self.values.is_quantized(weight) and weight in self.sites:
            _refuse("{} is quantized", title)
        is_fused = self.may_be_fused and any(f".{x}." in title for y in FUSED.values() for x in y)
        # The builder adds 1 to the scales of Gemma's norms.
        may_be_gemma = self.is_from_builder and (self.architecture or "gemma").startswith("gemma")
        is_rearranged = is_made_up(weight) and weight not in self.sites
        is_shifted = may_be_gemma and "norm" in title
        if is_fused or is_shifted or is_rearranged or self._is_computed(weight):
            _refuse(_COMPUTED, title)

    def _owners(self, weight: str) -> set[str]:
        """The modules that use a weight. TorchScript numbers one module's later calls."""
        scopes = {unwrapped(module_of(node)) for node in self.values.users(weight)} - {""}
        firsts = {scope: re.sub(r"_\d+(?=\.|$)", "", scope) for scope in scopes}
        return {first if first in scopes else scope for scope, first in firsts.items()}

    @cached_property
    def _has_modules(self) -> bool:
        return any(name.endswith(".weight") for name in self.weights)

    @cached_property
    def _folded_from(self) -> dict[str, list[str] | None]:
        return {value.name: folded_from(value) for value in self.model.skeleton.graph.value_info}

    def _is_computed(self, weight: str) -> bool:
        """Whether a tool has folded something into the weight, such as a scale or a BatchNorm."""
        if sources := self._folded_from.get(weight):
            steps = [name for name in sources if not _REARRANGED.fullmatch(name)]
            if len(steps) > 1 or weight not in self.sites or not is_made_up(weight):
                return True
        # TorchScript gives a Gemm the parameter itself, unless it has computed another.
        if weight.startswith("onnx::Gemm") or _ABSORBED_NORM.search(weight):
            return True
        sites = self.sites.get(weight, [])
        nodes = [self.values.writer(site.y or "") for site in sites if site.gain == 1]
        nodes += [x for x in self.values.readers(weight) if operator_of(x).kind in Kind.LINEAR]
        return any(
            _ABSORBED.search(node.output[0])
            or any(_ABSORBED_NORM.search(x.value) for x in node.metadata_props)
            for node in filter(None, nodes)
        )


_COMPUTED = "the exporter has rearranged {}, or folded a BatchNorm or a scale into it"


def _is_outside(matmul: onnx.NodeProto, module: str) -> bool:
    """Whether the exporter records that a module around this one made the node."""
    is_recorded = re.fullmatch(r"(/.*)?/(Gemm|MatMul)(_\d+)?", matmul.name) or any(
        each.key.endswith("name_scopes") for each in matmul.metadata_props
    )
    scope = unwrapped(module_of(matmul))
    return bool(is_recorded) and (module.startswith(f"{scope}.") or not scope)


def _refuse(reason: str, title: str) -> None:
    reason = reason.replace("{}", some_of([title]))
    raise ValueError(
        f"peft needs each weight's name and values in torch, but {reason}. Leave that one out of "
        "`targets` and `trainable`, or use an .onnx_adapter."
    )
