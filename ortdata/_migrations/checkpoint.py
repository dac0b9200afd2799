"""A checkpoint's or a pickled trainer's values, from any version to the current one."""

from typing import Any

from ortdata._formats import CHECKPOINT

Stored = dict[str, Any]


def migrated(stored: Stored, subject: str) -> Stored:
    version = CHECKPOINT.check(stored["version"], subject)
    for migration in (_from_1, _from_2)[version - 1 :]:
        stored = migration(stored)
    return stored


def _from_1(stored: Stored) -> Stored:
    state = {"shapes": []} | stored["state"] | {"first_steps": {}, "changed": []}
    return stored | {"base": None, "weights": {}, "large": {}, "state": state}


def _from_2(stored: Stored) -> Stored:
    """It named each graph after the function that built it, and had no identity and no untying."""
    state = dict(stored["state"])
    state["shapes"] = [
        [builder.removeprefix("running_").removesuffix("_graph"), fields]
        for builder, fields in state["shapes"]
    ]
    if progress := state["progress"]:
        old, progress = progress["tally"], {k: x for k, x in progress.items() if k != "tally"}
        totals, weights = [old["total"], old["total_by_rows"]], [old["weight"], old["rows"]]
        loss = {"totals": totals, "weights": weights, "last": old["last"]}
        state["progress"] = progress | {"running_loss": loss, "identity": None}
    return stored | {"state": state, "settings": stored["settings"] | {"unties": False}}
