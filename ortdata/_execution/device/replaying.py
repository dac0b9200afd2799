"""What the steppers of a device have in common: replayed programs, and rows in pools."""

import sys
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np

from ortdata._backends import Serialized, can_share_arena, warn_of_cpu
from ortdata._execution.device.staging import Pooled, PoolFeed
from ortdata._execution.feed import Batches, Feed, LoaderFeed
from ortdata._execution.programs import Program, Programs
from ortdata._runtime import Device, DeviceArray, Replayer, Scratch, Wiring

Arrays = Mapping[str, DeviceArray]


class ReplayedProgram(Program):
    """A program that runs as CUDA graphs, one for each wiring."""

    def _load(self, serialized: Serialized, programs: Programs) -> None:
        model, is_open = serialized.model, any(isinstance(f.shape[0], str) for f in self.signature)
        self.nodes = len(model.graph.node)
        self.replayer = Replayer(
            partial(
                programs.session,
                model.SerializeToString(),
                shares_arena=can_share_arena(model.graph),
            ),
            "the batches have too many different shapes" if is_open else None,
        )
        warn_of_cpu(model.graph, self.replayer.nodes_on_cpu())
        self._constants = programs.placed(serialized.constants)

    def wiring(self, inputs: Arrays, outputs: Arrays) -> Wiring:
        offered = {**self._constants, **inputs}
        return Wiring.of({name: x for name, x in offered.items() if name in self._inputs}, outputs)

    def pools(self, batches: Batches) -> dict[str, DeviceArray]:
        return {name: batches.block.arrays[index].pool for index, name in self.fed.items()}


class Staging:
    """Puts what a replay reads at addresses that stay, and says why a step is not replayed."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._scratches: dict[object, Scratch] = defaultdict(partial(Scratch, device))
        self._explained: set[str] | None = None

    def feeding(self, feed: Feed, verbose: bool) -> Feed:
        self._explained = set() if verbose else None
        return PoolFeed(feed._data, self._device) if isinstance(feed, LoaderFeed) else feed

    def pooled(self, batches: Batches) -> Batches:
        """A batch that does not come from a loader is uploaded now."""
        if isinstance(batches.block.arrays[0], Pooled):
            return batches
        arrays = tuple(
            Pooled(host, self.table((index, host.dtype), host))
            for index, host in enumerate(batches.block.arrays)
        )
        return batches._replace(block=batches.block._replace(arrays=arrays))

    def table(self, key: object, values: np.ndarray, lines: int | None = None) -> DeviceArray:
        """The values on the device. With `lines`, they are the start of a table that long."""
        shape = values.shape if lines is None else (lines, *values.shape[1:])
        table = self._scratches[key].shaped(shape, values.dtype)
        (table if lines is None else table[: len(values)]).write(values)
        return table

    def explain(self, program: ReplayedProgram) -> None:
        obstacle = program.replayer.obstacle
        if obstacle and self._explained is not None and obstacle not in self._explained:
            self._explained.add(obstacle)
            print(f"The step runs without a CUDA graph: {obstacle}.", file=sys.stderr)
