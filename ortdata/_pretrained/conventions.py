"""scikit-learn's conventions, without importing it until a caller needs one of its classes.

It loads scipy.stats and pandas, which take more memory than a small model's weights and moments.
"""

from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Self

import numpy as np


@dataclass(eq=False, repr=False)
class Estimator:
    """What `clone`, pipelines and searches ask of an estimator. Its fields are its parameters."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, by their names."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def set_params(self, **params: Any) -> Self:
        """Change some of the constructor's arguments."""
        known = self.get_params()
        if unknown := [name for name in params if name not in known]:
            raise ValueError(
                f"{type(self).__name__} has no parameter {unknown[0]!r:.80}, only {sorted(known)}."
            )
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        shown = ((each, repr(getattr(self, each.name))) for each in fields(self))
        changed = (f"{each.name}={text}" for each, text in shown if text != repr(each.default))
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        classifies = hasattr(self, "predict_proba")
        return Tags(
            "classifier" if classifies else None,
            TargetTags(required=classifies),
            classifier_tags=ClassifierTags() if classifies else None,
            requires_fit=False,
            input_tags=InputTags(string=True),
        )


def not_fitted(message: str) -> Exception:
    from sklearn.exceptions import NotFittedError

    return NotFittedError(message)


def sample_seed(random_state: Any) -> int:
    """From a number, a RandomState, or with None, numpy's global state."""
    if isinstance(random_state, Integral):
        random_state = np.random.RandomState(int(random_state))
    if not isinstance(random_state, np.random.RandomState | None):
        raise ValueError(
            f"random_state is {random_state!r:.80}, but must be an integer, a RandomState or None."
        )
    return int((random_state or np.random).randint(2**31))
