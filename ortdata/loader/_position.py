"""Where a loader, a Dataset or a stream of batches stands in its epochs."""

from dataclasses import dataclass


@dataclass(slots=True)
class DataPosition:
    """An epoch, and how many of its batches or elements have been handed out.

    A pass starts at the top of the epoch, however far the last one came, unless `resumes`.
    """

    epoch: int = 0
    done: int = 0
    resumes: bool = False

    def move_to(self, epoch: int, done: int = 0, *, resumes: bool = False) -> None:
        self.epoch, self.done, self.resumes = epoch, done, resumes

    def start_pass(self) -> tuple[int, int]:
        """The epoch and the place at which a new pass starts. Only one pass resumes."""
        self.move_to(self.epoch, self.done if self.resumes else 0)
        return self.epoch, self.done

    def reach(self, epoch: int, done: int, length: int | None) -> None:
        """Record a pass's progress. After an epoch's last item, that is the top of the next."""
        has_ended = length is not None and done >= length
        self.epoch, self.done = (epoch + 1, 0) if has_ended else (epoch, done)
