"""Where a Dataset is in its epochs, and its passes under way."""

import itertools
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

from ortdata.data._prefetch.delivery import Delivery
from ortdata.data._prefetch.workers import Workers
from ortdata.data._stage import Stage
from ortdata.loader import check_integer

STATE_VERSION = 1

EpochCallback = Callable[[int], object]


class Epochs:
    def __init__(self) -> None:
        self.epoch = self.position = 0
        self.resumes = False
        self.on_begin: list[EpochCallback] = []
        self.on_end: list[EpochCallback] = []
        self._unannounced_end: int | None = None
        self._spare_workers: list[Workers] = []
        self._passes: weakref.WeakSet[Generator] = weakref.WeakSet()

    def derive(self) -> "Epochs":
        """For a Dataset made from this one: the same epoch and callbacks, from the top."""
        twin = Epochs()
        twin.epoch, twin.on_begin, twin.on_end = self.epoch, [*self.on_begin], [*self.on_end]
        return twin

    def move_to(self, epoch: int, position: int = 0) -> None:
        self.epoch, self.position, self.resumes = epoch, position, position > 0

    def start_pass(self, stage: Stage, delivery: Delivery) -> Iterator[Any]:
        self._announce_end()
        start, self.resumes = self.position if self.resumes else 0, False
        self.position = start
        return self._track(self._pass(stage, delivery, self.epoch, start))

    def peek(self, stage: Stage, delivery: Delivery) -> Iterator[Any]:
        return self._track(self._elements(stage, delivery, self.epoch, 0))

    def close(self) -> None:
        for running in list(self._passes):
            # A callback may call this from inside its own pass.
            if not running.gi_running:  # type: ignore[attr-defined]
                running.close()
        while self._spare_workers:
            self._spare_workers.pop().close()

    def state(self, stage: Stage) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "pipeline": stage.describe(),
            "seeds": stage.seeds(),
            "epoch": self.epoch,
            "position": self.position,
        }

    def restore(self, stage: Stage, state: Mapping[str, Any]) -> Stage:
        """Move to the state's position, and return the stage with the state's seeds."""
        own = self.state(stage)
        if isinstance(state, Mapping) and state.get("version", 0) > STATE_VERSION:
            raise ValueError("This state was saved by a later ortdata. Upgrade to load it.")
        if not isinstance(state, Mapping) or own.keys() - state.keys():
            raise ValueError(f"This is not a Dataset's state_dict(), which has the keys {[*own]}.")
        if state["pipeline"] != own["pipeline"] or len(state["seeds"]) != len(own["seeds"]):
            raise ValueError(
                f"The state is of the pipeline {state['pipeline']}, but this one is "
                f"{own['pipeline']}. Build the same pipeline, with the seeds that it shows."
            )
        seeds = [check_integer(seed, "seed", 0) for seed in state["seeds"]]
        self.move_to(*[check_integer(state[key], key, 0) for key in ("epoch", "position")])
        return stage if seeds == own["seeds"] else stage.reseeded(iter(seeds))

    def __reduce__(self) -> tuple[type, tuple[()], dict[str, Any]]:
        return Epochs, (), {k: v for k, v in vars(self).items() if not k.startswith("_")}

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
            for position, element in enumerate(elements, start + 1):
                self.epoch, self.position = epoch, position
                if position == end:
                    self._finish(epoch)
                yield element
        self._announce_end()

    def _finish(self, epoch: int) -> None:
        self.move_to(epoch + 1)
        self._unannounced_end = epoch

    def _announce_end(self) -> None:
        """Not as the last element is handed out, since the caller has yet to use it."""
        epoch, self._unannounced_end = self._unannounced_end, None
        if epoch is not None:
            for callback in self.on_end:
                callback(epoch)
