"""Recovers the names that weights had before an exporter renamed them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

import onnx

from ortdata._ir import operator_of
from ortdata._onnx.model import Model, all_nodes, readers_of
from ortdata._onnx.parameters.records import (
    SCOPES,
    properties,
    torch_call,
    torch_inputs,
    torch_origins,
)
from ortdata._onnx.parameters.roles import is_view

# What exporters, optimizers and quantizers call a weight whose name they have lost.
_MADE_UP = re.compile(
    r"onnx::|\d+($|_)|(val|_?v|permute|transpose|t|view|slice|cat|expand|unsqueeze)(_\d+)*($|_q)"
    r"|\w*__\d+|\w*Attention_\d+_|/|(auto\.cast|helper|p2o)\.[\w.]*\d$"
)
# What quantizers append to a weight's name.
_QUANTIZED = re.compile(r"(_Transposed)?(_quantized|(_DQ)?_Q\d\w*|_Bnb4)$")
# The genai builder's spellings, and those of the transformers modules that they stand for.
_BUILDER_NAMES = {
    r"\.attn\.(?=\w+\.(MatMul|Add|layernorm)\.)": ".self_attn.",
    r"\.layers\.\d+\.final_norm_layernorm\.": ".norm.",
    r"(\.MatMul|(?<=[qk]_norm)\.layernorm)\.q?weight$|\.qweight$": ".weight",
    r"\.Add\.bias$": ".bias",
}
_JOINED = re.compile(r"(.+?)[._]qkv(_proj)?[._](weight|bias)")
# The names of an attention's three projections, by that of its fourth.
_PROJECTIONS = {
    **dict.fromkeys(["o_proj", "out_proj"], ("q_proj", "k_proj", "v_proj")),
    "o": ("q", "k", "v"),
    "out_lin": ("q_lin", "k_lin", "v_lin"),
}
_BERT_PROJECTIONS = ("query", "key", "value")
# The names of the inputs of operators that are not layers in the table of operators.
_ROWS = {
    "Add": {0: "bias", 1: "bias"},
    "Attention QAttention": {1: "qkv.weight", 2: "qkv.bias"},
    "BiasGelu FastGelu": {1: "bias"},
    "ConvInteger MatMulInteger": {1: "weight"},
    "GatherBlockQuantized": {0: "weight"},
    "MatMulNBits": {1: "weight", 5: "bias"},
    "Mul": {0: "weight", 1: "weight"},
    "QGemm QLinearConv QLinearMatMul": {3: "weight"},
    "DynamicQuantizeLSTM": {1: "weight_ih", 2: "weight_hh", 3: "bias"},
    "QEmbedLayerNormalization": {2: "weight", 3: "weight", 4: "weight"},
}
_ROLES = {op: roles for ops, roles in _ROWS.items() for op in ops.split()}
_FUNCTION_CALL = re.compile(r"(Stateful)?PartitionedCall(_\d+)?")


def source_names(model: Model) -> dict[str, list[str]]:
    """For each weight that has any, its module paths, the most certain first.

    A weight that layers share has a path for each of them. Each of the `joined_weights` has an
    entry too, which lists the names of the whole after its own.
    """
    found = _own_names(model)
    for whole, parts in _joined(model, found).items():
        found |= {part: [part, whole, *found.get(whole, ())] for part in parts}
    return found


def joined_weights(model: Model) -> dict[str, list[str]]:
    """The query's, key's and value's source names, for each weight that a tool made of them."""
    return _joined(model, _own_names(model))


def is_made_up(name: str) -> bool:
    """Whether a tool chose this name, so that it says nothing of a module."""
    return bool(_MADE_UP.match(_QUANTIZED.sub("", name)))


def role_at(node: onnx.NodeProto, index: int) -> str:
    """PyTorch's name for a parameter or a buffer at this input, or nothing."""
    row = operator_of(node)
    statistics = dict(zip(row.statistics, ("running_mean", "running_var"), strict=False))
    roles = {**row.parameters, **statistics} or _ROLES.get(node.op_type, {1: "weight", 2: "bias"})
    return roles.get(index, "")


