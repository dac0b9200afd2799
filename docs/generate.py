"""Writes api.md from the docstrings, and operators.md from the rule tables: `make docs`."""

import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from onnx import defs

import ortdata
from ortdata._autodiff.rules import LOWERINGS, RULES
from ortdata._ir.schemas import schema_of
from ortdata._onnx.tracing.reach import is_supported

# The page does not change with each release of onnx.
NEWEST_LISTED_OPSET = 24
NOT_CALLED_BY_USERS = (
    ortdata.losses.Tensor,
    ortdata.History,
    ortdata.metrics.ScoredBatch,
    ortdata.callbacks.Run,
    ortdata.data.Dataset,
    ortdata.tabular.Report,
)
# Their subclasses have no methods for users to call.
BASES = (
    ortdata.layers.Layer,
    ortdata.losses.Loss,
    ortdata.metrics.Metric,
    ortdata.callbacks.Callback,
    ortdata.optim.Optimizer,
    ortdata.optim.Schedule,
)
GUIDES = {
    "ortdata": "[loader](loader.md), [training](training.md), [estimators](estimators.md), "
    "[pretrained models](pretrained.md)",
    "ortdata.callbacks": "[training](training.md#callbacks), [checkpoints](checkpoints.md)",
    "ortdata.data": "[data](data.md), [tables](tables.md)",
    "ortdata.layers": "[models](models.md)",
    "ortdata.losses": "[training](training.md#losses)",
    "ortdata.metrics": "[training](training.md#metrics)",
    "ortdata.optim": "[training](training.md#optimizers)",
    "ortdata.tabular": "[models of tables](table-models.md)",
}


class NodeTests(NamedTuple):
    version: str
    right: int
    refused: int


# A slow test holds these to what that release of onnx gives, on the native kernels.
NODE_TESTS = NodeTests("1.24", 1369, 34)


def api() -> Iterator[str]:
    yield "# API reference"
    yield (
        "These names are the public API, and keep working in later releases. Everything else is "
        "private. `help()` on a name describes its parameters. `make docs` writes this page."
    )
    for path, guides in GUIDES.items():
        module = ortdata if path == "ortdata" else getattr(ortdata, path.partition(".")[2])
        yield f"## {path}"
        yield f"Guides: {guides}."
        things = ((name, getattr(module, name)) for name in sorted(module.__all__))
        yield "\n".join(_entry(name, x) for name, x in things if not inspect.ismodule(x))


def _entry(name: str, thing: Any) -> str:
    head = _wrapped(f"- **`{name}{_signature(thing)}`** {_summary(thing)}", indent="  ")
    members = _members(thing) if inspect.isclass(thing) else ()
    return "\n".join([head, *(_wrapped(f"  - {member}", indent="    ") for member in members)])


def _members(kind: type) -> Iterator[str]:
    own = [base for base in kind.__mro__ if base.__module__.startswith("ortdata")]
    if issubclass(kind, Exception) or set(BASES).intersection(own[1:]):
        return
    # scikit-learn adds methods for routing metadata to each subclass.
    names = (name for base in own for name in vars(base) if not name.endswith("_request"))
    for name in sorted({name for name in names if not name.startswith("_")}):
        member = getattr(kind, name)
        if callable(member):
            yield f"`{name}{_signature(member)}` {_summary(member)}"
        elif isinstance(member, property):
            yield f"`{name}` {_summary(member)}"


def _signature(thing: Any) -> str:
    if thing in NOT_CALLED_BY_USERS or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return ""
    parameters = inspect.signature(thing).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub(r"<class '([\w.]+)'>", r"\1", str(inspect.Signature(bare)))


def _summary(thing: Any) -> str:
    return " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split()).replace("``", "`")


def operators() -> Iterator[str]:
    yield "# Operators"
    yield (
        "A gradient can pass through these operators. Any other that the runtime has may stand "
        "where none must pass. `ortdata inspect MODEL` says what would stop a model from training. "
        "`make docs` writes this page."
    )
    yield (
        f"With their float inputs as weights, {NODE_TESTS.right:,} of onnx {NODE_TESTS.version}'s "
        f"own node tests give the expected values and the right gradients, {NODE_TESTS.refused} "
        "are refused with an error, and none is wrong. `python -m tests.differential.node_tests` "
        "lists them. It leaves out those that expect numpy's random draws, and one pooling whose "
        "expected values differ from ONNX Runtime's."
    )
    families = defaultdict(set)
    tabled = LOWERINGS | {("", op): rule.function for op, rule in RULES.items()}
    for (domain, op), function in tabled.items():
        family = function.__module__.rpartition(".")[2].replace("_", " ")
        families[family].add(f"{domain}.{op}" if domain else op)
    yield "## With a rule of their own"
    yield "Each is checked against finite differences, or else the runtime or its distribution."
    rows = (f"| {family} | {', '.join(sorted(ops))} |" for family, ops in sorted(families.items()))
    yield "\n".join(["| family | operators |", "|---|---|", *rows])
    standard = {
        schema.name
        for schema in defs.get_all_schemas_with_history()
        if not schema.domain and schema.since_version <= NEWEST_LISTED_OPSET
    }
    derived = (op for op in standard if ("", op) not in tabled and is_supported(op))
    yield "## Rewritten in those"
    yield "Most go through the function that defines them in the ONNX standard."
    yield ", ".join(sorted(op for op in derived if not schema_of(op).deprecated)) + "."


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 100, subsequent_indent=indent, break_on_hyphens=False)


def _page(parts: Iterator[str]) -> str:
    return "\n\n".join(part if "\n" in part else _wrapped(part) for part in parts) + "\n"


def pages() -> dict[str, str]:
    return {"api.md": _page(api()), "operators.md": _page(operators())}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
