"""Ways to combine several Datasets."""

from collections.abc import Iterable, Iterator, Mapping

from ortdata._excerpts import quote, quote_some
from ortdata.data._dataset import Dataset, derive, stage_of
from ortdata.data._stage import Stage, in_order
from ortdata.data._transforms.join import Concatenate, Interleave
from ortdata.data._transforms.reorder import Slice
from ortdata.data._transforms.slicing import select
from ortdata.loader import check_integer


class Splits(Mapping[str, Dataset]):
    """Named Datasets, from which text such as ``"train[:90%]+test"`` selects.

    Bounds are rows or percents, as in `Dataset.split`. Row ids run through the Datasets in the
    order given here, so a row has the same id in every selection.

    Parameters
    ----------
    **datasets : Dataset

    Examples
    --------
    >>> splits = Splits(train=Dataset.from_arrays(range(50)), test=Dataset.from_arrays(range(7)))
    >>> len(splits["train[:10%]+test"])
    12
    """

    __module__ = "ortdata.data"

    def __init__(self, **datasets: Dataset) -> None:
        self._datasets = datasets
        self._stages: dict[str, Stage] = {}
        earlier: list[Stage] = []
        for name, dataset in datasets.items():
            stage = stage_of(dataset)
            self._stages[name] = (
                Concatenate(*earlier, stage, n_earlier=len(earlier)) if earlier else stage
            )
            earlier += stage.sources

    def __getitem__(self, text: str) -> Dataset:
        named: list[Dataset] = []

        def lookup(name: str) -> Stage:
            if name not in self._stages:
                raise KeyError(f"No split is named {quote(name)}, only {quote_some(self._stages)}.")
            named.append(self._datasets[name])
            return self._stages[name]

        stage = select(text, lookup)
        return derive(named[0], stage)

    def __getstate__(self) -> dict[str, dict[str, Dataset]]:
        return {"_datasets": self._datasets}

    def __setstate__(self, stored: dict[str, dict[str, Dataset]]) -> None:
        Splits.__init__(self, **stored["_datasets"])

    def __contains__(self, name: object) -> bool:
        return name in self._stages

    def __iter__(self) -> Iterator[str]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)

    def __repr__(self) -> str:
        return f"Splits({', '.join(f'{name}={ds!r}' for name, ds in self._datasets.items())})"


def check_held_out(training: object, validation: object) -> None:
    """Refuse to validate on another shard of the order that the training data is a shard of."""
    ours, theirs = _reshuffled_shards(training), _reshuffled_shards(validation)
    if {whole for whole, _ in ours} & {whole for whole, _ in theirs - ours}:
        raise ValueError(
            "The data and the validation data are shards of a Dataset that is shuffled anew each "
            "epoch, so rows would leak between them. Put shard() before the shuffle, or use "
            "shuffle(seed, reshuffle=False)."
        )


def _reshuffled_shards(data: object) -> set[tuple[object, int]]:
    """What each shard in the pipeline is cut from, and its index."""
    stages = in_order(stage_of(data)) if isinstance(data, Dataset) else []
    shards = (s for s, _ in stages if isinstance(s, Slice) and s.step > 1 and s.reorders)
    return {((shard.sources, shard.describe()), shard.start) for shard in shards}


def interleave(
    datasets: Iterable[Dataset], cycle_length: int | None = None, block_length: int = 1
) -> Dataset:
    """Take elements from several Datasets in turn, in the order that tf.data does.

    Parameters
    ----------
    datasets : iterable of Dataset
        All with an end, or all without.
    cycle_length : int, optional
        How many are open at a time; when one runs out, the next takes its place. Default: all.
    block_length : int, default 1
        How many consecutive elements each gives in its turn.
    """
    datasets = [] if isinstance(datasets, Dataset) else list(datasets)
    if not datasets:
        raise ValueError("interleave needs a list of one or more Datasets.")
    stages = [stage_of(dataset) for dataset in datasets]
    cycle = len(stages) if cycle_length is None else check_integer(cycle_length, "cycle_length", 1)
    block = check_integer(block_length, "block_length", 1)
    return derive(datasets[0], Interleave(*stages, cycle=cycle, block=block))
