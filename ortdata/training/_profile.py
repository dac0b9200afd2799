"""Where a step spends its time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from html import escape
from tempfile import TemporaryDirectory
from typing import Any

from ortdata._backends import Call, Profiler, peak
from ortdata._ir import is_static, product
from ortdata._runtime import default_threads
from ortdata._step import GraphKind, RunningLoss, aligned, step_graph
from ortdata.loader import Rows
from ortdata.training._feed import whole
from ortdata.training._model import TrainableModel
from ortdata.training._stepper import Stepper

_PHASES = ("forward", "backward", "update", "other")
_NO_LAYER = "(no layer)"


@dataclass(frozen=True, repr=False)
class Profile:
    """What `Trainer.profile` gives. It prints as `table`.

    Attributes
    ----------
    calls : list of named tuples
        Each call of a kernel: its ``layer``, ``phase``, ``kernel`` and ``seconds``, and whether it
        ran ``on_runtime``. A native matmul or convolution also has ``sizes``, whose product is
        its number of multiplications.
    threads : int
    peak : float or None
        The most float32 multiplications a second, as measured on one core, times the threads.
    skipped : float or None
        The share of the matmuls' and convolutions' multiplications that the step leaves out, such
        as those of padding. Like `peak`, it is None on the standard graph.
    """

    __module__ = "ortdata.training"

    calls: list[Call]
    threads: int
    peak: float | None
    skipped: float | None

    @property
    def seconds(self) -> float:
        """The time of all the calls."""
        return _seconds(self.calls)

    def table(self, rows: int | None = 12) -> str:
        """The slowest layers, kernels and matmuls: so many of each, or with None, all."""
        layers = _grouped(self.calls, lambda call: call.layer or _NO_LAYER)
        kernels = _grouped(self.calls, lambda call: call.kernel + " (runtime)" * call.on_runtime)
        matmuls = _grouped((call for call in self.calls if call.sizes), _title)
        tables = {"layer": layers, "kernel": kernels, "matmul or convolution": matmuls}
        parts = (self._lines(title, groups, rows) for title, groups in tables.items() if groups)
        return "\n\n".join(map("\n".join, [self._headline(), *parts]))

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return f"<pre>{escape(self.table())}</pre>"

    def _headline(self) -> list[str]:
        phases = zip(_PHASES, _by_phase(self.calls), strict=True)
        times = ", ".join(f"{phase} {time}" for phase, time in phases if time)
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        lines = [f"A step takes {_milliseconds(self.calls)} ms on {threads}: {times}."]
        if self.peak is None:
            return [*lines, "ONNX Runtime runs it all, and 'other' is the loss and the update."]
        fallen = [call for call in self.calls if call.on_runtime]
        ops = ", ".join(_grouped(fallen, lambda call: call.kernel))
        share = f"{_seconds(fallen) / self.seconds:.1%} of it: {ops}" if fallen else "none of it"
        lines.append(f"ONNX Runtime runs {share}.")
        skipped = (
            ""
            if self.skipped is None
            else f" The step skips {self.skipped:.0%} of its multiplications."
        )
        return [*lines, f"The peak is {self.peak * 2e-9:.0f} GFLOPS.{skipped}"]

    def _lines(self, title: str, groups: dict[str, list[Call]], most: int | None) -> list[str]:
        shown = list(groups.items())[:most]
        if rest := list(groups.values())[len(shown) :]:
            shown.append((f"{len(rest)} more", [call for calls in rest for call in calls]))
        rows = [[title, "calls", "ms", "share", *_PHASES, "of peak"]]
        for name, calls in shown:
            share = f"{_seconds(calls) / (self.seconds or 1):.1%}"
            numbers = [str(len(calls)), _milliseconds(calls), share, *_by_phase(calls)]
            rows.append([name, *numbers, self._of_peak(calls)])
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        return aligned([*zip(*columns, strict=True)], range(1, len(columns)))

    def _of_peak(self, calls: Sequence[Call]) -> str:
        if not (self.peak and (seconds := _seconds(call for call in calls if call.sizes))):
            return ""
        return f"{sum(call.multiplications for call in calls) / seconds / self.peak:.0%}"


def profile(model: TrainableModel, rows: Rows) -> Profile:
    if model.backend.device.has_own_memory:
        raise ValueError(
            "profile times a step on the CPU. On CUDA a step is replayed as one graph, so run your "
            "program under Nsight Systems: nsys profile --cuda-graph-trace=node python ..."
        )
    if not len(rows):
        raise ValueError("X has no rows, but at least one is needed.")
    library, threads = model.backend.library, model.backend.threads or default_threads()
    with TemporaryDirectory() as folder:
        twin = model.twin(profiler := Profiler(folder))

        def step() -> None:
            Stepper(twin, RunningLoss()).run(whole(rows))

        calls = profiler.measure(step, library, model.objective.model)
    if not calls:
        raise ValueError("No label of this batch counts in the loss, so it gives no step to time.")
    if library is None:
        return Profile(calls, threads, None, None)
    done, plain = sum(call.multiplications for call in calls), _plain_count(twin, profiler, rows)
    return Profile(
        calls, threads, threads * peak(library), max(1 - done / plain, 0) if plain else None
    )


def _plain_count(twin: TrainableModel, profiler: Profiler, rows: Rows) -> int | None:
    """The multiplications of a step that skips nothing, if the batch's shape alone gives them."""
    recipe = replace(twin.recipe, skips_work=False, has_own_kernels=True)
    signature = twin.validator.signature(GraphKind.STEP, whole(rows))
    profiler.instructions.clear()
    twin.backend.compile(step_graph(recipe, signature), signature)
    counts: list[Any] = [product([*each.sizes]) for each in profiler.instructions if each.sizes]
    return sum(counts) if is_static(counts) else None


def _grouped(calls: Iterable[Call], key: Callable[[Call], str]) -> dict[str, list[Call]]:
    """With the slowest group first."""
    groups = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    return dict(sorted(groups.items(), key=lambda group: -_seconds(group[1])))


def _title(call: Call) -> str:
    return f"{call.kernel} {' x '.join(map(str, call.sizes))}"


def _seconds(calls: Iterable[Call]) -> float:
    return sum(call.seconds for call in calls)


def _milliseconds(calls: Sequence[Call]) -> str:
    return f"{_seconds(calls) * 1e3:.3f}" if calls else ""


def _by_phase(calls: Sequence[Call]) -> list[str]:
    return [_milliseconds([call for call in calls if call.phase == phase]) for phase in _PHASES]
