"""The ``run.json`` of ``ortdata train --checkpoint``.

A run's network expects the features that its own format derived from the table, so the format's
number also goes to the code that derives them.
"""

from typing import Any

# The share of rows that a run in format 1 held out by default.
FORMAT_1_VALIDATION = 0.2


def upgraded(record: dict[str, Any], version: int) -> dict[str, Any]:
    """The record in the current format."""
    if version < 2:
        record["--target"] = [record.get("--target")]
    if version < 3:
        # No trial chose a rate.
        record["rate"] = 1e-3 if record.get("--model") else 3e-3 if version < 2 else None
    return record
