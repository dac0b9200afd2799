"""Where a Dataset is in its epochs, and its passes under way."""

import itertools
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

from ortdata._excerpts import shorten
from ortdata._formats import DATASET_STATE
from ortdata.data._prefetch.delivery import Delivery
from ortdata.data._prefetch.workers import Workers
from ortdata.data._stage import Stage
from ortdata.loader import DataPosition, check_integer

EpochCallback = Callable[[int], object]


class EpochTracker:
    """A Dataset's position, its epoch callbacks, and the workers that its passes share."""

    def __init__(self) -> None:
        self.position = DataPosition()
        self.on_begin: list[EpochCallback] = []
        self.on_end: list[EpochCallback] = []
        self._unannounced_end: int | None = None
        self._spare_workers: list[Workers] = []
        self._passes: weakref.WeakSet[Generator] = weakref.WeakSet()

    def derive(self) -> "EpochTracker":
        """For a Dataset made from this one: the same epoch and callbacks, from the top."""
        twin = EpochTracker()
        twin.position.move_to(self.position.epoch)
        twin.on_begin, twin.on_end = [*self.on_begin], [*self.on_end]
        return twin

    def start_pass(self, stage: Stage, delivery: Delivery) -> Iterator[Any]:
        self._announce_end()
        return self._track(self._pass(stage, delivery, *self.position.start_pass()))

    def peek(self, stage: Stage, delivery: Delivery) -> Iterator[Any]:
        return self._track(self._elements(stage, delivery, self.position.epoch, 0))

    def close(self) -> None:
        for running in list(self._passes):
            # A callback may call this from inside its own pass.
            if not running.gi_running:  # type: ignore[attr-defined]
                running.close()
        while self._spare_workers:
            self._spare_workers.pop().close()

    def state(self, stage: Stage) -> dict[str, Any]:
        return {
            "version": DATASET_STATE.version,
            "pipeline": stage.describe(),
            "seeds": stage.seeds(),
            "epoch": self.position.epoch,
            "position": self.position.done,
        }

    def restore(self, stage: Stage, state: Mapping[str, Any]) -> Stage:
        """Move to the state's position, and return the stage with the state's seeds."""
        own = self.state(stage)
        if isinstance(state, Mapping) and "version" in state:
            DATASET_STATE.check(state["version"], "The state")
        if not isinstance(state, Mapping) or own.keys() - state.keys():
            raise ValueError(f"This is not a Dataset's state_dict(), which has the keys {[*own]}.")
        if state["pipeline"] != own["pipeline"] or len(state["seeds"]) != len(own["seeds"]):
            raise ValueError(
                f"The state is of the pipeline {shorten(state['pipeline'])}, but this one is "
                f"{shorten(own['pipeline'])}. Build the same pipeline, with the seeds that it "
                "shows."
            )
        seeds = [check_integer(seed, "seed", 0) for seed in state["seeds"]]
        epoch, done = (check_integer(state[key], key, 0) for key in ("epoch", "position"))
        self.position.move_to(epoch, done, resumes=done > 0)
        if seeds == own["seeds"]:
            return stage
        return stage.reseeded(lambda arguments: arguments | {"seed": seeds.pop(0)})

    def _track(self, elements: Generator[Any, None, None]) -> Iterator[Any]:
        self._passes.add(elements)
        return elements

    def _elements(
        self, stage: Stage, delivery: Delivery, epoch: int, start: int
    ) -> Generator[Any, None, None]:
        stage.prepare()
        indices = itertools.count(start) if stage.endless else range(start, stage.length)
        return delivery.elements(stage, indices, epoch, self._spare_workers)

    def _pass(
        self, stage: Stage, delivery: Delivery, epoch: int, start: int
    ) -> Generator[Any, None, None]:
        if start == 0:
            for callback in self.on_begin:
                callback(epoch)
        with closing(self._elements(stage, delivery, epoch, start)) as elements:
            end = None if stage.endless else stage.length
            if end is not None and start >= end:
                self._finish(epoch)
            for done, element in enumerate(elements, start + 1):
                self.position.reach(epoch, done, end)
                if done == end:
                    self._finish(epoch)
                yield element
        self._announce_end()

    def _finish(self, epoch: int) -> None:
        self.position.move_to(epoch + 1)
        self._unannounced_end = epoch

    def _announce_end(self) -> None:
        """Not as the last element is handed out, since the caller has yet to use it."""
        epoch, self._unannounced_end = self._unannounced_end, None
        if epoch is not None:
            for callback in self.on_end:
                callback(epoch)
