"""The back end of ortdata's own CPU kernels."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ortdata._backends.compilation import CompileOptions
from ortdata._backends.native.front import FrontRunner, is_cut
from ortdata._backends.native.lowering import NATIVE, STARTS
from ortdata._backends.native.row_cache import RowCache
from ortdata._backends.native.state import InPlaceState
from ortdata._backends.portable.backend import PortableBackend
from ortdata._backends.program import EMBED_UP_TO, BoundProgram, has_runtime_nodes
from ortdata._backends.serializing import Serialized, serialize
from ortdata._passes import marked_front
from ortdata._step import Built, GraphKind, Signature, next_name
from ortdata.loader import Block


class NativeBackend(PortableBackend):
    """Updates the state in place, and takes a small model's whole block of steps in one call."""

    state: InPlaceState

    def compile(self, built: Built, signature: Signature) -> Serialized:
        assert self.library is not None
        updates = all(next_name(name) in built.outputs for name in self.state.current)
        options = CompileOptions(
            self.threads,
            in_place=self.state.update if updates else None,
            paging=self._paging(built, signature) if updates else {},
            marked=self.profiler.instructions if self.profiler else None,
        )
        return serialize(built.outputs, NATIVE, options, embed_up_to=EMBED_UP_TO)

    def _paging(self, built: Built, signature: Signature) -> dict[str, str]:
        """A step's inputs are the batch, the state, and the scalars of that step."""
        if not signature or any(0 in field.shape for field in signature) or is_cut(built):
            return {}
        graph = next(iter(built.outputs.values())).graph
        scalars = {x.name: "step" for x in graph.inputs if x.name not in self.state.current}
        return scalars | {field.name: "rows" for field in signature}

    def _steps(self, program: BoundProgram, block: Block) -> Any:
        if program.front is not None:
            return self._steps_behind_front(program, block)
        if STARTS not in program.inputs:
            return super()._steps(program, block)
        (arrays, starts, _), first = block, self.state.steps
        records = self.next_scalars(len(starts))
        losses = np.zeros((len(program.losses), len(starts)), program.losses.dtype)
        columns = {name: records[name].copy() for name in records.dtype.names}
        columns |= {name: arrays[index] for index, name in program.fed.items()}
        columns |= zip(self._loss_names, losses, strict=True)
        program.run(columns | {STARTS: np.asarray(starts, np.int64)})
        return losses[:, : self.state.steps - first + 1].tolist()

    def _steps_behind_front(self, program: BoundProgram, block: Block) -> Any:
        found = []
        for step, start in enumerate(block.starts, self.state.steps):
            self._scalars[...] = self.next_scalars(1)
            program.run(program.batch(block.arrays, start, block.rows))
            found.append(program.losses.tolist())
            if not self._commit(step, program.losses[0]):
                break
        return list(zip(*found, strict=True))

    def _commit(self, step: int, loss: float) -> bool:
        """The library has counted the step, unless it has refused it."""
        return self.state.steps > step

    def _is_sound(self, steps: int) -> bool:
        return self.state.steps == steps

    def _new_state(self, weights: Mapping[str, np.ndarray]) -> InPlaceState:
        return InPlaceState(self.recipe.layout, weights)

    def _session_threads(self, compiled: Serialized) -> int:
        """Regions run on the library's pool, so only other nodes need one of the runtime's."""
        return super()._session_threads(compiled) if has_runtime_nodes(compiled.model) else 1

    def _load(self, kind: GraphKind, built: Built, signature: Signature) -> BoundProgram:
        runner = None
        if front := marked_front(built.outputs.values()):
            load = partial(super()._load, GraphKind.PREDICTION)
            runner = FrontRunner(front, signature, load, self.state, RowCache(self.outlook))
        program = super()._load(kind, built, signature)
        program.front = runner
        program.share(self.state.bookkeeping)
        return program
