"""The way down of `shrink`: its stages, their shares of the time, and the safeguards' verdicts."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from cafenet.engine.schedule import Countdown
from cafenet.methods.budgets import timing_log
from cafenet.methods.context import Context
from cafenet.methods.cut_search import SearchedPruning
from cafenet.methods.fine_tuning import FineTuner, ToBudget
from cafenet.methods.loop import descend
from cafenet.methods.max_drop import WithinDrop
from cafenet.methods.presets import candidate_count, kept_share, saliency_weights, stage_count
from cafenet.methods.pruning import Pruning, UniformPruning
from cafenet.methods.safeguards import CHECKING_PASSES, has_collapsed, has_improved, pass_seconds
from flops.constraints import Constraints
from search.stages import Stage, geometric_stages
from supernet.network import Supernet

# Of a time limit, for the passes over the calibration batches.
_CUTTING_SHARE = 0.15
_CUTTING_SHARE_WITHOUT_TRAINING = 0.6
_CUTTING_SHARE_WITHIN_A_DROP = 0.3
_SEARCH_BESIDE_CUTTING = 0.5
# Narrow layers run less efficiently, so time falls more slowly than FLOPs.
_TIME_BY_FLOPS = 0.75
# Where max_drop ends a descent is not known before.
_CUTS_WITHIN_A_DROP = 8
# Of the original over a batch. With less time, the larger networks take too much of it.
_PASSES_FOR_A_SCHEDULE_EACH = 150


class Reached(NamedTuple):
    net: Supernet
    facts: dict[str, Any]
    """Fields of its comparison that say how it was reached."""
    metric: float | None = None
    """Where the way down has measured it."""


@dataclass
class Descent:
    context: Context
    keeps_calibration: bool
    """The user has said how many examples to read, so no time limit lowers their number."""
    generating_seconds: float
    """That the original takes to answer the prompts."""
    seconds: float | None = field(init=False)
    """Of a time limit, for each network. It gets no more, even where a pause has left more."""

    def __post_init__(self) -> None:
        context = self.context
        networks = len(context.sizes) * (1 + context.baseline)
        self.seconds = context.deadline.left() / networks if context.deadline else None

    def within_drop(self, load: float | None, metric: Callable[[Supernet], float]) -> Reached:
        context = self.context
        plan = WithinDrop(context, self._tuner, metric, self._deadline(1))
        share = _CUTTING_SHARE_WITHIN_A_DROP / min(plan.stage_count, _CUTS_WITHIN_A_DROP)
        method = self._pruning(context.constraints, load, share)
        net, records = descend(context.net, method, plan, context.writer)
        net = plan.finish(net, len(records))
        facts = {
            "collapsed": self._has_collapsed(net),
            "stopped_by": plan.stopped_by,
            "curve": [each | {"val_metric": each["metric"]} for each in records],
            "max_drop": context.recipe.shrink.max_drop,
        }
        return Reached(net, facts, plan.state.metric)

    def to_budgets(
        self, role: str, budgets: Mapping[str, Constraints], loads: Mapping[str, float]
    ) -> Iterator[tuple[str, Reached]]:
        """Each size is cut from the one before it. Those with `loads` get uniform widths."""
        context, net, done = self.context, self.context.net, 0
        legs = self._waypoints(role, budgets) | dict(budgets)
        of_a_size = len(budgets) / len(legs)
        share = of_a_size * (_CUTTING_SHARE if self._tuner else _CUTTING_SHARE_WITHOUT_TRAINING)
        for index, (name, constraints) in enumerate(legs.items()):
            stages = self._stages(net, constraints, done, is_one=len(legs) > len(budgets))
            load = loads.get(name, 1.0) if loads else None
            method = self._pruning(constraints, load, share / len(stages))
            tuner = self._tuner and self._tuner.for_size(index, len(legs), constraints)
            deadline = self._deadline(kept_share(context.net, constraints), of_a_size)
            checkpoint = self._checkpoint(role, name)
            plan = ToBudget(checkpoint, context, constraints, stages, tuner, deadline)
            # A single size answers for all of the way down.
            top = context.net if len(budgets) == 1 and name in budgets else net
            net, facts = self._descended(net, top, method, plan, role == "searched")
            if name in budgets:
                yield name, Reached(net, facts)
            done += len(stages)

    def _stages(
        self, net: Supernet, constraints: Constraints, done: int = 0, is_one: bool = False
    ) -> list[Stage]:
        count = stage_count(self.context.recipe.shrink, kept_share(net, constraints))
        start = constraints.costs(list(net.widest.values()))
        stages = geometric_stages(start, constraints.limits, 1 if is_one else count)
        return [replace(stage, number=done + stage.number) for stage in stages]

    def _waypoints(self, role: str, budgets: Mapping[str, Constraints]) -> dict[str, Constraints]:
        """The earlier stages of a single budget, where each is trained as a size of its own."""
        context, ((name, last), *others) = self.context, budgets.items()
        stages = [] if others or not self._tuner else self._stages(context.net, last)[:-1]
        waypoints = {f"stage {each.number}": last.within(each.budget) for each in stages}
        if not waypoints or (choice := context.recipe.shrink.schedules) == "one":
            return {}
        # A resumed call may be timed otherwise, and goes on as it began.
        for begun, kept in (("stage 1", waypoints), (name, {})):
            if context.writer and context.writer.has_checkpoint(self._checkpoint(role, begun)):
                return kept
        return waypoints if choice == "each" or self._has_ample_time else {}

    @cached_property
    def _has_ample_time(self) -> bool:
        context, ranks = self.context, self.context.runtime.ranks
        if not self.seconds:
            return False
        batches = context.task.batches_per_epoch(ranks.size) or math.inf
        passes = self.seconds / max(self._pass_seconds, 1e-9)
        steps = min(passes, context.recipe.shrink.epochs * batches)
        return ranks.from_leader(lambda: steps > _PASSES_FOR_A_SCHEDULE_EACH)

    def _checkpoint(self, role: str, size: str) -> str:
        file = self.context.network_name(role, size)
        return {"searched": "shrink", "uniform": "uniform"}.get(file, f"shrink to {file}")

    def _descended(
        self, start: Supernet, top: Supernet, method: Pruning, plan: ToBudget, is_recorded: bool
    ) -> tuple[Supernet, dict[str, Any]]:
        """The network, and what the safeguards say of it. They judge all training since `top`."""
        context = self.context
        net = descend(start, method, plan, context.writer if is_recorded else None)[0]
        best = plan.finish(net)
        collapsed = self._has_collapsed(best)
        # The training between the cuts may have done harm too. Only cutting again without it
        # tells, for which a time limit has no room unless there is a sign.
        stages = plan.stages if top is start else self._stages(top, plan.constraints)
        if plan.tuner and stages[1:] and (best is not net or collapsed or not plan.deadline):
            cut = descend(top, method, replace(plan, tuner=None, stages=stages), None)[0]
            is_better = partial(has_improved, context.task, cut.model, best.model)
            if not context.runtime.ranks.from_leader(is_better):
                best, collapsed = cut, self._has_collapsed(cut)
        return best, {"training_discarded": best is not net, "collapsed": collapsed}

    def _has_collapsed(self, net: Supernet) -> bool:
        task, original = self.context.task, self.context.net.model
        with self.context.runtime.hardware.bf16_matmul():
            return self.context.runtime.ranks.from_leader(
                partial(has_collapsed, task, original, net.model)
            )

    def _pruning(self, constraints: Constraints, load: float | None, share: float) -> Pruning:
        """Each cut may read calibration batches for that `share` of a time limit."""
        context, settings = self.context, self.context.recipe.shrink

        def weights(stage: Stage) -> dict[str, float]:
            kept = kept_share(context.net, constraints.within(stage.budget))
            return saliency_weights(settings, kept)

        seconds = share * self.seconds if self.seconds and not self.keeps_calibration else None
        timing = timing_log(context.net, context.example, context.profile, context.runtime.ranks)
        parts = (
            context,
            context.task,
            constraints,
            settings.refit_passes,
            timing,
            weights,
            seconds,
        )
        if load is not None:
            return UniformPruning(*parts, load)
        candidates = candidate_count(settings, kept_share(context.net, constraints))
        if not candidates or settings.max_drop is not None:
            return Pruning(*parts)
        searching = _SEARCH_BESIDE_CUTTING * share * self.seconds if self.seconds else None
        return SearchedPruning(*parts, candidates, searching)

    @cached_property
    def _tuner(self) -> FineTuner | None:
        return FineTuner.of(self.context) if self.context.recipe.shrink.epochs else None

    @cached_property
    def _pass_seconds(self) -> float:
        return pass_seconds(self.context.task)

    def _deadline(self, kept: float, share: float = 1.0) -> Countdown | None:
        """Of the next network. It leaves time to check and measure one that has `kept`."""
        if not (self.context.deadline and self.seconds):
            return None
        in_model, besides = self.context.task.evaluation_seconds
        in_model += CHECKING_PASSES * self._pass_seconds + self.generating_seconds
        seconds = min(share * self.seconds, self.context.deadline.left())
        return Countdown(seconds - in_model * kept**_TIME_BY_FLOPS - besides)