def layer_weights(model: Model, names: Iterable[str]) -> list[str]:
    """Those of these matrices that some layer takes as its weight, and not as a zero point."""
    clues = _Clues(model)
    roles = {name: [role_at(*use) for use in clues.uses(name)] for name in names}
    found = (name for name, own in roles.items() if any("weight" in role for role in own))
    return [name for name in found if model.weights[name].ndim > 1]


def _own_names(model: Model) -> dict[str, list[str]]:
    clues = _Clues(model)
    found = {name: list(dict.fromkeys(clues.names(name))) for name in model.weights}
    return {name: paths for name, paths in found.items() if paths and paths != [name]}


def _joined(model: Model, sources: dict[str, list[str]]) -> dict[str, list[str]]:
    """A module that torch itself calls `qkv` keeps that name in the file, and is one."""
    titles = {name: sources.get(name, [name])[0] for name in model.weights}
    known, found = set(titles.values()), {}
    for name, title in titles.items():
        if "Attention_" not in name and not re.search(r"\.attn\.qkv_proj\.(MatMul|Add)\.", name):
            continue
        if match := _JOINED.fullmatch(title):
            module, role = match[1], match[3]
            last = next((each for each in _PROJECTIONS if f"{module}.{each}.weight" in known), "")
            parts = _PROJECTIONS.get(last, _BERT_PROJECTIONS)
            found[name] = [f"{module}.{part}.{role}" for part in parts]
    return {name: parts for name, parts in found.items() if known.isdisjoint(parts)}


class _Clues:
    """What a file records of where its weights come from."""

    def __init__(self, model: Model) -> None:
        graph, self._weights = model.skeleton.graph, model.weights
        self._torch_inputs, self._origins = torch_inputs(graph), torch_origins(graph)
        self._is_tensorflow = model.skeleton.producer_name in ("tf2onnx", "keras2onnx")
        self._readers = readers_of(all_nodes(graph.node))

    def names(self, weight: str) -> Iterator[str]:
        if not self._weights[weight].ndim:
            yield from sorted(self._origins.get(weight, ()))
            return
        plain = _QUANTIZED.sub("", weight)
        is_named = not self._is_tensorflow and not is_made_up(weight)
        is_named = is_named and plain in self._origins.get(plain, (plain,))
        if is_named:
            yield _in_torch(plain)
        for node, index in self.uses(weight):
            if not (role := role_at(node, index)):
                continue
            if self._is_tensorflow:
                yield from _tensorflow_names(node, role)
            elif not is_named:
                yield from self._torch_names(plain, node, role)
            elif node.op_type in ("Gemm", "MatMul") and index == 1 and weight not in node.input:
                # Only a tied weight, such as a language model's head, is read through a Transpose.
                yield from [f"{module}.weight"] if (module := module_of(node)) else []
        yield from sorted(self._origins.get(plain, ()))

    def uses(self, value: str) -> Iterator[tuple[onnx.NodeProto, int]]:
        # Its own readers come first: a layer's later calls, which are numbered, read a copy.
        pending = [value]
        while pending:
            readers = self._readers.get(pending.pop(), ())
            yield from (use for use in readers if not is_view(use[0]))
            pending += [node.output[0] for node, at in readers if is_view(node) and not at][::-1]

    def _torch_names(self, weight: str, node: onnx.NodeProto, role: str) -> Iterator[str]:
        read = map(self._torch_inputs.get, torch_call(node).arguments)
        recorded = sorted(self._origins.get(weight, ())) or [each.name for each in read if each]
        if exact := [name for name in recorded if role in name.rpartition(".")[2]]:
            yield from exact
            return
        yield from (name for name in recorded if name not in self._weights)
        if role == "weight":
            yield from self._beside_bias(node)
        if module := module_of(node):
            paths = self._in_full(self._peft_factors.get(module, module)), module
            yield from (f"{path}.{role}" for path in paths)

    @cached_property
    def _peft_factors(self) -> dict[str, str]:
        """TorchScript knows both of peft's factors by their key alone: `default`, `default_1`."""
        uses = (
            node for name, x in self._weights.items() if x.ndim > 1 for node, _ in self.uses(name)
        )
        modules, families = set(map(module_of, uses)), defaultdict(list)
        for module in sorted(modules, key=lambda each: (len(each), each)):
            match = re.fullmatch(r"(.+)\.default(_\d+)?", module)
            if match and f"{match[1]}.base_layer" in modules:
                families[match[1]].append(module)
        return {
            module: f"{parent}.lora_{factor}.default"
            for parent, family in families.items()
            if len(family) == 2
            for module, factor in zip(family, "AB", strict=True)
        }

    def _in_full(self, module: str) -> str:
        """TorchScript's scopes leave out a module that only holds others, and is never called."""
        parts = module.split(".")
        for end in range(len(parts), 0, -1):
            if paths := self._full_paths.get(".".join(parts[:end])):
                return ".".join([*paths, *parts[end:]]) if len(paths) == 1 else module
        return module

    @cached_property
    def _full_paths(self) -> dict[str, set[str]]:
        """What each scope stands for, as the weights in it that have kept their names show."""
        found = defaultdict(set)
        for weight in self._weights:
            path = _QUANTIZED.sub("", weight).split(".")[:-1]
            for node, _ in self.uses(weight):
                scopes, rest = module_of(node).split("."), iter(enumerate(path, 1))
                ends = [next((end for end, part in rest if part == each), 0) for each in scopes]
                if ends[-1] == len(path) > 0:
                    for count, end in enumerate(ends, 1):
                        found[".".join(scopes[:count])].add(".".join(path[:end]))
        return found

    def _beside_bias(self, matmul: onnx.NodeProto) -> Iterator[str]:
        """A bias is never transposed, so it keeps its name where its weight does not."""
        adding = [matmul]
        # A MatMulInteger's sums are cast and scaled first.
        for _ in range(3 if matmul.op_type == "MatMulInteger" else 1):
            adding = [node for each in adding for node, _ in self._readers.get(each.output[0], ())]
        for node in (matmul, *adding) if matmul.op_type != "Mul" else ():
            for name in node.input:
                weight = name.removesuffix("bias") + "weight"
                if name.endswith("bias") and name in self._weights and weight not in self._weights:
                    yield weight


