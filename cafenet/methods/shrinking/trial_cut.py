"""What a cut will take, from one that is tried on a single batch."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

from torch import nn

from cafenet.methods.shrinking.cutting import Allocator, by_importance
from cafenet.methods.shrinking.descent import Descent
from cafenet.progress import Progress
from cafenet.tasks.batch import Batch, Forward
from cafenet.tasks.task import Task
from search.stages import geometric_stages


@dataclass
class Timings:
    """Seconds, by what took them."""

    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - started

    def watched(self, model: nn.Module) -> nn.Module:
        """From now on, its calls count as `model`."""
        starts: list[float] = []

        def stop(*_: Any) -> None:
            self.seconds["model"] += time.perf_counter() - starts.pop()

        model.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
        model.register_forward_hook(stop)
        return model


@dataclass(frozen=True)
class CutSeconds:
    fixed: float
    """Ranking, choosing, narrowing and solving, which take as long for any number of batches."""
    importance: float
    """For each batch, like the next two. It is about a step of training."""
    first_refit_pass: float
    further_refit_pass: float
    has_refit: bool

    def total(self, batches: int, refit_passes: int) -> float:
        refit = self.first_refit_pass + max(0, refit_passes - 1) * self.further_refit_pass
        return self.fixed + batches * (self.importance + refit)


@dataclass(frozen=True, kw_only=True)
class _TimedTask(Task):
    timings: Timings

    def forward(self, model: Any, batch: Batch) -> Forward:
        with self.timings.of("forward"):
            return super().forward(model, batch)


def time_a_cut(
    descent: Descent, allocate: Allocator, needs_refit: Callable[[float], bool], roughly: bool
) -> CutSeconds:
    """It goes half of the way to the budget, and is thrown away.

    `needs_refit` is told the seconds of a step, so that no refit is tried in vain. If `roughly`,
    only the importance is timed: the refit's two models are taken to need as long as its gradient.
    """
    net, constraints, timings = descent.net, descent.constraints, Timings()
    parts = {each.name: getattr(descent.task, each.name) for each in fields(descent.task)}
    task = _TimedTask(**parts, timings=timings).with_calibration(descent.task.calibration[:1])
    quiet = replace(descent.runtime, progress=Progress(quiet=True))
    cutter = replace(descent, task=task, runtime=quiet).cutter(by_importance(allocate, constraints))
    widest = constraints.costs(list(net.widest.values()))
    with timings.of("importance"):
        cutter.measure(net)
    seconds, importance = timings.seconds, timings.seconds["importance"]
    cutter.refit_passes = min(cutter.refit_passes, int(needs_refit(importance)))
    if roughly:
        refit = importance * cutter.refit_passes
        return CutSeconds(0, importance, refit, refit / 3, bool(cutter.refit_passes))
    with timings.of("choice"):
        choice = cutter.chosen(net, geometric_stages(widest, constraints.limits, 2)[0])
    seconds["forward"] = 0
    with timings.of("cutting"):
        narrow, cut = net.narrowed(net.width.atoms_around(*choice), choice.widths)
        cutter.refit(net, narrow, cut)
    # A forward pass is a third of a gradient. The refit takes one to find its layers, and each
    # further pass takes the wide and the narrow model half of the way, on average.
    forward = min(importance, seconds["forward"]) / 3
    per_batch = seconds["forward"] - forward
    fixed = seconds["choice"] + seconds["cutting"] - per_batch
    return CutSeconds(fixed, importance, per_batch, forward, bool(cutter.refit_passes))
