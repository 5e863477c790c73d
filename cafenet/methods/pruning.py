"""Pruning: judge a trained network's channels and blocks, cut the least important, and refit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from cafenet.engine.schedule import Countdown
from cafenet.errors import TrainingDiverged
from cafenet.methods.budgets import Timing, fast_enough
from cafenet.methods.context import Context
from cafenet.methods.loop import Record
from cafenet.tasks.task import Task
from flops.budget import format_costs
from flops.constraints import Constraints
from search.importance_cut import Saliency
from search.space import Candidate
from search.stages import Stage
from supernet.dimensions import Widths
from supernet.layout import Cut
from supernet.network import Supernet
from supernet.pruning.importance import Counted, Probe
from supernet.pruning.refit import refit
from supernet.pruning.saliency import Estimates, estimate_saliency
from supernet.space import SearchSpace

# Of a budget. No block is dropped that would leave more of it unused.
_LEAST_USE = 0.9


@dataclass
class Pruning:
    """All goes by the last `measure`, of the first rank, since each rounds otherwise."""

    context: Context
    task: Task
    constraints: Constraints
    refit_passes: int
    timing: Timing | None = None
    """With it, the last stage aims lower until its widths really meet the latency."""
    weights: Callable[[Stage], Mapping[str, float]] = lambda stage: {}
    """What a loss counts for, by dimension."""
    seconds: float | None = None
    """For the passes of one stage over the calibration batches. Fewer are read if need be."""
    spare_bins: int = field(default=0, init=False)
    _estimates: Estimates = field(init=False)

    def measure(self, net: Supernet, stage: Stage) -> None:
        """Also sorts the channels, so that narrow widths keep the important ones."""
        runtime = self.context.runtime
        title = f"Measuring importance, stage {stage.number}"
        with runtime.progress.task(title, 1), runtime.hardware.bf16_matmul():
            try:
                probes, net = self.task.probes(), runtime.hardware.place(net)
                by_position = self.context.recipe.shrink.gates == "positions"
                estimate = partial(estimate_saliency, net, by_position=by_position)
                self._estimates = estimate(self._in_time(probes), len(probes))
                if self._estimates.importance.is_flat:
                    # A model that fits its labels exactly has no gradient to judge by.
                    read = len(self._estimates.importance.probes)
                    self._estimates = estimate(self.task.probes(of_outputs=True)[:read])
            except FloatingPointError as error:
                advice = "Check the loss, or lower shrink.lr or supernet.lr."
                raise TrainingDiverged(f"{error} {advice}") from error
            # On every rank, since ranking frees the Gram matrices.
            orders = self._estimates.importance.orders
        net.width.reorder(runtime.ranks.from_leader(lambda: orders))

    def saliency(self, space: SearchSpace, stage: Stage) -> Saliency:
        return self.context.runtime.ranks.from_leader(
            lambda: self._estimates.losses(space, self.weights(stage))
        )

    def select(self, net: Supernet, stage: Stage, earlier: Sequence[Record]) -> Record:
        space = net.space(self.context.recipe.space.min_ratio)
        widths = self._widths(space, stage)
        costs = self.constraints.costs(space.ordered(widths))
        limited = format_costs({quantity: costs[quantity] for quantity in stage.budget})
        self.context.runtime.progress.say(f"Stage {stage.number} cuts to {limited}.")
        return {"widths": dict(widths), **costs}

    def repair(self, wide: Supernet, narrow: Supernet, cut: Cut) -> None:
        runtime = self.context.runtime
        with runtime.progress.task("Refitting", 1):
            self.refit(wide, narrow, cut, range(len(self.counted)))
        runtime.ranks.share(narrow)

    @property
    def counted(self) -> list[Counted]:
        """Of each piece of the calibration batches that there was time to read."""
        return self._estimates.importance.counted

    def refit(self, wide: Supernet, narrow: Supernet, cut: Cut, pieces: Sequence[int]) -> None:
        if not self.refit_passes:
            return
        probes = self.task.probes()
        probes, counted = [probes[at] for at in pieces], [self.counted[at] for at in pieces]
        with self.context.runtime.hardware.bf16_matmul():
            refit(wide, narrow, cut, probes, counted, self.refit_passes)
        if any(each.max_width < wide.widest[each.name] for each in narrow.resolution.variables):
            self.task.recalibrate(narrow.model, [self.task.pieces[at] for at in pieces])

    def greedy(self, space: SearchSpace, aim: Constraints, saliency: Saliency) -> Candidate:
        limits, shapes = self.constraints.limits, self.context.config_shapes
        # An early stage may fall as far as the last budget, unless the descent may end there.
        may_stop = self.context.recipe.shrink.max_drop is not None
        last = 1 if may_stop else min(limits[name] / each for name, each in aim.limits.items())
        cut = shapes.cut if shapes else SearchSpace.cut
        return space.ordered(cut(space, aim, saliency, _LEAST_USE * min(1, last)))

    def _in_time(self, probes: Sequence[Probe]) -> Iterator[Probe]:
        # A refit in one wave takes about as long as a gradient, and in many about twice as long.
        of_refit = min(2, (self.refit_passes + 2) / 3) if self.refit_passes else 0
        deadline = None if self.seconds is None else Countdown(self.seconds / (1 + of_refit))
        for probe in probes:
            yield probe
            if deadline and deadline.left() <= 0:
                return

    def _widths(self, space: SearchSpace, stage: Stage) -> Widths:
        aim, saliency = self.constraints.within(stage.budget), self.saliency(space, stage)

        def cuts(aim: Constraints) -> list[Candidate]:
            return [self.greedy(space, aim, saliency)]

        if self.timing and stage.budget == self.constraints.limits:
            return space.named(fast_enough(cuts, aim, space, self.timing, 1)[0])
        return space.named(cuts(aim)[0])


@dataclass
class UniformPruning(Pruning):
    """All widths keep one ratio, and importance only chooses their channels."""

    load: float = 1.0
    """The share of the budget that the last stage uses."""

    def _widths(self, space: SearchSpace, stage: Stage) -> Widths:
        uniform, constraints = self.context.space.uniform_baseline, self.constraints
        final = uniform(constraints, self.load)
        is_last = stage.budget == constraints.limits
        even = final if is_last else uniform(constraints.within(stage.budget))
        return {
            each.name: min(each.max_width, max(even[each.name], final[each.name]))
            for each in space.groups
        }
