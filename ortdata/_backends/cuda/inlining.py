"""Has stages compute an input as they read it, where that is cheaper than a launch and a store."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from ortdata._backends.cuda.stages import LaunchPart
from ortdata._backends.native.buffers import Buffer
from ortdata._ir import is_static, product

# A launch, and a byte to or from memory, in the instructions that a large GPU runs meanwhile.
_LAUNCH, _BYTE = 2**25, 10
# A stage with tiles has few threads, so an instruction weighs more there.
_IN_TILES = 4


def inline(stages: Sequence[LaunchPart]) -> set[LaunchPart]:
    """Gives the stages that are no longer needed."""
    readers: dict[Buffer, list[LaunchPart]] = defaultdict(list)
    for stage in stages:
        for x in stage.loads:
            readers[x].append(stage)
    writers, needless = Counter(x for stage in stages for x in stage.written), set()
    for stage in stages:
        if stage.formula is None:
            continue
        y = stage.formula.result
        if y.tensor is None and writers[y] == 1 and _pays(stage, y, readers[y]):
            needless.add(stage)
            for reader in readers[y]:
                times = reader.loads[y] / _size(y)
                reader.inlined[y] = stage
                reader.loads.update({x: stage.loads[x] * times for x in stage.inputs})
                if reader.formula is not None:
                    each = reader.loads[y] / _size(reader.formula.result)
                    reader.cost += stage.cost * max(each, 1)
    return needless


def _pays(stage: LaunchPart, y: Buffer, readers: Sequence[LaunchPart]) -> bool:
    if any(stage.cost > reader.affords for reader in readers):
        return False
    read = sum(min(stage.loads[x], _size(x)) * x.dtype.itemsize for x in stage.inputs)
    moved = read + _size(y) * y.dtype.itemsize * (1 + len(readers))
    computed = sum(x.loads[y] * (_IN_TILES if x.shared else 1) for x in readers)
    apart = _LAUNCH + _BYTE * moved + stage.cost * _size(y)
    return _BYTE * read * len(readers) + stage.cost * computed <= apart


def _size(x: Buffer) -> Any:
    return product(x.shape) if is_static(x.shape) else float("inf")
