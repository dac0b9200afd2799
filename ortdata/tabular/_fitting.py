"""From examples to a trained model: a new ensemble, or a given model, fine-tuned."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx

from ortdata import callbacks, optim
from ortdata._autodiff import Mode
from ortdata._ir import Tensor
from ortdata._onnx.importer import import_model
from ortdata._onnx.tracing import trace
from ortdata._passes.adapters import LoRA
from ortdata._runtime import Session
from ortdata._step import some_of
from ortdata.data import Column
from ortdata.loader import OrtDataLoader
from ortdata.tabular import _bagging
from ortdata.tabular._card import Card, Target, input_ports
from ortdata.tabular._encoding.profiles import ColumnOptions, profile
from ortdata.tabular._examples import Examples
from ortdata.tabular._model import FEATURES, TableEncoding, TableModel, weights_of
from ortdata.tabular._network import Ensemble
from ortdata.tabular._predictor import Predictor
from ortdata.tabular._report import Report, evaluate, reports_of
from ortdata.tabular._targets import encode_targets, find_classes, new_targets, tell_of_leaks
from ortdata.tabular._wording import Tell
from ortdata.training import DivergenceError, History, Trainer

# A given model is fine-tuned as one network, with these.
VALIDATION_SHARE, _EPOCHS, _LEARNING_RATES = 0.2, 200, (1e-3, 1e-4, 1e-5, 1e-6)
# A rate is tried for so many steps. The next lower one must cut their mean loss by this share.
_TRIAL_STEPS, _TRIAL_GAIN = 32, 0.03
_BATCHES_AIMED_AT, _BATCH_SIZES = 200, (16, 512)
# Its rate falls after this long with no gain, and training stops after three times as long.
_PATIENCE_EPOCHS, _PATIENCE_STEPS = 3, 100
_LEAST_GAIN = 1e-5


@dataclass(frozen=True)
class FitOptions:
    """How to train. None leaves a choice to the table's size."""

    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    seed: int = 0
    device: Any = "cpu"
    threads: int | None = None
    listeners: Sequence[callbacks.Callback] = field(default_factory=list)
    # How the user spells the option, for a message.
    rate_name: str = "learning_rate"
    # Is given the rate that a trial chose.
    on_rate: Callable[[float], None] | None = None
    # For a given model, as in Trainer.
    trainable: Sequence[str] | None = None
    adapter: LoRA | None = None


class Fit(NamedTuple):
    model: TableModel
    history: History
    # On the validation rows. With none, out of fold for a new model, else on the training rows.
    reports: list[Report]


def choose_encoding(
    examples: Examples,
    columns: Sequence[str],
    classes: Mapping[str, list[Any] | None],
    options: ColumnOptions,
    seed: int,
    tell: Tell,
) -> TableEncoding:
    """Choose among the columns, and encode them. `classes` is None for a target of numbers."""
    targets, sample = new_targets(examples, classes), examples.sample([*columns, *classes], seed)
    blocks = examples.blocks(examples.training, columns)
    profiles = profile(blocks, {name: sample[name] for name in columns}, options, tell)
    tell_of_leaks(sample, list(profiles), targets, tell)
    return TableEncoding(profiles, targets, options)


def fit(
    start: TableEncoding | TableModel,
    examples: Examples,
    options: FitOptions,
    tell: Tell,
    network: onnx.ModelProto | None = None,
) -> Fit:
    """Train a new ensemble on an encoding, or fine-tune a model, in place.

    `network` is that of a run in format 1, which takes the ensemble's place.
    """
    if isinstance(start, TableModel):
        return _fine_tune(start, start.network(), examples, options, tell)
    if network is None:
        return _fit_ensemble(start, examples, options)
    return _fine_tune(_around(start, network), network, examples, options, tell)


