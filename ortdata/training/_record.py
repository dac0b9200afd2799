"""What a trainer remembers of its fits."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ortdata.training._history import History


@dataclass
class FitRecord:
    """What a fit leaves for the next one, besides the weights and the optimizer's state."""

    history: History = field(default_factory=lambda: History(loss=[]))
    # Where the last fit left its data.
    position: Any = None
    # A saved fit to resume.
    progress: dict[str, Any] | None = None
    # These tell the trainer's own checkpoints from another's of the same model.
    folders: set[Path] = field(default_factory=set)
    fingerprints: set[str] = field(default_factory=set)

    def note_checkpoint(self, path: str | os.PathLike[str], fingerprint: str) -> None:
        self.folders.add(Path(path).parent.resolve())
        self.fingerprints.add(fingerprint)
