"""Recovers the names that weights had before an exporter renamed them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import onnx

from ortdata._onnx.model import Model, all_nodes
from ortdata._onnx.parameters.roles import properties, torch_inputs, torch_origins

# What exporters, optimizers and quantizers call a weight whose name they have lost.
_MADE_UP = re.compile(
    r"onnx::|\d+($|_)|(val|_?v|permute|transpose|t|view|slice|cat|expand|unsqueeze)(_\d+)*($|_q)"
    r"|\w*__\d+|\w*Attention_\d+_|/"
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
# These hand a weight on to the node that uses it.
_CARRIERS = frozenset(
    {"Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Reshape", "Squeeze", "Transpose"}
    | {"Unsqueeze"}
)
_RECURRENT = ("", "weight_ih", "weight_hh", "bias")
_ROLES = {
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _RECURRENT),
    **dict.fromkeys(["Attention", "QAttention"], ("", "qkv.weight", "qkv.bias")),
    **dict.fromkeys(["BiasGelu", "FastGelu"], ("", "bias")),
    "Add": ("bias", "bias"),
    "BatchNormalization": ("", "weight", "bias", "running_mean", "running_var"),
    "Gather": ("weight",),
    "MatMul": ("weight", "weight"),
    "MatMulInteger": ("", "weight"),
    "MatMulNBits": ("", "weight", "", "", "", "bias"),
    "Mul": ("weight", "weight"),
    **dict.fromkeys(["QGemm", "QLinearMatMul"], ("", "", "", "weight")),
}
_USUAL_ROLES = ("", "weight", "bias")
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


def is_quantized_name(name: str) -> bool:
    return bool(_QUANTIZED.search(name)) and not name.endswith("zero_points")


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
        self._readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        for node in all_nodes(graph.node):
            for index, name in enumerate(node.input):
                self._readers[name].append((node, index))

    def names(self, weight: str) -> Iterator[str]:
        if not self._weights[weight].ndim:
            return
        plain = _QUANTIZED.sub("", weight)
        is_named = not self._is_tensorflow and not is_made_up(weight)
        is_named = is_named and plain in self._origins.get(plain, (plain,))
        if is_named:
            yield _in_torch(plain)
        for node, index in self._uses(weight):
            roles = _ROLES.get(node.op_type, _USUAL_ROLES)
            if not (role := roles[index] if index < len(roles) else ""):
                continue
            if self._is_tensorflow:
                yield from _tensorflow_names(node, role)
            elif not is_named:
                yield from self._torch_names(plain, node, role)
            elif node.op_type in ("Gemm", "MatMul") and index == 1 and weight not in node.input:
                # Only a tied weight, such as a language model's head, is read through a Transpose.
                yield from [f"{module}.weight"] if (module := module_of(node)) else []
        yield from sorted(self._origins.get(plain, ()))

    def _uses(self, value: str) -> Iterator[tuple[onnx.NodeProto, int]]:
        # Its own readers come first: a layer's later calls, which are numbered, read a copy.
        readers = self._readers.get(value, ())
        for node, index in sorted(readers, key=lambda use: use[0].op_type in _CARRIERS):
            if node.op_type not in _CARRIERS:
                yield node, index
            elif index == 0:
                yield from self._uses(node.output[0])

    def _torch_names(self, weight: str, node: onnx.NodeProto, role: str) -> Iterator[str]:
        call = properties(node).get("pkg.torch.onnx.fx_node", "")
        read = (self._torch_inputs.get(each) for each in re.findall(r"%(\w+)", call))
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
            node for name, x in self._weights.items() if x.ndim > 1 for node, _ in self._uses(name)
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
            for node, _ in self._uses(weight):
                scopes, rest = module_of(node).split("."), iter(enumerate(path, 1))
                ends = [next((end for end, part in rest if part == each), 0) for each in scopes]
                if ends[-1] == len(path) > 0:
                    for count, end in enumerate(ends, 1):
                        found[".".join(scopes[:count])].add(".".join(path[:end]))
        return found

    def _beside_bias(self, product: onnx.NodeProto) -> Iterator[str]:
        """A bias is never transposed, so it keeps its name where its weight does not."""
        adding = [product]
        # A MatMulInteger's sums are cast and scaled first.
        for _ in range(3 if product.op_type == "MatMulInteger" else 1):
            adding = [node for each in adding for node, _ in self._readers.get(each.output[0], ())]
        for node in (product, *adding) if product.op_type != "Mul" else ():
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
    if scopes := properties(node).get("pkg.torch.onnx.name_scopes"):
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
