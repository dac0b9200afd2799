"""The trainer: one loop drives one stepper over one feed."""

from ortdata.training._divergence import DivergenceError
from ortdata.training._feed import Batches, Feed, check_batched, check_passes, scoring_feed
from ortdata.training._history import History
from ortdata.training._model import TrainableModel
from ortdata.training._profile import Profile
from ortdata.training._shares import weighed
from ortdata.training._trainer import Trainer, model_of

__all__ = ["History", "Profile", "Trainer"]
