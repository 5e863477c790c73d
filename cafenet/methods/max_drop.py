"""The plan for `max_drop`: cut, measure, and go on while the metric holds.

Training goes only where a cut has lost too much, as one short cycle of the learning rate: in
the middle of a long one, the metric would say little. Where that does not restore it, the
descent goes on from the last good network, by half the step.
"""

import copy
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field

from cafenet.engine.schedule import Countdown, Schedule, TimedSchedule
from cafenet.errors import TrainingDiverged
from cafenet.hashing import digest
from cafenet.methods.context import Context
from cafenet.methods.fine_tuning import FineTuner
from cafenet.methods.loop import Record, restored, store
from cafenet.runs.result import Stop
from search.stages import Stage, part_way
from supernet.layout import Cut
from supernet.network import Supernet

_KEPT_BY_A_STAGE = 0.8
_TRAINING_SHARES = (1 / 4, 1 / 2, 1)
"""Of what is left, for a cycle: by the failures so far. The descent ends when they run out."""


@dataclass
class State:
    """After a stage. It is all that a resumed descent needs, beside the checkpoint."""

    metric: float
    step: float
    reached: float = 0.0
    """The share of the way down, on a logarithmic scale."""
    failures: int = 0
    unused: float = 1.0
    """The share of the training that is left."""
    checkpoint: str = ""
    seconds_left: float | None = None


@dataclass
class WithinDrop:
    context: Context
    tuner: FineTuner | None
    measure: Callable[[Supernet], float]
    deadline: Countdown | None
    stopped_by: Stop = field(default="max_drop", init=False)
    _cut_seconds: float = field(default=0.0, init=False)
    _cycle: str = field(default="", init=False)
    """The checkpoint of the latest training."""

    @property
    def stage_count(self) -> int:
        """Of a descent that gets all the way down without a failure."""
        if isinstance(stages := self.context.recipe.shrink.stages, int):
            return stages
        return math.ceil(math.log(max(self._ratios(self.context.net)), 1 / _KEPT_BY_A_STAGE)) or 1

    def resume(self, net: Supernet, records: Sequence[Record]) -> tuple[Supernet, Iterator[Stage]]:
        self.state = State(self.context.task.original_metric or 0.0, 1 / self.stage_count)
        if records:
            state = State(**records[-1]["state"])
            stored = (
                restored(net, self.context.writer, state.checkpoint) if state.checkpoint else net
            )
            if stored:
                self.state, self._has_failed = state, not self._holds(records[-1]["metric"])
                if self.deadline and state.seconds_left is not None:
                    self.deadline.restart(state.seconds_left)
                return stored, self._stages(len(records) + 1)
        self._has_failed = False
        return net, self._stages(1)

    def train(self, net: Supernet, stage: Stage) -> None:
        self._cut_began = time.perf_counter()

    def follow(self, narrow: Supernet, cut: Cut, stage: Stage, record: Record) -> bool:
        state, writer, metric = self.state, self.context.writer, self._measured(narrow)
        self._cut_seconds = time.perf_counter() - self._cut_began
        share = _TRAINING_SHARES[state.failures]
        if not self._holds(metric) and self._trained(narrow, share, stage.number):
            metric = self._measured(narrow)
        if holds := self._holds(metric):
            state.metric, state.checkpoint = metric, f"shrink-{stage.number}"
            state.reached = max(self._aim(), self._share_reached(narrow))
            if writer:
                store(narrow, writer, state.checkpoint)
        else:
            state.failures, state.step = state.failures + 1, (self._aim() - state.reached) / 2
        self._has_failed = not holds
        self.context.runtime.progress.say(
            f"Its metric is {metric:.4g}, which is {'within' if holds else 'beyond'} max_drop."
        )
        state.seconds_left = self.deadline.left() if self.deadline else None
        record |= {"state": asdict(state), "metric": metric if math.isfinite(metric) else None}
        return holds

    def finish(self, net: Supernet, stages_done: int) -> Supernet:
        """A descent that got all the way down uses the training that it has left, if that helps."""
        if self.state.reached < 1:
            return net
        self.stopped_by = "narrowest" if self.context.recipe.budget is None else "budget"
        trained = copy.deepcopy(net)
        if self._trained(trained, 1, stages_done + 1):
            metric = self._measured(trained)
            if self.context.task.drop(metric) <= self.context.task.drop(self.state.metric):
                net, self.state.metric = trained, metric
        return net

    def _stages(self, number: int) -> Iterator[Stage]:
        state, constraints, writer = self.state, self.context.constraints, self.context.writer
        widest = constraints.costs(list(self.context.net.widest.values()))
        while state.reached < 1 and state.failures < len(_TRAINING_SHARES):
            if self._lacks(self._cut_seconds):
                self.stopped_by = "max_drop" if self._has_failed else "time_limit"
                return
            before = state.checkpoint
            yield Stage(number, part_way(widest, constraints.limits, self._aim()), 1)
            number += 1
            # Only now that the stage's record is stored.
            if writer:
                for name in sorted({before, self._cycle} - {"", state.checkpoint}):
                    writer.remove_checkpoint(name)

    def _aim(self) -> float:
        aim = self.state.reached + self.state.step
        return aim if aim < 1 - 1e-9 else 1  # The steps' sum may fall short by its rounding.

    def _holds(self, metric: float | None) -> bool:
        # A drop of exactly the allowed size may come out a rounding error above it.
        allowed = (self.context.recipe.shrink.max_drop or 0) * (1 + 1e-9)
        return metric is not None and self.context.task.drop(metric) <= allowed

    def _ratios(self, net: Supernet) -> list[float]:
        """Of the network's costs to their limits."""
        constraints = self.context.constraints
        costs = constraints.costs(list(net.widest.values()))
        return [max(1, costs[name] / limit) for name, limit in constraints.limits.items()]

    def _share_reached(self, net: Supernet) -> float:
        """A block or a coarse step may take a cut far below its aim."""
        pairs = zip(self._ratios(self.context.net), self._ratios(net), strict=True)
        return min((1 - math.log(now, first) for first, now in pairs if first > 1), default=1)

    def _measured(self, net: Supernet) -> float:
        with self.context.runtime.progress.task("Measuring on val", 1):
            return self.measure(net)

    def _lacks(self, seconds: float) -> bool:
        ranks, deadline = self.context.runtime.ranks, self.deadline
        return bool(deadline and ranks.from_leader(lambda: deadline.left() < seconds))

    def _trained(self, net: Supernet, share: float, number: int) -> bool:
        """One cycle, on that `share` of the steps and of the time that are left, if any are."""
        tuner, deadline, unused = self.tuner, self.deadline, self.state.unused
        if not (tuner and unused) or self._lacks(0):
            return False

        def new_schedule(steps: int) -> Schedule:
            steps = max(1, round(steps * unused * share))
            if not deadline:
                return Schedule(steps)
            own = Countdown(deadline.left() * share)
            return TimedSchedule(steps, own, lambda: 0, self.context.runtime.ranks)

        self.state.unused *= 1 - share
        # Named by its channels, since a stage that is cut again after a kill may keep others.
        self._cycle = f"cycle-{number}-{digest(sorted(net.get_extra_state().tolist()))[:8]}"
        trainer = tuner.trainer(self._cycle, net, new_schedule, self.context.writer, number)
        try:
            tuner.finish(trainer, net)
        except TrainingDiverged as error:
            warnings.warn(f"{error} The descent keeps its last good model.", stacklevel=2)
            return False
        return True
