"""A folder that `ortdata tune` or an estimator wrote, as `predict` and `evaluate` use it."""

import argparse
import math

import numpy as np

import ortdata
from ortdata._folders import MANIFEST, Folder, locate
from ortdata.cli._flags import JOBS
from ortdata.cli._paths import check_output
from ortdata.cli._raw_rows import RawRows
from ortdata.cli._showing import cell_text
from ortdata.tabular import Report, Target, reports_of


class TunedFolder:
    """MODEL as its estimator, and the `rows` of DATA."""

    def __init__(self, arguments: argparse.Namespace, labelled: bool) -> None:
        path = arguments.model
        notes = Folder.around(locate(path)).config(MANIFEST).get("estimator", {})
        if (kind := notes.get("kind")) not in JOBS:
            raise ValueError(
                f"{path} is a folder that neither `ortdata tune` nor an estimator wrote. Give one "
                "of those, or an ONNX file."
            )
        self.classifies, self._trained = kind in ("classify", "images"), notes.get("columns", {})
        if kind == "chat" and not labelled:
            raise ValueError(
                f"{path} is a chat model, whose answers onnxruntime-genai generates. `ortdata "
                "evaluate` scores it."
            )
        for name in ("probabilities", "plot"):
            if getattr(arguments, name, None) and not self.classifies:
                raise ValueError(f"--{name} needs a classifier, but {path} is none.")
        for name in ("out", "plot"):
            if output := getattr(arguments, name, None):
                check_output(output, f"--{name}", [x for x in path.rglob("*") if x.is_file()])
        self.rows, self._kind = RawRows(arguments, kind, self._trained, labelled), kind
        self._estimator = getattr(ortdata, JOBS[kind])(path, device=arguments.device)

    def predictions(self, with_probabilities: bool) -> dict[str, np.ndarray]:
        """The columns that `predict` adds."""
        if not self.classifies:
            passages = self._trained.get("inputs", ())[1:]
            prompt = "document" if self.rows.inputs[0] in passages else "query"
            with self.rows.naming_lines():
                embeddings = self._estimator.transform(self.rows.X, prompt)
            return {f"embedding__{at}": column for at, column in enumerate(embeddings.T)}
        classes, probabilities = self.targets[0].labels, self._probabilities()
        added = {"prediction": classes[probabilities.argmax(1)]}
        names = [f"probability_{label}" for label in classes]
        return added | dict(zip(names, probabilities.T, strict=True) if with_probabilities else ())

    @property
    def targets(self) -> list[Target]:
        """A classifier's one, whose classes are spelt as a table would."""
        if not self.classifies:
            return []
        classes = [*map(cell_text, self._estimator.classes_.tolist())]
        return [Target([self.rows.target or "label"], classes=classes)]

    def reports(self) -> list[Report]:
        """A classifier's."""
        labels = dict.fromkeys(self.targets[0].columns, np.array(self.rows.y, object))
        return reports_of(self.targets, [(labels, [self._probabilities()])])

    def scores(self) -> dict[str, float]:
        """Those of an embedder or a chat model."""
        with self.rows.naming_lines():
            score = self._estimator.score(self.rows.X)
        if self._kind == "embed":
            return {"mean reciprocal rank": score}
        return {"loss": -score, "perplexity": math.exp(min(-score, 700))}

    def _probabilities(self) -> np.ndarray:
        with self.rows.naming_lines():
            return self._estimator.predict_proba(self.rows.X)
