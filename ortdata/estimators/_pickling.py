"""An estimator as plain values under fixed keys, so that no rename can break a pickle."""

from collections.abc import Mapping
from typing import Any

from ortdata._formats import ESTIMATOR_PICKLE
from ortdata._runtime import parse_device, with_available_device
from ortdata.estimators._user_model import FittedFile

# The key of each field of a `FittedFile`.
_FILE_KEYS = ("_model", "_weights", "_output", "_seed", "_link", "_score_width")


def is_learned(attribute: str) -> bool:
    is_public = attribute.endswith("_") and not attribute.startswith("_")
    return is_public or attribute in ("_file", "_optimizer_state", "_stalled_epochs", "_y_form")


def stored(attributes: Mapping[str, Any]) -> dict[str, Any]:
    plain = dict(attributes)
    if not isinstance(plain["device"], str):
        plain["device"] = str(parse_device(plain["device"]))
    plain.update(zip(_FILE_KEYS, plain.pop("_file", ()), strict=False))
    return {"version": ESTIMATOR_PICKLE.version, "attributes": plain}


def restored(values: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes. An estimator that was fitted on a missing device goes to the CPU."""
    ESTIMATOR_PICKLE.check(values["version"], "This pickled estimator")
    attributes = dict(values["attributes"])
    if "_model" in attributes:
        attributes["_file"] = FittedFile(*map(attributes.pop, _FILE_KEYS))
    is_fitted = any(map(is_learned, attributes))
    return with_available_device(attributes, "This estimator") if is_fitted else attributes
