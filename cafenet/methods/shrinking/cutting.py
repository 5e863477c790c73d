"""One stage's cut: judge all variables, choose their values, and refit what is left."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from cafenet.methods.judging import Judge
from cafenet.methods.stage_loop import Choice
from cafenet.tasks.task import Task
from flops.budget import format_costs
from flops.constraints import Constraints
from search.importance_cut import Saliency
from search.stages import Stage
from supernet.dimensions import Widths
from supernet.network import Supernet
from supernet.space import SearchSpace

_TIGHTENINGS = 3
# Of a budget. No block is dropped that would leave more of it unused.
_LEAST_USE = 0.9

Chooser = Callable[[SearchSpace, Stage, Saliency], Widths]
Allocator = Callable[[SearchSpace, Constraints, Saliency, float], Widths]


def by_importance(
    allocate: Allocator,
    constraints: Constraints,
    timing: Callable[[Widths], float] | None = None,
    may_stop: bool = False,
) -> Chooser:
    """With `timing`, the last stage aims lower until its widths really meet the latency.

    If the descent `may_stop` at any stage, each stage must use most of its own budget.
    """

    def choose(space: SearchSpace, stage: Stage, losses: Saliency) -> Widths:
        aim, is_last = constraints.within(stage.budget), stage.budget == constraints.limits
        for _ in range(1 + _TIGHTENINGS):
            last = min(constraints.limits[name] / limit for name, limit in aim.limits.items())
            widths = allocate(space, aim, losses, _LEAST_USE * (1 if may_stop else min(1, last)))
            excess = timing(widths) / stage.budget["latency"] if timing and is_last else 0
            if excess <= 1:
                break
            lower = aim.costs(space.ordered(widths))["latency"] / excess
            aim = aim.within(aim.limits | {"latency": max(lower, space.reach(aim)[0]["latency"])})
        return widths

    return choose


def uniformly(model_space: SearchSpace, constraints: Constraints, load: float) -> Chooser:
    """In the last stage, the widths take the share `load` of the budget."""
    final = model_space.uniform_baseline(constraints, load)

    def choose(space: SearchSpace, stage: Stage, losses: Saliency) -> Widths:
        is_last = stage.budget == constraints.limits
        even = final if is_last else model_space.uniform_baseline(constraints.within(stage.budget))
        return {
            each.name: min(each.max_width, max(even[each.name], final[each.name]))
            for each in space.groups
        }

    return choose


@dataclass
class Cutter(Judge):
    task: Task
    choose: Chooser
    constraints: Constraints
    min_ratio: float
    weights: Callable[[Stage], Mapping[str, float]]
    """What a loss counts for, by dimension."""

    def search(self, net: Supernet, stage: Stage) -> Choice:
        with self.runtime.progress.task(f"Measuring importance, stage {stage.number}", 1):
            self.measure(net)
            choice = self.chosen(net, stage)
        costs = self.constraints.costs(net.space().ordered(choice.widths))
        limited = {quantity: costs[quantity] for quantity in stage.budget}
        self.runtime.progress.say(f"Stage {stage.number} cuts to {format_costs(limited)}.")
        return choice

    def chosen(self, net: Supernet, stage: Stage) -> Choice:
        """By what was last measured."""
        self.sort(net)
        space = net.space(self.min_ratio)
        widths = self.runtime.ranks.from_leader(
            lambda: self.choose(space, stage, self.losses(space, self.weights(stage)))
        )
        return Choice(widths)
