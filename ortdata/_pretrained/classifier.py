"""What the classifiers of texts and of images share: labels, and predictions from logits."""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ortdata import layers
from ortdata._disk import FilePath
from ortdata._folders import MANIFEST, Folder
from ortdata._onnx.model import Model, ModelSource
from ortdata._onnx.parameters import layer_inputs
from ortdata._pretrained.base import PretrainedEstimator
from ortdata._pretrained.conventions import not_fitted
from ortdata._pretrained.job import Configs, Job, RowError
from ortdata.data import Container
from ortdata.training import Trainer

# What transformers, torchvision, timm, Keras and `with_head` call the layer that gives the logits.
_HEAD = re.compile(r"(^|\.)(classifier|fc|heads?|predictions|score)(_\d+)?(\.|$)")
# A backbone's outputs that have one vector a row.
POOLED_OUTPUTS = ("image_embeds", "pooler_output", "sentence_embedding")


class ClassifierJob(Job):
    """A job whose model gives a logit for each class.

    Attributes
    ----------
    classes : array
        Sorted: those of y, or with no y, the folder's.
    has_same_labels : bool
        Whether the folder names these classes, so that a head which it has can stay.
    labels : list
        The classes in the order of the logits.
    """

    loss, metric = "cross_entropy", "accuracy"
    # How transformers' names of such models end.
    architecture: str
    new_head_learning_rate: float

    def __init__(self, folder: Folder, y: Any) -> None:
        super().__init__(folder)
        stated = _stated_labels(folder)
        self.classes = np.unique(np.array(stated) if y is None else checked_labels(y))
        if y is not None and len(self.classes) < 2:
            raise ValueError(
                f"y has only the class {self.classes.tolist()}, but needs two or more."
            )
        self.labels = self.classes.tolist()
        by_name, names = {str(x): x for x in self.labels}, [*map(str, stated)]
        if self.labels != stated and sorted(by_name) == sorted(names):
            self.labels = [by_name[name] for name in names]
        elif y is None:
            self.labels = stated
        self.has_same_labels = [*map(str, self.labels)] == names

    def model(self, file: Path, seed: int | None) -> ModelSource:
        model = self.imported(file)
        (name, output), last = next(iter(model.outputs.items())), [*layer_inputs(model)][-1:]
        is_named = name == "logits" or any(map(_HEAD.search, last))
        has_head = len(output.shape or ()) == 2 and is_named and name not in POOLED_OUTPUTS
        if seed is None:
            self._require_head(has_head)
        if seed is None or (has_head and self.has_same_labels):
            self.head = last
            return file
        pooling, place = ([], {"replace": last[0]}) if has_head else self.features(model)
        # `with_head` reads its own.
        del model
        head = [*pooling, layers.Linear(len(self.labels))]
        headed = layers.with_head(file, head, seed=seed, **place)
        self.head = [headed.graph.initializer[-1].name.removesuffix(".bias")]
        self.head_learning_rate = self.new_head_learning_rate
        return headed

    def imported(self, file: Path) -> Model:
        """The model, checked to take this job's inputs."""
        raise NotImplementedError

    def features(self, model: Model) -> tuple[list[layers.Layer], dict[str, Any]]:
        """The layers that give a vector a row of a model with no head, and `with_head`'s place."""
        raise NotImplementedError

    def _require_head(self, has_head: bool) -> None:
        """Refuse to predict with a model that was never trained to classify."""
        if not (has_head and self.labels):
            raise not_fitted(
                f"{self.folder.name} has no head with labels in its config.json, so call fit first."
            )
        problem = self.folder.config("config.json").get("problem_type")
        if problem in ("multi_label_classification", "regression"):
            raise not_fitted(
                f"The head of {self.folder.name} is for {problem}, and not for one label a row, so "
                "call fit first."
            )

    def targets(self, y: Any, rows: int) -> np.ndarray:
        """The index of each label's logit."""
        labels, index = checked_labels(y).tolist(), {x: at for at, x in enumerate(self.labels)}
        if len(labels) != rows:
            raise ValueError(f"X has {rows} rows, but y has {len(labels)} labels.")
        for row, label in enumerate(labels):
            if label not in index:
                raise RowError(
                    row, f"has the label {label!r:.80}, which is none of {self.labels!r:.200}."
                )
        return np.array([index[label] for label in labels], np.int64)

    def spare_rows(self, examples: Container) -> np.ndarray:
        """Each class keeps a row to train on."""
        firsts = np.unique(examples["y"], return_index=True)[1]
        return np.delete(np.arange(examples.n_rows), firsts)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """A column for each of `classes`. Labels that share a name add up."""
        if logits.shape[1:] != (len(self.labels),) or len(self.classes) < 2:
            raise ValueError(
                f"{self.folder.name} gives scores of shape {logits.shape[1:]} for the labels "
                f"{self.labels!r:.200}, but a classifier has one for each of two or more. Call fit."
            )
        found = np.zeros((len(self.classes), len(logits)), logits.dtype)
        odds = np.exp(logits.T - logits.max(1))
        np.add.at(found, self.classes.searchsorted(self.labels), odds / odds.sum(0))
        return found.T

    def configs(self) -> Configs:
        config: dict[str, Any] = {"problem_type": "single_label_classification"}
        if names := self.folder.config("config.json").get("architectures"):
            families = (name.partition("For")[0].removesuffix("Model") for name in names)
            config["architectures"] = [family + self.architecture for family in families]
        return super().configs() | {"config.json": config}

    def notes(self) -> dict[str, Any]:
        # id2label holds only text, and classes may be numbers.
        return super().notes() | {"labels": self.labels}

    def save(
        self, trainer: Trainer, target: FilePath, notes: dict[str, Any], **options: Any
    ) -> None:
        super().save(trainer, target, notes, labels=self.labels, **options)


