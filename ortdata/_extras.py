"""Imports of optional dependencies."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which could not be imported. It comes with the {extra!r} "
            f'extra: run `pip install ".[{extra}]"` in the ortdata folder.'
        ) from error
