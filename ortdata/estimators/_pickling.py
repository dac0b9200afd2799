"""An estimator as plain values under fixed keys, so that no rename can break a pickle."""

import warnings
from collections.abc import Mapping
from typing import Any

from ortdata._formats import ESTIMATOR_PICKLE
from ortdata._runtime import parse_device, require_device
from ortdata.estimators._epochs import Progress
from ortdata.estimators._user_model import FittedFile

# For each private attribute that is an object: its class, and the key of each of its fields.
_RECORDS: dict[str, tuple[type, dict[str, str]]] = {
    "_progress": (
        Progress,
        {"stalled_epochs": "_stalled_epochs", "optimizer": "_optimizer_state"},
    ),
    "_file": (
        FittedFile,
        {
            "model": "_model",
            "weights": "_weights",
            "output": "_output",
            "seed": "_seed",
            "link": "_link",
            "width": "_score_width",
        },
    ),
}


def is_learned(attribute: str) -> bool:
    is_public = attribute.endswith("_") and not attribute.startswith("_")
    return is_public or attribute in (*_RECORDS, "_y_form")


def stored(attributes: Mapping[str, Any]) -> dict[str, Any]:
    plain = dict(attributes)
    if not isinstance(plain["device"], str):
        plain["device"] = str(parse_device(plain["device"]))
    for name, (_, keys) in _RECORDS.items():
        if record := plain.pop(name, None):
            plain |= {key: getattr(record, field) for field, key in keys.items()}
    return {"version": ESTIMATOR_PICKLE.version, "attributes": plain}


def restored(values: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes. An estimator that was fitted on a missing device goes to the CPU."""
    ESTIMATOR_PICKLE.check(values["version"], "This pickled estimator")
    attributes = dict(values["attributes"])
    for name, (kind, keys) in _RECORDS.items():
        if fields := {name: attributes.pop(key) for name, key in keys.items() if key in attributes}:
            attributes[name] = kind(**fields)
    if any(map(is_learned, attributes)):
        try:
            require_device(attributes["device"])
        except RuntimeError as error:
            warnings.warn(f"This estimator now runs on the CPU: {error}", stacklevel=3)
            attributes["device"] = "cpu"
    return attributes
