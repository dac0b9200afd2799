"""Graphs, loaded and bound to the state, for the batch shapes that they meet."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from threading import RLock
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from ortdata._backends import STARTS, Library, Serialized, can_share_arena, warn_of_cpu
from ortdata._execution.checks import Checker
from ortdata._execution.compiling import compiled
from ortdata._execution.device.index_check import IndexCheck
from ortdata._execution.feed import Batches
from ortdata._execution.gradient_check import check_gradient
from ortdata._execution.intake import Intake
from ortdata._execution.shape_floors import ShapeFloors
from ortdata._execution.state import State
from ortdata._execution.tally import weighed
from ortdata._ir import ShapeError
from ortdata._runtime import (
    RUNTIME_ERRORS,
    Binding,
    Device,
    DeviceArray,
    DeviceBinding,
    DeviceError,
    Session,
    SessionCache,
    aligned,
    default_threads,
    flushing_denormals,
)
from ortdata._step import (
    Built,
    Field,
    Recipe,
    Signature,
    Specialiser,
    input_names,
    loss_graph,
    metrics_graph,
    next_name,
    prediction_graph,
    require_inputs,
    scoring_names,
)
from ortdata.loader import Rows

Builder = Callable[[Recipe, Signature], Built]
Setup = Callable[["Program"], None]
P = TypeVar("P", bound="Program")

_MAX_PROGRAMS = 12
# On tensors of so few elements, handing work to other threads takes longer than the work.
_ONE_THREAD_UP_TO = 16_384


class Program:
    """One session, with a binding for each side of the state."""

    def __init__(self, built: Built, signature: Signature, programs: "Programs") -> None:
        serialized = programs.compiled(built, signature)
        self._state, self._device = programs.state, programs.device
        self.lock = programs.lock
        self._inputs = {port.name for port in serialized.model.graph.input}
        self._outputs = {port.name for port in serialized.model.graph.output}
        # Whether one call takes a step for each batch of a block.
        self.repeats = STARTS in self._inputs
        self.signature = signature
        self.outputs = {name: tensor.dtype for name, tensor in built.outputs.items()}
        self.domains = built.domains
        # The input for each position in a batch that the graph reads.
        self.fed = {
            at: field.name for at, field in enumerate(signature) if field.name in self._inputs
        }
        with runtime_errors("load the model"):
            self._load(serialized, programs)

    def _load(self, serialized: Serialized, programs: "Programs") -> None:
        threads = programs.threads or (1 if serialized.largest <= _ONE_THREAD_UP_TO else None)
        model = serialized.model
        shares_arena = programs.device.is_cuda and can_share_arena(model.graph)
        session = programs.session(
            model.SerializeToString(), threads=threads, shares_arena=shares_arena
        )
        warn_of_cpu(model.graph, session.nodes_on_cpu())
        state = self._state
        kind = DeviceBinding if programs.device.has_own_memory else Binding
        self.bindings = [kind(session), kind(session)]
        self.share({**programs.placed(serialized.constants), **state.bookkeeping})
        for binding, current, other in zip(
            self.bindings, state.sides, state.sides[::-1], strict=True
        ):
            arrays = current | {next_name(name): array for name, array in other.items()}
            self._bind_all(binding, arrays)

    def share(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Bind these on both sides: as outputs, or as inputs where the graph reads them."""
        with self.lock:
            for binding in self.bindings:
                self._bind_all(binding, arrays)

    def _bind_all(self, binding: Binding, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            if name in self._outputs:
                binding.bind_output(name, array)
            elif name in self._inputs:
                binding.bind_input(name, array)

    def run(self, batch: Batches) -> None:
        """Run one batch, of a graph whose outputs are all bound."""
        with self.lock, runtime_errors("run the model on this batch"):
            binding = self._bind(batch, batch.block.starts[0])
            binding.run_bound(binding.native, None)

    def run_once(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Bind these inputs and outputs, and run. The caller holds the lock."""
        binding = self.bindings[0]
        self._bind_all(binding, arrays)
        binding.run_bound(binding.native, None)

    def _bind(self, batches: Batches, start: int) -> Binding:
        binding, (arrays, _, rows) = self.bindings[self._state.side], batches.block
        if batches.resident and batches.resident[0].device == self._device:
            arrays = batches.resident
        for index, name in self.fed.items():
            binding.bind_input(name, aligned(arrays[index][start : start + rows]))
        return binding

    def each(self, batches: Batches) -> Iterator[list[np.ndarray]]:
        """The outputs for each batch, of a graph that leaves the state as it is."""
        for start in batches.block.starts:
            with self.lock, runtime_errors("run the model on this batch"):
                outputs = self._bind(batches, start).fetch(list(self.outputs))
            yield outputs


class Programs:
    """Builds, compiles and caches a program for each graph and each kind of batch."""

    def __init__(
        self,
        recipe: Recipe,
        state: State,
        device: Device,
        threads: int | None,
        tf32: bool,
        library: Library | None,
    ) -> None:
        self.recipe = recipe
        self.state = state
        self.device = device
        self.threads = threads
        self.library = library
        # Not a method: a program that held this object would keep device memory until a collection.
        path = library.path if library else None
        self.session = partial(Session, device=device, threads=threads, tf32=tf32, library=path)
        self._uploaded: WeakValueDictionary[bytes, DeviceArray] = WeakValueDictionary()
        self.intake = Intake(recipe.objective)
        self._checker = Checker(recipe.objective)
        self._index_check = IndexCheck()
        self._is_unchecked = recipe.autodiff != "ortdata"
        self._cache: SessionCache[Any] = SessionCache(_MAX_PROGRAMS)
        self._specialisers: dict[tuple[Any, ...], Specialiser] = defaultdict(Specialiser)
        self._need_exact_shapes: set[Hashable] = set()
        self._floors = ShapeFloors()
        self._locks: dict[int, RLock] = defaultdict(RLock)

    @property
    def lock(self) -> RLock:
        """Held to use a binding, which crashes if a thread changes it during another's run.

        Each process has its own, as a fork may copy one that is held.
        """
        return self._locks[os.getpid()]

    def compiled(self, built: Built, signature: Signature) -> Serialized:
        threads = self.threads or default_threads()
        return compiled(built, signature, self.state, self.device, self.library, threads)

    def prepare(self, builder: Builder, batches: Batches, setup: Setup | None = None) -> Program:
        """The program for these batches, once their values have passed its checks."""
        return self.prepare_as(Program, builder, batches, setup)

    def prepare_as(
        self, kind: type[P], builder: Builder, batches: Batches, setup: Setup | None = None
    ) -> P:
        arrays, _, rows = batches.block
        names = self._names(builder, batches.source)
        pairs = zip(names, arrays, strict=False)
        exact = tuple(Field(name, x.dtype, (rows, *x.shape[1:])) for name, x in pairs)
        with self.lock:
            program = self._program(builder, exact, setup, kind)
        for source in batches.unchecked:
            self._checker.check(source, self._names(builder, source), program.domains)
            if self.device.has_own_memory:
                self._check_indices(builder, source, rows)
        if self._is_unchecked and builder not in (loss_graph, metrics_graph, prediction_graph):
            self._check_gradient(exact, self.weighed(batches)[0])
        return program

    def weighed(self, batches: Batches) -> tuple[Batches, list[float]]:
        """The batches that count for anything, and what each counts for in the mean loss."""
        terms = self.recipe.objective.terms
        return weighed(batches, terms[0] if len(terms) == 1 else None)

    def _check_indices(self, builder: Builder, source: Rows, rows: int) -> None:
        objective, names = self.recipe.objective, self._names(builder, source)
        outputs = [objective.output] if builder is prediction_graph else objective.scored_outputs
        with self.lock, runtime_errors("run the model on this batch"):
            self._index_check.check(self.recipe, outputs, source, names, rows)

    def _check_gradient(self, exact: Signature, batches: Batches) -> None:
        arrays, starts, rows = batches.block
        for start in starts[:1]:
            batch = {f.name: x[start : start + rows] for f, x in zip(exact, arrays, strict=False)}
            point = batch | self.state.on_host()
            with runtime_errors("run the model on this batch"):
                check_gradient(self.recipe, exact, point, self.device, self.threads)
            self._is_unchecked = False

    def without_batch(self, kind: type[P], builder: Builder, setup: Setup | None = None) -> P:
        return self._program(builder, (), setup, kind)

    def placed(self, constants: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        """Large constants on the device, where every program shares one copy of each."""
        if not self.device.has_own_memory:
            return constants
        return {name: self._upload(array) for name, array in constants.items()}

    def _upload(self, array: np.ndarray) -> DeviceArray:
        key = hashlib.sha1(array.data).digest() + f"{array.dtype}{array.shape}".encode()
        if (uploaded := self._uploaded.get(key)) is None:
            self._uploaded[key] = uploaded = DeviceArray.upload(array, self.device)
        return uploaded

    def shapes_seen(self) -> list[Any]:
        """As JSON. Graphs for exact and for open shapes round differently, so resuming needs it."""
        return [
            [family[0], [[name, dtype.name, list(shape)] for name, dtype, shape in signature]]
            for family, specialiser in self._specialisers.items()
            for signature in specialiser.seen
        ]

    def recall_shapes(self, seen: list[Any]) -> None:
        self._specialisers.clear()
        for graph, fields in seen:
            self._choose(graph, tuple(Field(n, np.dtype(t), tuple(dims)) for n, t, dims in fields))

    def _choose(self, graph: str, exact: Signature) -> Signature:
        family = (graph, *((field.name, field.dtype, len(field.shape)) for field in exact))
        return self._specialisers[family].choose(exact)

    def clear(self) -> None:
        """Forget every graph, as each holds the frozen weights."""
        self._cache.clear()
        self._index_check = IndexCheck()

    def _names(self, builder: Builder, rows: Rows) -> list[str]:
        objective = self.recipe.objective
        if builder is not prediction_graph:
            return scoring_names(objective, rows)
        names = input_names(objective, rows.keys, objective.output_inputs)
        require_inputs(names, objective.output_inputs)
        return names

    def _program(
        self,
        builder: Builder,
        exact: Signature,
        setup: Setup | None,
        kind: type[P],
    ) -> P:
        def load(signature: Signature) -> P:
            program = kind(builder(self.recipe, signature), signature, self)
            if setup is not None:
                setup(program)
            return program

        chosen = self._choose(builder.__name__, exact)
        if chosen != exact and (builder, chosen) not in self._need_exact_shapes:
            self._floors.check((builder, chosen), chosen, exact, partial(builder, self.recipe))
            try:
                return self._cache.get((builder, chosen), lambda: load(chosen))
            except ShapeError:
                # Some operators leave even a rank open unless every length is known.
                self._need_exact_shapes.add((builder, chosen))
        return self._cache.get((builder, exact), lambda: load(exact))


@contextmanager
def runtime_errors(action: str) -> Iterator[None]:
    """Every call into the runtime is made in here."""
    try:
        with flushing_denormals():
            yield
    except DeviceError:
        raise
    except RUNTIME_ERRORS as error:
        raise ValueError(f"ONNX Runtime cannot {action}: {error}") from error
