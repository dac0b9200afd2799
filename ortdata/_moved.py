"""Lets a pickle of a Dataset open although the modules that it names have moved."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    "ortdata.data._tables._convert": "ortdata.data._tables.convert",
    "ortdata.data._tables._csv": "ortdata.data._tables.csv",
    "ortdata.data._tables._header": "ortdata.data._tables.header",
    "ortdata.data._tables._layout": "ortdata.data._tables.layout",
    "ortdata.data._tables._options": "ortdata.data._tables.options",
    "ortdata.data._tables._parquet": "ortdata.data._tables.binary",
    "ortdata.data._tables._records": "ortdata.data._tables.records",
    "ortdata.data._tables._source": "ortdata.data._tables.source",
    "ortdata.data._tables._spelling": "ortdata.data._tables.spelling",
    "ortdata.data._tables._survey": "ortdata.data._tables.survey",
    "ortdata.data._tables._table": "ortdata.data._tables.table",
}


class _Redirector:
    """An import hook that answers an old name with the module under its present one."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader) if name in _MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_MOVED[module.__name__])


def install() -> None:
    # First, since the folder of an older install may linger and pass for a namespace package.
    sys.meta_path.insert(0, _Redirector())
