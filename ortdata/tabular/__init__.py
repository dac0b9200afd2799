"""From the raw columns of a table to a model that holds its own preprocessing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ortdata.tabular._card import Card, Target
from ortdata.tabular._encoding.categories import FORMULA_STARTS, tell_of_lookalikes
from ortdata.tabular._encoding.profiles import ColumnOptions
from ortdata.tabular._examples import Examples
from ortdata.tabular._fitting import VALIDATION_SHARE, FitOptions, adopt, choose_encoding, fit
from ortdata.tabular._model import TableEncoding, TableModel
from ortdata.tabular._predictor import Predictor, Surprises
from ortdata.tabular._report import Report, evaluate, permutation_importance, reports_of
from ortdata.tabular._targets import find_classes
from ortdata.tabular._wording import counted

if TYPE_CHECKING:
    from ortdata.tabular._estimators import OrtTableClassifier, OrtTableRegressor, load

__all__ = ["Report", "load"]


def __getattr__(name: str) -> Any:
    # These load on first use, so that the command line does not pay for scikit-learn.
    if name in ("OrtTableClassifier", "OrtTableRegressor", "load"):
        return getattr(import_module(f"{__name__}._estimators"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
