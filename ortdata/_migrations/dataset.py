"""A Dataset's pickle of version 1, which held a pipeline's objects under their Python names."""

import sys
from graphlib import TopologicalSorter
from importlib import import_module
from types import ModuleType
from typing import Any

# Each module of either release, and what a pickle may want from it.
PIPELINE_NAMES = {
    "data._arrays data._sources.arrays": "GivenArrays",
    "data._batch data._transforms.batch": "Batch Unbatch Window",
    "data._cache data._caching.stages": "MemoryCache open_cache",
    "data._delivery data._prefetch.delivery": "Delivery",
    "data._epochs": "Epochs",
    "data._hdf5 data._sources.hdf5": "Hdf5",
    "data._join data._transforms.join": "Concatenate Interleave Repeat",
    "data._map data._transforms.map": "Map Supervised WithIds",
    "data._reorder data._transforms.reorder": "BufferShuffle FileShuffle Part Shuffle Slice",
    "data._sequences data._sources.sequences": "Frames _Usual",
    "data._slicing data._transforms.slicing": "_rows",
    "data._stage": "Layout _relay_over",
    "runtime._devices _runtime.devices": "Device",
}
TABLE_NAMES = {
    "data._tables._parquet data._tables.binary": "FeatherFile NpyFile ParquetFile",
    "data._tables._convert data._tables.convert": "Reading",
    "data._tables._csv data._tables.csv": "CsvFile _Group",
    "data._tables.formats": "open_table",
    "data._tables._header data._tables.header": "Field Header",
    "data._tables.json_lines": "JsonLinesFile",
    "data._tables._layout data._tables.layout": "Layout",
    "data._tables._options data._tables.options": "Options",
    "data._tables._records data._tables.records": "RecordParser",
    "data._tables._source data._tables.source": "TableSource _warn",
    "data._tables._spelling data._tables.spelling": "Form Spelling",
    "data._tables._table data._tables.table": "Table",
    "data._tables.text": "TextFile",
}

# By class: its kind, and the attributes that are its arguments.
_KINDS = {
    "Batch": "batch size drop_remainder pad",
    "BufferShuffle": "buffer_shuffle seed reshuffle buffer",
    "Concatenate": "concatenate n_earlier grouping",
    "FileShuffle": "file_shuffle seed reshuffle within",
    "Frames": "frames root paths numbers prune decode normalize",
    "GivenArrays": "arrays data",
    "Hdf5": "hdf5 path length",
    "Interleave": "interleave cycle block",
    "Map": "map function seed",
    "MemoryCache": "memory_cache block ids layout batch_depth description",
    "Part": "part text",
    "Repeat": "repeat times",
    "Shuffle": "shuffle seed reshuffle",
    "Slice": "slice name start stop step",
    "Supervised": "supervised x y weight",
    "TableSource": "table paths is_parquet options",
    "Unbatch": "unbatch",
    "Window": "window size stride by",
    "WithIds": "with_ids key",
    "open_cache": "disk_cache folder trusted",
}


class _StandIn:
    """Keeps what a pickle gives to a class or function that is gone: `args`, and attributes."""

    __slots__ = ("args",)
    args: tuple[Any, ...]

    def __new__(cls, *args: Any) -> "_StandIn":
        self = super().__new__(cls)
        self.args = args
        return self


def supply_old_names(names: dict[str, str]) -> None:
    """Put a stand-in wherever a name is gone. A class that remains only holds the attributes."""
    for modules, members in names.items():
        for path in (f"ortdata.{module}" for module in modules.split()):
            try:
                module = import_module(path)
            except ModuleNotFoundError:
                module = sys.modules[path] = ModuleType(path)
            for name in set(members.split()) - vars(module).keys():
                setattr(module, name, type(name, (_StandIn,), {}))


def upgrade(old: dict[str, Any]) -> dict[str, Any]:
    """Version 2's state, from a Dataset's attributes."""
    delivery, epochs = vars(old["_delivery"]), vars(old["_epochs"])
    devices = delivery["devices"]
    return {
        "stages": _entries(old["_stage"]),
        "prefetch": delivery["prefetch"],
        "workers": delivery["workers"],
        "devices": [*map(vars, devices)] if type(devices) is tuple else devices and vars(devices),
        "position": (epochs["epoch"], epochs["position"], epochs["resumes"]),
        "on_begin": epochs["on_begin"],
        "on_end": epochs["on_end"],
        "attributes": {name: value for name, value in old.items() if name[0] != "_"},
    }


def _entries(last: Any) -> list[dict[str, Any]]:
    graph: dict[Any, list[Any]] = {}
    for stage in (waiting := [last]):
        if stage not in graph:
            inputs = [*vars(stage).get("earlier", ()), *vars(stage).get("parents", ())]
            graph[stage] = [s.args[1] if type(s).__name__ == "_relay_over" else s for s in inputs]
            waiting += graph[stage]
    order = [*TopologicalSorter(graph).static_order()]
    return [_entry(stage, [*map(order.index, graph[stage])]) for stage in order]


def _entry(stage: Any, inputs: list[int]) -> dict[str, Any]:
    name = type(stage).__name__
    if not type(stage).__module__.startswith("ortdata."):
        return {"object": stage}
    kind, *keys = _KINDS[name].split()
    values = vars(stage) | _renamed(name, vars(stage))
    # Those that were pickled as a call have their arguments in order.
    values |= zip(keys, getattr(stage, "args", ()), strict=False)
    entry = {"kind": kind, "inputs": inputs, "arguments": {key: values.get(key) for key in keys}}
    # Datasets that share a source share its entry.
    return entry if inputs else vars(stage).setdefault("entry", entry)


def _renamed(name: str, old: dict[str, Any]) -> dict[str, Any]:
    if name.endswith("Shuffle"):
        return {"seed": old.get("seed", old["fixed_seed"])}
    if name == "Concatenate":
        return {"n_earlier": len(old["earlier"])}
    if name == "Supervised":
        return dict(zip(("x", "y", "weight"), old["picks"], strict=False))
    if name == "MemoryCache":
        return {
            "block": old["structure"].unflatten(old["columns"]),
            "ids": old["_ids"],
            "layout": [vars(old["_layout"])[key] for key in ("n_ids", "file_starts", "run_starts")],
            "description": old["_description"],
        }
    if name == "TableSource":
        options = dict(vars(old["options"]))
        options |= zip(("columns", "decode", "normalize"), old["choices"], strict=True)
        del options["as_flags"]
        return {"is_parquet": old["kind"].__name__ == "ParquetFile", "options": options}
    return {}
