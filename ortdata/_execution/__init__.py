"""Runs a step's graphs: programs, the state, feeds and steppers."""

from ortdata._backends import warn_of_cpu
from ortdata._execution.device.cursor_stepper import CursorStepper
from ortdata._execution.device.split_stepper import DeviceSplitStepper
from ortdata._execution.device.state import new_state
from ortdata._execution.feed import (
    NO_BATCHES,
    Batches,
    Feed,
    check_batched,
    check_passes,
    feed_of,
    whole,
)
from ortdata._execution.gradient_check import check_autodiff, with_available_autodiff
from ortdata._execution.inference import (
    batch_gradients,
    predict,
    scoring_feed,
)
from ortdata._execution.precision import check_precision, with_precision
from ortdata._execution.programs import Programs
from ortdata._execution.ranks import Ranks, SharedError
from ortdata._execution.scoring import Scorer
from ortdata._execution.split_stepper import SplitStepper
from ortdata._execution.state import Snapshot, State
from ortdata._execution.stepper import Stepper
from ortdata._execution.tally import NO_WEIGHT, Tally, weighed

__all__ = [
    "NO_BATCHES",
    "NO_WEIGHT",
    "Batches",
    "CursorStepper",
    "DeviceSplitStepper",
    "Feed",
    "Programs",
    "Ranks",
    "Scorer",
    "SharedError",
    "Snapshot",
    "SplitStepper",
    "State",
    "Stepper",
    "Tally",
    "batch_gradients",
    "check_autodiff",
    "check_batched",
    "check_passes",
    "check_precision",
    "feed_of",
    "new_state",
    "predict",
    "scoring_feed",
    "warn_of_cpu",
    "weighed",
    "whole",
    "with_available_autodiff",
    "with_precision",
]
