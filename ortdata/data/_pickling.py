"""A pipeline as plain values, which name no module or class of ours.

It is a list of entries, in which each stage comes after its inputs. An entry has the stage's
`kind`, its `inputs` as places in the list, and its `arguments`. A user's own class of source has
no kind, and is stored as the `object` itself.
"""

from importlib import import_module
from pathlib import Path
from typing import Any

from ortdata._system import PortablePath
from ortdata.data._stage import KINDS, Source, Stage, in_order

Entry = dict[str, Any]


def store(stage: Stage) -> list[Entry]:
    return [_entry(each, inputs) for each, inputs in in_order(stage)]


def _entry(stage: Stage, inputs: list[int]) -> Entry:
    if (kind := type(stage).kind) is None:
        return {"object": stage}
    # Row ids follow from which sources are the same. Datasets that share one share its entry, so
    # that they still share it after one pickle of them all.
    entry = stage.stored_entry if isinstance(stage, Source) else {}
    entry.pop("object", None)
    arguments = {name: _portable(value) for name, value in stage.arguments().items()}
    entry.update(kind=kind, inputs=inputs, arguments=arguments)
    return entry


def _portable(value: object) -> object:
    if isinstance(value, list) and value and isinstance(value[0], Path):
        return list(map(_portable, value))
    return PortablePath(value) if isinstance(value, Path) else value


def restore(entries: list[Entry]) -> Stage:
    stages: list[Stage] = []
    for entry in entries:
        if "object" not in entry:
            if entry["kind"] not in KINDS:
                import_module("ortdata.data._tables")
            inputs = [stages[place] for place in entry["inputs"]]
            entry["object"] = KINDS[entry["kind"]].restore(*inputs, **entry["arguments"])
        stages.append(entry["object"])
    return stages[-1]
