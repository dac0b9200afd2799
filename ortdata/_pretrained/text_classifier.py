"""Fine-tunes an encoder to classify texts, or pairs of texts."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from ortdata import layers
from ortdata._folders import Folder
from ortdata._onnx.model import Model
from ortdata._onnx.parameters import layer_inputs
from ortdata._pretrained.classifier import ClassifierJob, PretrainedClassifier
from ortdata._pretrained.job import Configs
from ortdata._pretrained.text import TextJob
from ortdata._pretrained.tokens import text_rows
from ortdata.data import Container

# What transformers calls a head that scores each token: for masked words, or for tags.
_TOKEN_HEADS = ("cls", "head", "vocab_transform", "lm_head", "classifier")


class TextClassifierJob(TextJob, ClassifierJob):
    kind, architecture = "classify", "ForSequenceClassification"
    learning_rate, new_head_learning_rate = 5e-5, 3e-3

    def __init__(self, folder: Folder, y: Any, max_length: int | None) -> None:
        TextJob.__init__(self, folder, max_length)
        ClassifierJob.__init__(self, folder, y)

    def features(self, model: Model) -> tuple[list[layers.Layer], dict[str, Any]]:
        name, output = next(iter(model.outputs.items()))
        if len(output.shape or ()) == 2:
            return [], {}
        if name != "logits":
            return [self.pooling()], {}
        found = [*layer_inputs(model)]
        old = next((each for each in found if each in _TOKEN_HEADS), found[-1])
        return [self.pooling()], {"replace": old}

    def examples(self, X: Any, y: Any) -> Container:
        rows = text_rows(X, (1, 2), "texts, or pairs of texts")
        targets = {} if y is None else {"y": self.targets(y, len(rows))}
        return Container(targets, X=self.tokens.encode(rows))

    def configs(self) -> Configs:
        # It is no longer an embedder.
        return super().configs() | {"modules.json": None}


@dataclass(eq=False, repr=False)
class OrtTextClassifier(PretrainedClassifier):
    """Fine-tunes a published encoder to classify texts, or pairs of texts.

    X is a list, an array, a Series or a table of one or two columns, and y has a label for each
    row. A bare encoder gets a linear head on its pooled tokens. A head that the model has stays if
    its labels are y's, and otherwise its last layer is replaced. Before any fit, a model that has a
    head predicts as it is.

    Parameters
    ----------
    model : path or str
        A folder or a Hugging Face id. It is never changed, and each fit starts from it.
    file : str, optional
        Which of its ONNX files. By default the plain one.
    epochs, batch_size : int
    learning_rate : float, optional
        The peak of Adam's rate, which rises for a tenth of the steps and then falls to 0. By
        default 5e-5, or 1e-3 for an adapter or a head alone. A new head's is at least 3e-3.
        Gradients are clipped to a norm of 1.
    trainable : list of str, optional
        As in `Trainer`. By default all but a large table of token embeddings. The head trains
        besides, so ``[]`` trains it alone.
    adapter : LoRA, None or "auto"
        "auto" is ``LoRA()`` for a quantized file, unless `trainable` is given.
    validation_fraction : float or "auto"
        The share of rows to hold out. The fit ends on the epoch that is best on them. "auto" is a
        tenth, up to 1,000 rows, if there are 2,000 rows or more and several epochs.
    test_fraction : float
        The share of rows that neither train nor choose the epoch, and so give a fair score.
    max_length : int, optional
        Longer texts are cut to so many tokens, with a warning. By default the folder's.
    callbacks : list of Callback
        With a `callbacks.Checkpoint`, a fit that is run again resumes.
    random_state : int, RandomState or None
        Fixes the head, the held-out rows and the order of batches.
    verbose : bool
        Show a progress bar.
    device, threads
        As in `Trainer`.

    Attributes
    ----------
    classes_ : array
    history_ : History
    initial_scores_, scores_ : dict or None
        On the rows of `test_fraction`, before and after the fit.
    n_test_rows_ : int
    """

    _: KW_ONLY
    max_length: int | None = None

    __module__ = "ortdata"

    def _job(self, folder: Folder, y: Any) -> TextClassifierJob:
        return TextClassifierJob(folder, y, self.max_length)