def _in_torch(name: str) -> str:
    for pattern, replacement in _BUILDER_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def layer_of(node: onnx.NodeProto) -> str:
    """The user's name for the layer that the node is part of, or nothing."""
    named = (name for name in node.input if name.endswith((".weight", ".bias")))
    return module_of(node) or next(named, "").rpartition(".")[0]


def module_of(node: onnx.NodeProto) -> str:
    """The path of the torch module that made the node."""
    if scopes := properties(node).get(SCOPES):
        # The modules from the outermost in, and then the node's own name.
        return "".join(re.findall(r"'([^']*)'", scopes)[-2:-1])
    # A fused node has a new name, but the output of the last node that it replaces.
    scoped = next((name for name in (node.name, *node.output) if name.startswith("/")), "")
    # The runtime's optimizers append their own name to that of the node.
    scoped = re.sub(r"(/\w+Fusion)+/?$", "", scoped)
    path: list[str] = []
    for scope in scoped.split("/")[1:-1]:
        # TorchScript repeats a container's name in its items': /blocks.1/blocks.1.0/MatMul.
        if path and scope.startswith(path[-1] + "."):
            path.pop()
        path.append(scope)
    return ".".join(path)


def _tensorflow_names(node: onnx.NodeProto, role: str) -> Iterator[str]:
    """In torch's spelling, in Keras's, and under the scope that the layer's other weights have."""
    scoped = next((name for name in (node.name, *node.output) if "/" in name), "")
    *scopes, op = scoped.split("/")
    while scopes and scopes[-1] in ("Tensordot", "batchnorm", "einsum"):
        scopes.pop()
    if path := ".".join(scope for scope in scopes if not _FUNCTION_CALL.fullmatch(scope)):
        yield f"{path}.{role}"
        in_keras = "kernel" if role == "weight" and not op.lower().startswith("mul") else role
        yield f"{path}.{in_keras}"
        yield "/".join([*scopes, in_keras])
