"""onnxruntime-gpu on a machine with no GPU.

Placement, arenas, copies and capture are then the runtime's own. No kernel runs, so no result
means anything. `python -m tests.cuda.stand_in` runs the tests that are marked `stand_in`.
"""

import ctypes

_FIELDS = """device_bytes uploaded_bytes downloaded_bytes launches own_launches captures replays
graphs faults waits holds_capture is_capturing"""


class Counters(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_long) for name in _FIELDS.split())


def counters():
    return Counters.in_dll(ctypes.CDLL("libcudart.so.13"), "ortdata_counters")
