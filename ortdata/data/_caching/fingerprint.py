"""A hash of all that decides a pipeline's elements, which is the same in every process."""

import copyreg
import dis
import functools
import hashlib
import inspect
import io
import site
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ortdata.data._container import Container
from ortdata.data._stage import CHUNK_BYTES, Relay, Source, Stage, on_new_stack

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...), np.dtype)
# A function may print or take a lock, but neither decides what it returns.
_INERT = (io.IOBase, type(threading.Lock()), type(threading.RLock()))
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_LOADS_MEMBER = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_CLASS_BOOKKEEPING = {"__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__"}
_CLASS_BOOKKEEPING |= {"__slotnames__", "__annotations__", "__dataclass_fields__", "_abc_impl"}
_CLASS_BOOKKEEPING |= {"__annotate_func__", "__annotations_cache__"}


class Unhashable(TypeError):
    pass


def fingerprint(stage: Stage) -> tuple[str, list[Path]]:
    """The hash, and the source files whose content it leaves out."""
    hasher = _Hasher()
    try:
        hasher.add(stage)
    except RecursionError as error:
        raise Unhashable("an object that is nested too deeply") from error
    return hasher.hash.hexdigest(), hasher.files


class _Hasher:
    """Follows a function into its defaults, its closure and the globals that it names.

    A pickle would not do: it gives an importable function by name alone, and its bytes depend on
    the order of sets and on which equal strings happen to be one object.
    """

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.files: list[Path] = []
        self._in_source = False
        # It holds each object too, so that no id is used twice.
        self._seen: dict[int, tuple[int, object]] = {}

    def add(self, value: Any) -> None:
        if isinstance(value, np.ndarray | np.generic):
            self._add_array(value)
        elif type(value) in _PLAIN or isinstance(value, np.dtype):
            self._write(repr(value))
        elif isinstance(value, Path) and self._in_source:
            self._write("file")
            self.files.append(value.absolute())
        elif type(value) in (list, tuple):
            self._write(f"{type(value).__name__} of {len(value)}")
            for item in value:
                self.add(item)
        elif type(value) in (set, frozenset):
            self._write(f"set of {sorted(map(_digest, value))}")
        elif id(value) in self._seen:
            self._write(f"object {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_object(value)

    def _write(self, text: str) -> None:
        self.hash.update(f"{len(text)}:{text}".encode(errors="surrogatepass"))

    def _add_array(self, value: Any) -> None:
        self._write(f"{value.dtype!r} {value.shape}")
        if isinstance(value, np.ma.MaskedArray):
            self.add(value.mask)
        rows = np.atleast_1d(np.asarray(value))
        step = max(1, CHUNK_BYTES * len(rows) // max(rows.nbytes, 1))
        for start in range(0, len(rows), step):
            block = rows[start : start + step]
            if block.dtype.hasobject:
                self.add(block.tolist())
            else:
                self.hash.update(block.tobytes())

    def _add_object(self, value: Any) -> None:
        if not isinstance(value, Stage):
            self.add(_parts(value))
            return
        if isinstance(value, Relay):
            on_new_stack(self.add, value.parent)
            return
        self.add([type(value).__name__, value.seed, value.parents])
        self._in_source = isinstance(value, Source)
        self.add(value.fingerprint())
        self._in_source = False


def _digest(value: object) -> str:
    hasher = _Hasher()
    hasher.add(value)
    return hasher.hash.hexdigest()


def _parts(value: Any) -> object:
    """Simpler values that stand for this one."""
    if type(value) in (dict, Container, types.MappingProxyType):
        return ["mapping", *value.items()]
    if isinstance(value, _INERT):
        return "inert"
    if isinstance(value, types.ModuleType):
        return _release(value.__name__)
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, types.CodeType):
        return _code_parts(value)
    if isinstance(value, type):
        return _class_parts(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return value.fget
    if isinstance(value, functools.cached_property):
        return value.func
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    return _pickled_parts(value)


def _function_parts(function: types.FunctionType) -> object:
    captured = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            captured.append(cell.cell_contents)
    home = function.__globals__.get("__name__")
    if _is_installed(home):
        # What a library's closure or decorator holds may be the user's.
        wrapped = getattr(function, "__wrapped__", None)
        return [_release(home), function.__code__, wrapped, list(map(_if_hashable, captured))]
    code, scope = function.__code__, function.__globals__
    used = {name: scope[name] for name in _names(code, _LOADS_GLOBAL) if name in scope}
    defaults = function.__defaults__, function.__kwdefaults__
    modules = [*captured, *used.values(), *_imported(code)]
    members = list(_members(modules, _names(code, _LOADS_MEMBER), set()))
    return [code, defaults, captured, used, members, vars(function)]


def _if_hashable(value: object) -> object:
    try:
        _parts(value)
    except Unhashable:
        return None
    return value


def _names(code: types.CodeType, operations: tuple[str, ...]) -> list[str]:
    """What these operations name, in this code and in the functions defined inside it."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname in operations]
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return sorted({*names, *(name for nested in inner for name in _names(nested, operations))})


def _imported(code: types.CodeType) -> Iterator[types.ModuleType]:
    """The user's modules that a function imports in its body, which this imports too."""
    for name in _names(code, ("IMPORT_NAME",)):
        with suppress(ImportError, ValueError):
            spec = find_spec(name.partition(".")[0])
            if spec and spec.has_location and not _is_library_file(spec.origin):
                yield from (import_module(name), import_module(spec.name))


def _members(values: list[Any], names: list[str], seen: set[str]) -> Iterator[object]:
    """What `helpers.scale` may stand for, where `helpers` is a module of the user's own."""
    for module in values:
        if not isinstance(module, types.ModuleType) or module.__name__ in seen:
            continue
        seen.add(module.__name__)
        if not _is_installed(module.__name__):
            found = [vars(module)[name] for name in names if name in vars(module)]
            yield from (*found, *_members(found, names, seen))


def _code_parts(code: types.CodeType) -> object:
    # File names and line numbers are left out, so that moving a function keeps the cache.
    signature = code.co_argcount, code.co_kwonlyargcount, code.co_varnames
    body = code.co_code, code.co_consts, code.co_names, code.co_exceptiontable
    return [sys.implementation.cache_tag, signature, body]


def _class_parts(cls: type) -> object:
    if _is_installed(cls.__module__):
        return [_release(cls.__module__), cls.__qualname__]
    members = {
        name: member
        for name, member in vars(cls).items()
        if name not in _CLASS_BOOKKEEPING and not inspect.ismemberdescriptor(member)
    }
    return [cls.__qualname__, cls.__bases__, {k: _if_hashable(v) for k, v in members.items()}]


def _pickled_parts(value: Any) -> object:
    if hasattr(value, "__dlpack__") and hasattr(value, "detach"):
        # A torch tensor's pickle holds the address of its storage.
        return value.detach().cpu().numpy()
    reduce = copyreg.dispatch_table.get(type(value), lambda _: value.__reduce_ex__(4))
    try:
        reduced: Any = reduce(value)
    except Exception as error:
        raise Unhashable(f"an object of type {type(value).__qualname__}") from error
    if isinstance(reduced, str):
        module = getattr(value, "__module__", None)
        return [_release(module), reduced, getattr(value, "__wrapped__", None)]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced)]


def _release(module: str | None) -> list[object]:
    """The main script has another name in a child process."""
    if module in ("__main__", "__mp_main__"):
        return ["__main__"]
    package = sys.modules.get((module or "").partition(".")[0])
    return [module, str(getattr(package, "__version__", ""))]


def _is_installed(module: str | None) -> bool:
    """Whether this is a library, for whose code its name and version stand."""
    if module not in sys.modules or module in ("__main__", "__mp_main__"):
        return False
    if module.partition(".")[0] in ("ortdata", *sys.builtin_module_names):
        return True
    file = getattr(sys.modules[module], "__file__", None)
    return file is not None and _is_library_file(file)


@functools.cache
def _is_library_file(file: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(Path(file).resolve().is_relative_to(Path(folder).resolve()) for folder in folders)