def _fit_ensemble(encoding: TableEncoding, examples: Examples, options: FitOptions) -> Fit:
    """Train an ensemble on all the training rows."""
    card, seed = encoding.card, options.seed
    X, y, row_weights = _encoded(encoding.encoder(), card, examples, examples.training)
    features, rows = X[FEATURES], len(y)
    picks = np.linspace(0, rows - 1, min(rows, 2**14, 2**21 // features.shape[1] + 2)).astype(int)
    ensemble = Ensemble(features[picks], encoding.counts, rows)
    folds = _bagging.Folds(examples, y, ensemble.members, seed)
    start = ensemble.start(_constant_scores(card.targets, y[picks]), seed)
    data = (features, y, row_weights)
    bagging = _bagging.Bagging(ensemble, card.targets, data, folds, start, options.threads)
    rate = options.learning_rate or _bagging.learning_rate(rows)
    size = options.batch_size or _bagging.batch_size(rows)
    trainer = Trainer(
        bagging.training_model(),
        _bagging.LOSS,
        _bagging.optimizer(rate, rows, size),
        trainable=list(start),
        penalty=_bagging.penalty(ensemble.members, rows),
        device=options.device,
        threads=options.threads,
        seed=seed,
    )
    parts = np.array_split(folds.member_of, rows // 2**16 + 1)
    X |= examples.laid_out({_bagging.FOLD: part.astype(np.int32)} for part in parts)
    loader = OrtDataLoader(X, y, row_weights, size, seed=seed, last_batch="overlap")
    with _explaining_divergence(trainer, rate, options, card):
        epochs = options.epochs or _bagging.most_epochs(rows)
        history = trainer.fit(loader, epochs, callbacks=[bagging, *options.listeners])
    model = encoding.finished(lambda *given: ensemble.scores(*given).mean(0), bagging.best)
    if examples.validation.any():
        return Fit(model, history, _score(model, examples, examples.validation, options))
    ends = np.cumsum([target.width for target in card.targets])[:-1]
    out_of_fold = (
        (
            {name: examples.readers[name](folds.rows[part]) for name in card.target_columns},
            map(_predicted, np.split(scores, ends, axis=1), card.targets),
        )
        for part, scores, _ in bagging.out_of_fold(bagging.best)
    )
    return Fit(model, history, reports_of(card.targets, out_of_fold))


def _fine_tune(
    model: TableModel, network: onnx.ModelProto, examples: Examples, options: FitOptions, tell: Tell
) -> Fit:
    """The model keeps its weights unless the trained ones have a lower loss."""
    card, rate, loss = model.card, options.learning_rate or _LEARNING_RATES[0], model.loss()
    front, is_validated = model.encoder() or model.proto, examples.validation.any()
    X, y, row_weights = training = _encoded(front, card, examples, examples.training)
    validation = _encoded(front, card, examples, examples.validation) if is_validated else None
    size = options.batch_size or int(np.clip(len(y) // _BATCHES_AIMED_AT, *_BATCH_SIZES))

    def start(rate: float) -> tuple[Trainer, OrtDataLoader]:
        trainer = Trainer(
            network,
            loss,
            optim.AdamW(rate),
            trainable=options.trainable or (None if options.adapter else model.trainable),
            adapter=options.adapter,
            output=card.scores,
            device=options.device,
            threads=options.threads,
            seed=options.seed,
        )
        return trainer, OrtDataLoader(X, y, row_weights, size, seed=options.seed)

    # Our own ensemble is known to take the highest rate.
    if not (options.learning_rate or card.features):
        rate = _best_rate(start)
        tell(f"The learning rate is {rate:g}, which did best in a trial of {_TRIAL_STEPS} steps.")
        if options.on_rate:
            options.on_rate(rate)
    trainer, loader = start(rate)
    patience = max(_PATIENCE_EPOCHS, min(math.ceil(_PATIENCE_STEPS / loader.n_batches), 20))
    listeners = [
        callbacks.ReduceOnPlateau(patience, factor=0.3, min_delta=_LEAST_GAIN),
        callbacks.EarlyStopping(3 * patience, min_delta=_LEAST_GAIN),
        *options.listeners,
    ]
    before = trainer.evaluate(validation or training)
    with _explaining_divergence(trainer, rate, options, card):
        epochs = options.epochs or _EPOCHS
        history = trainer.fit(loader, epochs, validation=validation, callbacks=listeners)
    if (after := trainer.evaluate(validation or training)) > before or math.isnan(after):
        tell(
            f"The model keeps the weights that it began with, whose loss is {before:.4g}: the best "
            f"epoch's is {after:.4g}. A {options.rate_name} below {rate:g} may do better."
        )
    else:
        model.replace_network(trainer.to_onnx())
    scored = examples.validation if is_validated else examples.training
    return Fit(model, history, _score(model, examples, scored, options))


def _best_rate(start: Callable[[float], tuple[Trainer, OrtDataLoader]]) -> float:
    """A file does not say whether it is fresh or pretrained, and one's rate ruins the other."""
    best, least = _LEARNING_RATES[0], math.inf
    for rate in _LEARNING_RATES:
        trainer, loader = start(rate)
        with suppress(DivergenceError):
            (loss,) = trainer.fit(loader, steps_per_epoch=_TRIAL_STEPS)["loss"]
            if loss >= least * (1 - _TRIAL_GAIN):
                break
            best, least = rate, loss
    return best


def _around(encoding: TableEncoding, network: onnx.ModelProto) -> TableModel:
    """The encoding, finished with a network that was cut from a model like it."""
    imported = import_model(network)

    def scores(features: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
        given = {FEATURES: features, **weights}
        return trace(imported, [str(encoding.card.scores)], given, Mode())[0]

    return encoding.finished(scores, weights_of(network))


def adopt(
    model: TableModel, examples: Examples, names: list[str], task: str | None, tell: Tell
) -> None:
    """Give a plain model its targets. The width of its output has a say in the task."""
    head = model.head()
    if not head.width:
        raise ValueError(f"The model does not state the width of its output {head.output!r}.")
    model.card.scores = head.output
    first = next(examples.column(examples.training, names[0]))
    if len(names) > 1 and task == "classification":
        raise ValueError("A model of your own can learn one column of classes, but not several.")
    if task is None and (len(names) > 1 or (first.ndim == 1 and head.width > 1)):
        task = "regression" if len(names) > 1 else "classification"
    found, *_ = [find_classes(examples, name, task, tell) for name in names]
    model.card.targets = [target := Target(names, head.output)]
    if found and (task or len(found) == 2 or first.dtype.kind == "O"):
        target.classes = _one_for_each_score(found, head.width)
        target.prediction, target.probabilities = head.add_labels(
            model.proto, target.labels, ("prediction", "probabilities"), keep_outputs=True
        )


def _score(
    model: TableModel, examples: Examples, chosen: np.ndarray, options: FitOptions
) -> list[Report]:
    blocks = examples.blocks(chosen, [*model.card.types, *model.card.target_columns])
    return evaluate(Predictor(model, options.device, options.threads), blocks)


def _one_for_each_score(found: list[Any], width: int) -> list[Any]:
    """A class for each of the model's scores, or two for its only one."""
    count = max(width, 2)
    if len(found) == count:
        return found
    if all(type(label) is int and 0 <= label < count for label in found):
        return list(range(count))
    raise ValueError(
        f"The target has {len(found)} classes, {some_of(found)}, but the model scores {count}."
    )


def _encoded(
    front: onnx.ModelProto, card: Card, examples: Examples, chosen: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray | None]:
    """X, y and the weights. The model's own encoder runs, so training sees what prediction will."""
    ports = input_ports(front)
    session = Session(front.SerializeToString(), threads=1) if card.features else None

    def encode(block: Mapping[str, Column]) -> dict[Any, np.ndarray]:
        feeds: dict[Any, np.ndarray] = card.feeds(ports, block)
        if session is not None:
            feeds = {card.features: session.run(feeds)[0]}
        return feeds | {None: encode_targets(block, card.targets)}

    X = examples.laid_out(map(encode, examples.blocks(chosen, [*card.types, *card.target_columns])))
    return X, X.pop(None), None if examples.weights is None else examples.weights[chosen]


def _constant_scores(targets: Sequence[Target], y: np.ndarray) -> np.ndarray:
    """The logarithm of each class's share, and the mean of each number, which is 0."""
    totals = np.bincount(y, minlength=targets[0].width) if y.ndim == 1 else y.sum(axis=0)
    is_class = np.repeat([bool(t.classes) for t in targets], [t.width for t in targets])
    return np.log(np.where(is_class, (totals + 1) / len(y), 1))


def _predicted(scores: np.ndarray, target: Target) -> np.ndarray:
    if target.classes is None:
        return scores * np.array(target.scale) + target.offset
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


@contextmanager
def _explaining_divergence(
    trainer: Trainer, rate: float, options: FitOptions, card: Card
) -> Iterator[None]:
    try:
        yield
    except DivergenceError:
        unscaled = "" if card.features else ", or scale the columns: this model takes them raw"
        raise DivergenceError(
            f"Training diverged in epoch {trainer.epoch + 1}. Give a {options.rate_name} below "
            f"{rate:g}{unscaled}."
        ) from None
