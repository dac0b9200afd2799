"""The progress bar."""

from ortdata.callbacks._base import Callback, Run


class ProgressBar(Callback):
    """One bar for the whole fit, on standard error. ``fit(verbose=True)`` adds it."""

    def on_fit_begin(self, run: Run) -> None:
        from tqdm.auto import tqdm

        self._bar = tqdm(unit=" batches", dynamic_ncols=True, disable=run.rank != 0)
        self._latest: dict[str, str] = {}

    def on_epoch_begin(self, run: Run) -> None:
        self._batch = run.batch
        if run.batches is not None:
            self._bar.total = self._bar.n + (run.epochs - run.epoch) * run.batches - run.batch
        self._bar.set_description(f"epoch {run.epoch + 1}/{run.epochs}", refresh=False)

    def on_block_end(self, run: Run) -> None:
        self._bar.set_postfix(self._latest | {"loss": f"{run.mean_loss():.4g}"}, refresh=False)
        self._bar.update(run.batch - self._batch)
        self._batch = run.batch

    def on_epoch_end(self, run: Run) -> None:
        shown = {name: values for name, values in run.history.items() if name != "learning_rate"}
        self._latest = {name: f"{values[-1]:.4g}" for name, values in shown.items() if values}
        self._bar.set_postfix(self._latest, refresh=False)

    def on_fit_end(self, run: Run) -> None:
        self._bar.close()
        del self._bar
