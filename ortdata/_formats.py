"""The version of everything that ortdata stores, and the one check of a version that is read."""

import json
from numbers import Integral
from typing import Any, NamedTuple


class Format(NamedTuple):
    """A stored format. Every version from 1 to the current one opens."""

    version: int

    def check(self, found: object, subject: str) -> int:
        """The stored version, for its reader to migrate from. A later one raises ValueError."""
        if not isinstance(found, Integral) or isinstance(found, bool) or int(found) < 1:
            raise ValueError(f"{subject} is damaged: its format version is {found!r:.40}.")
        if int(found) > self.version:
            raise ValueError(
                f"{subject} has format {found}, but this ortdata reads up to {self.version}. "
                "Upgrade ortdata."
            )
        return int(found)

    def pop(self, model: Any, key: str, subject: str) -> dict[str, Any] | None:
        """Take this JSON object out of an ONNX model's metadata, less its checked version."""
        entry = next((each for each in model.metadata_props if each.key == key), None)
        if entry is None:
            return None
        stored = json.loads(entry.value)
        self.check(stored.pop("version"), subject)
        model.metadata_props.remove(entry)
        return stored


CACHE = Format(2)
# Also that of a pickled trainer.
CHECKPOINT = Format(3)
CONTAINER_PICKLE = Format(1)
# Version 1 was the objects of a pipeline as they were, with no number.
DATASET_PICKLE = Format(2)
DATASET_STATE = Format(1)
ESTIMATOR_PICKLE = Format(1)
EXPORTED_STEP = Format(1)
# A saved folder's ortdata.json, and what a stored model holds of the folder that it came from.
FOLDER = Format(1)
# What the model in a checkpoint or a pickle records of its parameters.
# Version 3 adds scalars that are parameters, and the copies that untying made.
MODEL_NOTES = Format(3)
LOADER_PICKLE = Format(1)
LOADER_STATE = Format(1)
PRETRAINED_PICKLE = Format(1)
TABLE_ESTIMATOR_PICKLE = Format(1)
TABLE_MODEL = Format(3)
# The run.json of `ortdata train --checkpoint`.
TABLE_RUN = Format(3)
