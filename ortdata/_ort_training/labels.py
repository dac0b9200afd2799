"""Checks class labels for a module, whose own loss reads past its scores for one out of range."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

# What models that compute their own loss take for "no label". The package's loss does not.
_IGNORED = -100
_MOST_CLASSES = 10**6


def count_classes(module: Any, loss_for: Callable[[int], float]) -> int | None:
    """How many classes the module tells apart, or None if its loss does not show that.

    A module shows neither its graph nor its scores. But with every parameter at zero all classes
    are equally likely, and the loss for any label is the logarithm of their number. That fails
    for a loss other than cross-entropy, and for a last layer that is no parameter.
    """
    parameters = module._state.parameters
    kept = {name: np.array(parameter.data) for name, parameter in parameters}
    try:
        for name, values in kept.items():
            parameters[name] = np.zeros_like(values)
        loss = loss_for(0)
        count = round(math.exp(loss)) if 0 < loss < math.log(_MOST_CLASSES) else 0
        is_uniform = count > 1 and np.allclose([loss, loss_for(1)], math.log(count), rtol=1e-4)
        return count if is_uniform else None
    finally:
        for name, values in kept.items():
            parameters[name] = values
        module.lazy_reset_grad()


def check_labels(labels: np.ndarray, count: int | None, module: Any) -> None:
    """With no count, the package's own loss is still spared labels that no model can have."""
    has_package_loss = module.output_names()[0].startswith("onnx::loss")
    if not (count or has_package_loss):
        return
    outside = labels[(labels < 0) | (labels >= (count or _MOST_CLASSES))]
    if not has_package_loss:
        outside = outside[outside != _IGNORED]
    if outside.size:
        wanted = f"the module has {count} classes, so labels" if count else "labels"
        last = count - 1 if count else "one less than the number of classes"
        raise ValueError(f"y holds the label {outside[0]}, but {wanted} must run from 0 to {last}.")