class PretrainedClassifier(PretrainedEstimator):
    """An estimator whose job is a `ClassifierJob`."""

    def fit(self, X: Any, y: Any = None, *, validation: Any = None) -> Any:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y, a label for each row.")
        return super().fit(X, y, validation=validation)

    fit.__doc__ = PretrainedEstimator.fit.__doc__

    @property
    def classes_(self) -> np.ndarray:
        """The labels, sorted."""
        return self._classifier().classes

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each row."""
        return self.classes_[self.predict_proba(X).argmax(1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """A probability for each row and each of `classes_`."""
        return self._classifier().probabilities(self._outputs(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        labels, found = checked_labels(y), self.predict(X)
        if len(labels) != len(found):
            raise ValueError(f"X has {len(found)} rows, but y has {len(labels)} labels.")
        if (labels.dtype.kind == "U") != (found.dtype.kind == "U"):
            raise ValueError(
                f"y has the label {labels[0].item()!r:.80}, and the classes are "
                f"{self.classes_.tolist()!r:.200}, but all must be text, or all numbers."
            )
        return float(np.average(labels == found, weights=sample_weight))

    def _classifier(self) -> ClassifierJob:
        with self._opened() as (job, _):
            assert isinstance(job, ClassifierJob)
            return job


def checked_labels(y: Any) -> np.ndarray:
    """A vector of text, of whole numbers or of booleans."""
    given = np.asarray(y, object)
    given = given[:, 0] if given.shape[1:] == (1,) else given
    if given.ndim != 1 or not len(given):
        raise ValueError(f"y has shape {given.shape}, but must have one label for each row.")
    labels = given.tolist()
    # Only a program that has imported pandas can hold its missing value.
    pandas_na = getattr(sys.modules.get("pandas"), "NA", None)
    for row, label in enumerate(labels):
        is_missing = label is None or label is pandas_na or np.any(label != label)
        if is_missing or (isinstance(label, str) and not label.strip()):
            raise RowError(row, "has no label. Give it one, or leave the row out.")
        if isinstance(label, str) != isinstance(labels[0], str):
            raise RowError(
                row,
                f"has the label {label!r:.80}, and the first has {labels[0]!r:.80}, but all "
                "must be text, or all numbers.",
            )
    array = np.array(labels)
    is_whole = array.dtype.kind == "f" and np.isfinite(array).all() and not (array % 1).any()
    if array.ndim != 1 or not (array.dtype.kind in "biuU" or is_whole):
        kind = "continuous" if array.dtype.kind == "f" else "unknown"
        raise ValueError(f"Unknown label type: y is {kind}, but must hold a class for each row.")
    return array


def _stated_labels(folder: Folder) -> list[Any]:
    """Those of the folder's head, in the order of its logits."""
    named = folder.config("config.json").get("id2label") or {}
    names = [named[key] for key in sorted(named, key=int)]
    typed = folder.config(MANIFEST).get("estimator", {}).get("labels", [])
    return typed if [*map(str, typed)] == names else names
