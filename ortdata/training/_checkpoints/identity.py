"""What tells a fit from another of the same trainer: where it began, its data and its options."""

from typing import Any

from ortdata._checksums import checksum
from ortdata.training._checkpoints import archive
from ortdata.training._feed import Feed
from ortdata.training._model import TrainableModel
from ortdata.training._plan import FitPlan, checkpoint_folders

Identity = dict[str, Any]


def of_fit(model: TrainableModel, plan: FitPlan) -> tuple[Identity | None, str | None]:
    """What the fit's checkpoints record, and how it differs from the one that it would resume.

    A fit with no Checkpoint has neither, and costs nothing.
    """
    ranks, folders = model.ranks, checkpoint_folders(plan.callbacks)
    newest = archive.newest(folders) if ranks.is_leader else None
    saves, newest = ranks.from_leader((bool(folders), newest))
    if not saves:
        return None, None
    if newest is None or newest.first_step != model.state.steps:
        own = {"data": _of_data(plan.feed), "validation": _of_data(plan.validation)}
        weights = {name: checksum(x) for name, x in model.state.read().items()}
        return {
            "options": _options(model, plan),
            "weights": weights,
            "ranks": ranks.gather(own),
        }, None
    saved = newest.identity
    return saved, saved and next(filter(None, ranks.gather(_difference(saved, model, plan))), None)


def _options(model: TrainableModel, plan: FitPlan) -> dict[str, Any]:
    rate = model.state.rate_scale
    return {
        "accumulate": plan.accumulate,
        "steps_per_epoch": plan.steps_per_epoch,
        "rate_scale": rate,
    }


def _of_data(feed: Feed | None) -> dict[str, Any] | None:
    return {"position": feed.state_dict(), "checksums": feed.checksums()} if feed else None


def _difference(saved: Identity, model: TrainableModel, plan: FitPlan) -> str | None:
    ranks = model.ranks
    # The other ranks take rank 0's weights and rate.
    for name, value in _options(model, plan).items() if ranks.is_leader else ():
        if (was := saved["options"][name]) != value:
            if name == "rate_scale":
                return "it began at another `learning_rate`"
            return f"it was trained with {name}={was}, but this fit has {name}={value}"
    for name, weight in model.state.read().items() if ranks.is_leader else ():
        if saved["weights"].get(name) != checksum(weight) and not model.is_arbitrary(name, weight):
            return (
                f"it began from other weights, such as {name!r}. If this is the same program "
                "again, seed what initialises the model"
            )
    # Shards of one loader have the same checksums, and resume on any number of ranks.
    own = saved["ranks"][ranks.rank % len(saved["ranks"])]
    try:
        plan.feed.load_state_dict(own["data"]["position"])
        if not _is_same(plan.feed, own["data"]):
            return "it was trained on other data: the inputs, targets or sample weights differ"
        if len(saved["ranks"]) == ranks.size and not _is_same(plan.validation, own["validation"]):
            return "it had other validation data"
    except ValueError as error:
        return f"it cannot resume with this data. {str(error).rstrip('.')}"
    return None


def _is_same(feed: Feed | None, saved: dict[str, Any] | None) -> bool:
    """An array that differs each time that it is read, such as an augmented one, does not count."""
    if feed is None or saved is None:
        return feed is saved
    if feed.is_seeded:
        feed.load_state_dict(saved["position"])
    if (found := feed.checksums()) == saved["checksums"]:
        return True
    again = feed.checksums(afresh=True)
    triples = zip(saved["checksums"], found, again, strict=False)
    return len(found) == len(saved["checksums"]) and all(a == b or b != c for a, b, c in triples)
