"""What every back end is."""

import os
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate
from math import prod
from threading import RLock
from typing import Any

import numpy as np

from ortdata._backends.native.library import Library
from ortdata._backends.native.row_cache import Outlook
from ortdata._backends.profiler import Profiler
from ortdata._backends.program import BoundProgram, Program, runtime_errors
from ortdata._backends.program_cache import ProgramCache
from ortdata._backends.serializing import Serialized
from ortdata._backends.state import State
from ortdata._runtime import Device, Session, threads_for
from ortdata._step import (
    BUILDERS,
    Builder,
    Built,
    GraphKind,
    Recipe,
    RunningLoss,
    ScalarTable,
    Shares,
    Signature,
    loss_names,
    sum_shapes,
)
from ortdata.loader import BatchRange, Block, HostStorage, Rows


class GradientSums:
    """The sums of a step that is made from several batches, in one buffer for one all-reduce."""

    def __init__(self, recipe: Recipe) -> None:
        shapes = sum_shapes(recipe)
        sizes = [*map(prod, shapes.values()), 2 * len(loss_names(recipe.objective)), 4]
        self.buffer = np.zeros(sum(sizes), recipe.layout.dtype)
        # The last two are the stepper's: the step's shares of the running loss, and ranks' votes.
        *parts, self.shares, self.votes = np.split(self.buffer, [*accumulate(sizes[:-1])])
        self.views = {name: x.reshape(shapes[name]) for name, x in zip(shapes, parts, strict=True)}


class Backend(ABC):
    """Holds a recipe's state, compiles its graphs, and runs blocks of steps.

    A step is one program, which `take_steps` runs. Where its gradients are summed over several
    batches or ranks it is two: `add_gradients` for each batch, `collect_sums`, and then `update`.
    """

    builders: Mapping[GraphKind, Builder] = BUILDERS
    # Whether `take_steps` and `update` find every state that is not finite.
    checks_each_block = True
    # Why the latest step ran more slowly than this back end can.
    obstacle: str | None = None
    profiler: Profiler | None = None

    def __init__(
        self,
        recipe: Recipe,
        device: Device,
        threads: int | None,
        tf32: bool,
        library: Library | None,
    ) -> None:
        self.recipe, self.device, self.threads, self.library = recipe, device, threads, library
        self.tf32 = tf32
        self.state = self._new_state(recipe.objective.model.weights)
        self.programs, self.outlook = ProgramCache(), Outlook()
        # Not a method: a program that held this object would keep device memory until a collection.
        path = library.path if library else None
        self.session = partial(Session, device=device, threads=threads, tf32=tf32, library=path)
        self._loss_names = loss_names(recipe.objective)
        self._locks: dict[int, RLock] = defaultdict(RLock)

    @property
    def lock(self) -> RLock:
        """Held to use a binding, which crashes if a thread changes it during another's run.

        Each process has its own, as a fork may copy one that is held.
        """
        return self._locks[os.getpid()]

    @cached_property
    def sums(self) -> GradientSums:
        return GradientSums(self.recipe)

    def program(self, kind: GraphKind, exact: Signature, builder: Builder | None = None) -> Any:
        """The program for batches of this signature, which is built if there is none yet."""
        builder = builder or self.builders[kind]
        with self.lock:
            return self.programs.get(kind, builder, self.recipe, exact, partial(self._load, kind))

    def twin(self, profiler: Profiler) -> "Backend":
        """Another with a copy of the state, which builds the same graphs and has them timed."""
        twin = type(self)(self.recipe, self.device, self.threads, False, self.library)
        twin.profiler, twin.session = profiler, partial(profiler.session, self.session)
        # With no share of memory, a frozen front is computed at each step, as in a first epoch.
        twin.outlook.ranks = sys.maxsize
        with self.lock:
            twin.programs.recall_shapes(self.programs.shapes_seen())
            twin.state.load(self.state.steps, self.state.read(slots=True))
            twin.state.rate_scale = self.state.rate_scale
        return twin

    def set_recipe(self, recipe: Recipe) -> None:
        """Build every graph afresh, as each holds the seed and the frozen weights."""
        self.recipe = recipe
        self.programs.clear()

    def next_scalars(self, count: int) -> Any:
        """The scalar inputs of the next so many steps, as a structured array."""
        return self._scalar_table.records(self.state.steps, count, self.state.rate_scale)

    def staged(
        self,
        arrays: tuple[Any, ...],
        resident: Sequence[Any] | None,
        ranges: Sequence[BatchRange],
        order: np.ndarray | None,
    ) -> Iterator[Block]:
        """These batches of a loader's arrays, as blocks that lie where the steps read them."""
        return HostStorage(arrays).blocks(ranges, order)

    def check_indices(self, kind: GraphKind, data: Rows, signature: Signature) -> None:  # noqa: B027
        """Refuse data that gives an index out of range, if the kernels do not."""

    @abstractmethod
    def compile(self, built: Built, signature: Signature) -> Serialized:
        """Run this back end's passes."""

    @abstractmethod
    def take_steps(self, program: Any, block: Block, shares: Shares, loss: RunningLoss) -> bool:
        """Take a step for each batch, and add to the loss. False if one is known to diverge."""

    @abstractmethod
    def add_gradients(self, program: Any, batch: Block, rng_counter: int, is_first: bool) -> None:
        """Add one batch's sums to those of the step under way."""

    @abstractmethod
    def collect_sums(self, is_shared: bool) -> None:
        """Complete the step's sums. Those that are shared with other ranks go to `sums`."""

    @abstractmethod
    def update(self, is_shared: bool) -> tuple[list[float], bool]:
        """Update from the sums. Gives the losses, and False if the step is known to diverge."""

    @abstractmethod
    def _new_state(self, weights: Mapping[str, np.ndarray]) -> State: ...

    @abstractmethod
    def _load(self, kind: GraphKind, built: Built, signature: Signature) -> Program: ...

    @cached_property
    def _scalar_table(self) -> ScalarTable:
        return ScalarTable(self.recipe.optimizer, self.recipe.layout)

    def _session_threads(self, compiled: Serialized) -> int:
        return threads_for(compiled.largest, self.threads)

    def _bound(
        self, built: Built, signature: Signature, compiled: Serialized, **options: Any
    ) -> BoundProgram:
        threads = self._session_threads(compiled)
        with runtime_errors("load the model"):
            session = self.session(compiled.model.SerializeToString(), threads=threads, **options)
        return BoundProgram(built, signature, compiled.model, session, self.state, self.lock)
