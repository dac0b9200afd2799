"""What tells a fit from another of the same trainer: where it began, its data and its options."""

from contextlib import suppress
from typing import Any

from ortdata._checksums import checksum
from ortdata.training._checkpoints import archive
from ortdata.training._evaluation import Evaluator
from ortdata.training._feed import Feed
from ortdata.training._model import TrainableModel
from ortdata.training._plan import FitPlan, checkpoint_folders
from ortdata.training._ranks import Ranks

Identity = dict[str, Any]

# Wide enough for another device's rounding.
_TOLERANCE = 1e-3
# The labels of a small random batch are often the same by chance.
_REREADS = 32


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
        data = {"training": _of_data(plan.feed), "validation": _of_data(plan.validation)}
        return {
            "options": _options(model, plan),
            "weights": {name: checksum(x) for name, x in model.state.read().items()},
            "data": ranks.gather(data),
            "loss": _own_loss(model, plan.feed),
        }, None
    if (saved := newest.identity) is None:
        return None, None
    difference = _other_data(saved, plan, ranks)
    # The other ranks take rank 0's weights and rate.
    if ranks.is_leader:
        difference = difference or _other_start(saved, model, plan)
    return saved, next(filter(None, ranks.gather(difference)), None)


def _options(model: TrainableModel, plan: FitPlan) -> dict[str, Any]:
    lengths = {"accumulate": plan.accumulate, "steps_per_epoch": plan.steps_per_epoch}
    return lengths | {"learning_rate": float(f"{model.learning_rate:.9g}")}


def _of_data(feed: Feed | None) -> dict[str, Any] | None:
    return {"position": feed.state_dict(), "checksums": feed.checksums()} if feed else None


def _own_loss(model: TrainableModel, feed: Feed) -> float | None:
    """A loss that is the user's code is not stored, so its value on the first batch is."""
    if archive.has_code(model.objective.loss_source):
        # The fit itself reports a bad batch.
        with suppress(ValueError):
            return Evaluator(model).score(Feed(feed.first_batch()), Ranks())["loss"]
    return None


def _other_start(saved: Identity, model: TrainableModel, plan: FitPlan) -> str | None:
    for name, value in _options(model, plan).items():
        if (was := saved["options"][name]) != value:
            return f"it began with {name}={was}, but this fit has {name}={value}"
    weights = model.state.read()
    others = [name for name, x in weights.items() if saved["weights"].get(name) != checksum(x)]
    if chosen := [name for name in others if not model.is_arbitrary(name, weights[name])]:
        return (
            f"it began from other weights, such as {chosen[0]!r}. If this is the same program "
            "again, seed what initialises the model"
        )
    was, checksums = saved["loss"], saved["data"][0]["training"]["checksums"]
    if was is None or others or plan.feed.checksums() != checksums:
        return None
    loss = _own_loss(model, plan.feed)
    if loss is not None and abs(loss - was) > _TOLERANCE * abs(was):
        return f"its loss gave {was:.4g} on the first batch, but this one gives {loss:.4g}"
    return None


def _other_data(saved: Identity, plan: FitPlan, ranks: Ranks) -> str | None:
    # Shards of one loader have the same checksums, and resume on any number of ranks.
    own = saved["data"][ranks.rank % len(saved["data"])]
    try:
        plan.feed.load_state_dict(own["training"]["position"])
        if not _is_same(plan.feed, own["training"]):
            return (
                "it was trained on other data: the inputs, targets or sample weights differ. If "
                "this is the same program again, seed what splits or generates the data"
            )
        if len(saved["data"]) == ranks.size and not _is_same(plan.validation, own["validation"]):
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
    if len(found := feed.checksums()) != len(saved["checksums"]):
        return False
    differing, varying = _differing(found, saved["checksums"]), set[int]()
    for _ in range(_REREADS if differing else 0):
        varying |= _differing(found, feed.checksums(afresh=True))
        if differing <= varying or not varying:
            break
    return differing <= varying


def _differing(a: list[int], b: list[int]) -> set[int]:
    return {at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y}
