"""Refuses data from which a loss would teach the model something else than was meant."""

from collections.abc import Callable, Mapping

import numpy as np

from ortdata import losses
from ortdata._step.forward import compares_rows, items_per_row
from ortdata._step.objective import Objective
from ortdata._step.terms import Term

Arrays = Mapping[str, np.ndarray]
Predict = Callable[[Arrays], np.ndarray]

_ROWS_COMPARED = 256
# Fewer labels may equal the tokens by chance.
_FEWEST_LABELS = 4
_PAIRS_IN_ROWS = "Give each input the shape (rows, 2, ...), with a query and its passage in a row."


def check_reduction(objective: Objective, accumulate: int, ranks: int) -> None:
    """Refuse to add up the gradients of parts of a batch, if the loss is no sum over its rows."""
    if accumulate * ranks > 1 and compares_rows(objective):
        split = f"accumulate={accumulate}" if accumulate > 1 else f"{ranks} ranks"
        raise ValueError(
            f"InfoNCE takes a batch's other rows for negatives, so with {split} it would see only "
            "a part of them. Use one larger batch, with recompute=True if memory is short."
        )


class MisuseCheck:
    """Checks data against the losses. `predict` runs the model on a few rows, where need be."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._is_probed = False

    def __call__(self, arrays: Arrays, predict: Predict, *, shuffles_rows: bool) -> None:
        """`arrays` has the data's rows, by the name of the graph's input for each array."""
        model = self._objective.model
        inputs = {name: x for name, x in arrays.items() if name in model.inputs}
        for term in self._objective.terms:
            labels = arrays.get(term.target)
            if isinstance(term.loss, losses.InfoNCE):
                if labels is None and items_per_row(model, inputs) is None:
                    self._check_pairs(term, inputs, predict, shuffles_rows)
            elif isinstance(term.loss, losses.CrossEntropy | losses.NextToken):
                assert labels is not None
                for name in (n for n, x in inputs.items() if _may_be_tokens(x, labels)):
                    self._check_labels(term, inputs, name, labels, predict)

    def _check_pairs(self, term: Term, inputs: Arrays, predict: Predict, shuffles: bool) -> None:
        model = self._objective.model
        shape = model.outputs[term.output].shape
        if shape is not None and len(shape) == 3 and self._may_probe(term):
            if any(self._holds_tokens(inputs, name, predict) for name in inputs):
                raise ValueError(
                    f"Output {term.output!r} has a vector for each token, and InfoNCE would take "
                    "the tokens for partners and negatives. Pool them into one vector a row, as "
                    f"layers.with_head does with layers.MeanPool. {_PAIRS_IN_ROWS}"
                )
            self._is_probed = True
        elif shuffles and (shape is None or len(shape) == 2):
            raise ValueError(
                "With no y, InfoNCE pairs row 0 with row 1 and so on, but this data shuffles or "
                f"shards its rows, which parts the pairs. {_PAIRS_IN_ROWS} From rows that are in "
                "pairs, X.reshape(-1, 2, *X.shape[1:]) makes that."
            )

    def _holds_tokens(self, inputs: Arrays, name: str, predict: Predict) -> bool:
        """The items of a row are embedded each on its own, and tokens are not."""
        x, port = inputs[name], self._objective.model.inputs[name]
        if not isinstance(x, np.ndarray) or x.ndim < 2 or not x.size:
            return False
        is_text = x.dtype.kind in "iu" and (port.shape or ())[1:] == (None,) and x.shape[1] > 2
        if is_text and predict({n: each[:1] for n, each in inputs.items()}).shape[1] == x.shape[1]:
            return True
        changes = (_changes(inputs, name, 0, at, predict) for at in {0, x.shape[1] // 2})
        return any(each.any(axis=1).sum() > 1 for each in changes if each is not None)

    def _check_labels(
        self, term: Term, inputs: Arrays, name: str, labels: np.ndarray, predict: Predict
    ) -> None:
        tokens, labels = inputs[name][:_ROWS_COMPARED], labels[:_ROWS_COMPARED]
        counts = (labels >= 0) & (labels != term.loss._ignored)
        are_same = _agree(labels, tokens, counts)
        are_next = _agree(labels[:, :-1], tokens[:, 1:], counts[:, :-1])
        if isinstance(term.loss, losses.NextToken):
            if are_next and not are_same:
                raise ValueError(
                    f"y is already {name!r} moved on by one token, and 'next_token' would move it "
                    "again. Give labels that line up with the input, or use 'cross_entropy'."
                )
        elif are_same and not are_next and self._may_probe(term):
            row = int(counts.sum(axis=1).argmax())
            if _is_causal(inputs, name, row, np.flatnonzero(counts[row]), predict):
                raise ValueError(
                    f"y equals the input {name!r}, so 'cross_entropy' would teach this decoder to "
                    "copy the token that it is given. To predict the next one, as transformers "
                    "does from such labels, use loss='next_token'."
                )
            self._is_probed = True

    def _may_probe(self, term: Term) -> bool:
        return not self._is_probed and term.output == self._objective.output


def _may_be_tokens(x: np.ndarray, labels: np.ndarray) -> bool:
    return x.ndim == 2 and x.dtype.kind in "iu" and x.shape == labels.shape


def _agree(labels: np.ndarray, tokens: np.ndarray, counts: np.ndarray) -> bool:
    return counts.sum() >= _FEWEST_LABELS and np.array_equal(labels[counts], tokens[counts])


def _is_causal(inputs: Arrays, name: str, row: int, counted: np.ndarray, predict: Predict) -> bool:
    """Whether a token bears on the later positions of the output, and on no earlier one."""
    at, length = max(counted[(len(counted) - 1) // 2], 1), inputs[name].shape[1]
    changes = _changes(inputs, name, row, at, predict)
    if changes is None or changes.ndim != 2 or length not in changes.shape:
        return False
    by_position = np.asarray(changes.any(axis=1 if changes.shape[0] == length else 0))
    return bool(by_position[at + 1 :].any() and not by_position[:at].any())


def _changes(inputs: Arrays, name: str, row: int, at: int, predict: Predict) -> np.ndarray | None:
    """Which of a row's outputs change if one position of an input takes another's value."""
    twins = {n: x[[row, row]] for n, x in inputs.items()}
    values = twins[name][1]
    if (other := next((x for x in values if np.any(x != values[at])), None)) is None:
        return None
    values[at] = other
    before, after = predict(twins)
    return abs(after - before) > 1e-5 * abs(before).max()
