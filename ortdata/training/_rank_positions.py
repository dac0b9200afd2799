"""Keeps the data's position across fits, ranks and restarts."""

from collections.abc import Callable
from typing import Any

from ortdata.training._feed import Feed
from ortdata.training._ranks import Ranks, SharedError


class RankPositions:
    """Saves and restores where each rank stands in its data.

    Ranks with shards of one loader all stand where rank 0 does, however many they are.

    Ranks with data of their own do not, and a save cannot ask them, since rank 0 saves alone. So
    their places are noted between epochs, and a resumed epoch reads its way forward from there.
    """

    def __init__(self, feed: Feed, ranks: Ranks, spans_passes: bool) -> None:
        self._feed, self._ranks, self._spans_passes = feed, ranks, spans_passes
        self._starts: list[Any] = []

    def start(self, left_at: Any) -> None:
        """Take rank 0's seeds. Continue inside a pass if the last fit ended there, at `left_at`."""
        feed = self._feed
        leader, *others = self._ranks.gather(feed.state_dict())
        continues = self._spans_passes and leader == left_at
        if any(position != leader for position in others) and (feed.shard or not continues):
            refusal = self._refusal(lambda: feed.follow(leader))
            if refusal and feed.shard:
                raise SharedError(f"The ranks' loaders differ in more than the shard. {refusal}")
        if continues:
            feed.load_state_dict(feed.state_dict())

    def mark(self) -> None:
        if self._ranks.size > 1 and self._feed.shard is None:
            self._starts = self._ranks.gather(self._feed.state_dict())

    def saved(self) -> dict[str, Any]:
        return {"position": self._feed.state_dict(), "starts": self._starts}

    def seek(self, saved: dict[str, Any]) -> str | None:
        """Go to a saved place, or say why some rank's data has none like it."""
        self._starts = saved["starts"] if len(saved["starts"]) == self._ranks.size else []
        position = self._starts[self._ranks.rank] if self._starts else saved["position"]
        return self._refusal(lambda: self._feed.load_state_dict(position))

    def enter_epoch(self, saved: dict[str, Any], batches: int) -> None:
        """Go to a place that was saved so many batches into an epoch."""
        self.seek(saved)
        if self._starts:
            self._feed.skip(batches, self._spans_passes)
        elif self._feed.is_between_passes and not self._spans_passes:
            self._feed.end_pass()

    def _refusal(self, move: Callable[[], None]) -> str | None:
        try:
            move()
            reason = None
        except ValueError as error:
            reason = str(error)
        return next(filter(None, self._ranks.gather(reason)), None)
