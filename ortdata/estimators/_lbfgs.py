"""L-BFGS: SciPy's search, on gradients from the runtime."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning

from ortdata.estimators._inputs import Samples, Weights
from ortdata.training import DivergenceError, Trainer, model_of


class Search:
    """Minimises the trainer's loss over all `parts`, with scikit-learn's penalty on `coefs_*`."""

    def __init__(
        self, trainer: Trainer, start: Weights, parts: Callable[[], Iterable[Samples]], alpha: float
    ) -> None:
        self._trainer, self._parts, self._alpha = trainer, parts, alpha
        self._shapes = {name: start[name].shape for name in sorted(start)}
        self._ends = np.cumsum([start[name].size for name in self._shapes])
        self._penalised = sum(x.size for name, x in start.items() if name.startswith("coefs"))
        self._point = self._packed(start)
        self.iterations, self.loss = 0, np.nan

    @property
    def weights(self) -> Weights:
        return self._unpacked(self._point)

    def run(self, verbose: bool, **options: float) -> None:
        def record(intermediate_result: Any) -> None:
            self._point, self.loss = intermediate_result.x.copy(), float(intermediate_result.fun)
            self.iterations += 1
            if verbose:
                print(f"Iteration {self.iterations}, loss = {self.loss:.8f}")

        try:
            with np.errstate(over="ignore", invalid="ignore"):
                result = minimize(
                    self._loss_and_gradient,
                    self._point,
                    method="L-BFGS-B",
                    jac=True,
                    callback=record,
                    options=options,
                )
        except KeyboardInterrupt:
            warnings.warn("Training interrupted by user.", stacklevel=2)
            return
        if not (np.isfinite(result.fun) and np.isfinite(result.x).all()):
            raise DivergenceError(
                "Training diverged: the loss or the parameter weights became non-finite. The last "
                "finite weights are kept. Scale X and y."
            )
        self._point, self.loss = result.x, float(result.fun)
        if result.status:
            warnings.warn(
                f"lbfgs failed to converge after {result.nit} iteration(s) (status={result.status})"
                f": {result.message}. Raise max_iter or max_fun, or scale the data.",
                ConvergenceWarning,
                stacklevel=2,
            )

    def _loss_and_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        model_of(self._trainer).state.write(self._unpacked(point))
        coefs, total = point[: self._penalised], 0.0
        loss, gradient = 0.5 * self._alpha * np.square(coefs).sum(), np.zeros_like(point)
        gradient[: self._penalised] = self._alpha * coefs
        for part in self._parts():
            weight = len(part.y) if part.weight is None else float(part.weight.sum(dtype=float))
            part_loss, part_gradients = self._trainer.gradients(*part)
            loss += part_loss * weight
            gradient += self._packed(part_gradients) * weight
            total += weight
        return loss / total, gradient / total

    def _packed(self, arrays: Weights) -> np.ndarray:
        return np.concatenate([arrays[name].ravel() for name in self._shapes], dtype=np.float64)

    def _unpacked(self, point: np.ndarray) -> Weights:
        pairs = zip(self._shapes.items(), np.split(point, self._ends[:-1]), strict=True)
        return {name: part.reshape(shape) for (name, shape), part in pairs}
