"""Gathers a region's stages into launches. Stages that do not read each other share one."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate

from onnx import helper

from ortdata._backends.cuda import elements
from ortdata._backends.cuda.inlining import inline
from ortdata._backends.cuda.rows import by_rows
from ortdata._backends.cuda.stages import THREADS, LaunchPart, parameter
from ortdata._backends.cuda.sums import summed
from ortdata._backends.native.assembler import Instruction
from ortdata._backends.native.buffers import Buffer
from ortdata._ir import is_static, product

STAGES: dict[str, Callable[..., list[LaunchPart]]] = {
    "chain": elements.chain,
    "copy": elements.copy,
    "cross_entropy": by_rows("cross_entropy", [2, 3]),
    "gather": elements.gather,
    "integers": elements.integers,
    "softmax": by_rows("softmax", [1]),
    "stages": lambda stages, *_: stages,
    "standardise": by_rows("standardise", [1, 2]),
    "standardise_gradient": by_rows("standardise_gradient", [3]),
    "sum": summed,
}
# A kernel's arguments may take 32,764 bytes since CUDA 12.1. This many take a quarter of that.
_MAX_ARGUMENTS = 1024
# A large GPU runs so many blocks at once only if they need few registers and no shared memory.
_MANY_BLOCKS = 512


class Launch:
    """One kernel, which gives each stage a range of its blocks."""

    def __init__(self, stages: Sequence[LaunchPart]) -> None:
        used = dict.fromkeys(x for stage in stages for x in stage.arguments)
        written = {x for stage in stages for x in stage.written}
        self.inputs, self.outputs = ([x for x in used if (x in written) == w] for w in (0, 1))
        self._places = {x: at for at, x in enumerate([*self.inputs, *self.outputs])}
        *firsts, self._blocks = accumulate((stage.blocks for stage in stages), initial=0)
        functions: dict[str, int] = {}
        calls = []
        for stage, first in zip(stages, firsts, strict=True):
            number = functions.setdefault(stage.definition(), len(functions))
            given = ", ".join(f"a{self._places[x]}" for x in stage.arguments)
            call = f"return NAME_{number}(block - {first}, shared, {given});"
            calls.append(f"if (block < {first + stage.blocks}) {call}")
        parameters = ", ".join(parameter(x, x in written, f"a{i}") for x, i in self._places.items())
        lines = [
            *(f"__forceinline__ void NAME_{number}{text}" for text, number in functions.items()),
            f'extern "C" __global__ void __launch_bounds__(kThreads) NAME({parameters}) {{',
            f"__shared__ float shared[{max(1, *(stage.shared for stage in stages))}];",
            "const int block = blockIdx.x;",
            *calls,
            "}",
        ]
        source = "\n".join(lines)
        # Equal layers, and the steps of one replay, share a kernel.
        self.name = f"ortdata_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
        self.source = source.replace("NAME", self.name)

    def program(self, device: str) -> str:
        """What the library's node reads."""
        words = [f"{self.name}@{device}", self._blocks, THREADS, len(self.inputs)]
        for x in self.inputs:
            size = product(x.shape) if is_static(x.shape) else -1
            words += [helper.np_dtype_to_tensor_dtype(x.dtype), size]
        words.append(len(self.outputs))
        for x in self.outputs:
            words += [len(x.shape), *x.shape]
        return " ".join(map(str, words))


def launches(regions: Sequence[Sequence[Instruction]]) -> list[list[Launch]]:
    """Those of each region."""
    stages = [[x for each in own for x in STAGES[each.kernel](*each.arguments)] for own in regions]
    needless = inline([stage for own in stages for stage in own])
    return [_scheduled([x for x in own if x.written and x not in needless]) for own in stages]


def _scheduled(stages: Sequence[LaunchPart]) -> list[Launch]:
    """Each stage runs as late as it can, so a step's last launch updates every weight."""
    # For each buffer, how many launches must follow the one that writes it.
    lead: dict[Buffer, int] = defaultdict(int)
    waves: dict[int, list[LaunchPart]] = defaultdict(list)
    for stage in reversed(stages):
        wave = max(lead[x] for x in stage.written)
        waves[wave].append(stage)
        for x in stage.inputs:
            lead[x] = max(lead[x], wave + 1)
    return [Launch(part) for wave in sorted(waves)[::-1] for part in _parts(waves[wave][::-1])]


def _parts(stages: Sequence[LaunchPart]) -> list[list[LaunchPart]]:
    """Cut where the arguments grow too many, but not between the writers of one buffer."""
    tiled, others = ([x for x in stages if bool(x.shared) == has] for has in (True, False))
    if tiled and sum(stage.blocks for stage in others) > _MANY_BLOCKS:
        return _parts(tiled) + _parts(others)
    together: dict[frozenset[Buffer], list[LaunchPart]] = defaultdict(list)
    # The longest start first.
    for stage in (*tiled, *others):
        together[frozenset(stage.written)].append(stage)
    parts: list[list[LaunchPart]] = [[]]
    used: set[Buffer] = set()
    for writers in together.values():
        own = {x for stage in writers for x in stage.arguments}
        if used and len(used) + len(own) > _MAX_ARGUMENTS:
            parts, used = [*parts, []], set()
        parts[-1] += writers
        used |= own
    return parts
