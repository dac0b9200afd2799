"""One arena on each GPU for the activations of every program.

A captured graph keeps using the memory that the arena has taken back. So the sessions that share
it run one at a time, and keep nothing in it from one run to the next.
"""

import threading

from ortdata._runtime.cuda.faults import RUNTIME_ERRORS
from ortdata._runtime.cuda.startup import CUDA_PROVIDER
from ortdata._runtime.flavour import ort

_registering = threading.Lock()
_turns: dict[int, "threading.RLock | None"] = {}


def shared_arena(index: int) -> "threading.RLock | None":
    """The lock to hold during a run in that GPU's arena. None if the caller has its own there."""
    with _registering:
        if index not in _turns:
            kind, memory = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, ort.OrtMemType.DEFAULT
            place = ort.OrtMemoryInfo("Cuda", kind, index, memory)
            try:
                ort.create_and_register_allocator_v2(CUDA_PROVIDER, place, {}, ort.OrtArenaCfg({}))
                _turns[index] = threading.RLock()
            except RUNTIME_ERRORS as error:
                if "already" not in str(error):
                    raise
                _turns[index] = None
        return _turns[index]
