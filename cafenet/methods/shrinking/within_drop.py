"""The descent for `max_drop`: cut, measure, and go on while the metric holds.

Training goes only where a cut has lost too much, as one short cycle of the learning rate: in
the middle of a long one, the metric would say little. Where that does not restore it, the
descent goes on from the last good network, by half the step.
"""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from cafenet.engine.schedule import Countdown, Schedule, TimedSchedule
from cafenet.errors import InputError, TrainingDiverged
from cafenet.methods.shrinking.arguments import Arguments
from cafenet.methods.shrinking.cutting import Chooser
from cafenet.methods.shrinking.descent import Descent, NoTraining
from cafenet.methods.stage_loop import descend
from cafenet.runs import FORMAT
from cafenet.runs.folder import STAGES, RunFolder
from search.stages import Stage, part_way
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
    descent: Descent
    choose: Chooser
    measure: Callable[[Supernet], float]
    original_metric: float
    records: list[dict[str, Any]] = field(default_factory=list)

    def run(self) -> tuple[Supernet, float, str]:
        """The smallest network that holds, its metric, and what stopped the descent."""
        descent, clock = self.descent, self.descent.clock
        cutter, (net, state) = descent.cutter(self.choose), self._restored()
        while state.reached < 1 and state.failures < len(_TRAINING_SHARES):
            if clock and self._agreed(lambda: clock.left() < clock.reserved(1)):
                has_failed = self.records and not self._holds(self.records[-1]["metric"])
                return net, state.metric, "max_drop" if has_failed else "time_limit"
            aim = state.reached + state.step
            aim = aim if aim < 1 - 1e-9 else 1  # The steps' sum may fall short by its rounding.
            stage = Stage(len(self.records) + 1, self._limits(aim), 1)
            narrow = descend(net, [stage], NoTraining(), cutter.search, cutter.refit)
            descent.tell_clock(list(narrow.widest.values()))
            metric = self._measured(narrow)
            if not self._holds(metric) and self._trained(
                narrow, state, _TRAINING_SHARES[state.failures]
            ):
                metric = self._measured(narrow)
            if self._holds(metric):
                net, state.metric = narrow, metric
                state.reached = max(aim, self._share_reached(net))
            else:
                state.failures, state.step = state.failures + 1, (aim - state.reached) / 2
            self._record(stage, narrow, metric, state)
        if state.reached < 1:
            return net, state.metric, "max_drop"
        trained = copy.deepcopy(net)
        if self._trained(trained, state, 1) and (metric := self._measured(trained)) >= state.metric:
            net, state.metric = trained, metric
        return net, state.metric, "narrowest" if descent.recipe.budget is None else "budget"

    def _holds(self, metric: float | None) -> bool:
        # A drop of exactly the allowed size may come out a rounding error above it.
        allowed = (self.descent.recipe.shrink.max_drop or 0) * (1 + 1e-9)
        return metric is not None and self.original_metric - metric <= allowed

    def _limits(self, share: float) -> dict[str, float]:
        constraints = self.descent.constraints
        widest = constraints.costs(list(self.descent.net.widest.values()))
        return part_way(widest, constraints.limits, share)

    def _share_reached(self, net: Supernet) -> float:
        """A block or a coarse step may take a cut far below its aim."""
        before, after = _ratios(self.descent.net, self.descent), _ratios(net, self.descent)
        pairs = zip(before, after, strict=True)
        return min((1 - math.log(now, first) for first, now in pairs if first > 1), default=1)

    def _measured(self, net: Supernet) -> float:
        with self.descent.runtime.progress.task("Measuring on val", 1):
            return self.measure(net)

    def _trained(self, net: Supernet, state: State, share: float) -> bool:
        """One cycle, on that `share` of the steps and of the time that are left, if any are."""
        descent, clock, unused = self.descent, self.descent.clock, state.unused
        if not (unused and descent.recipe.shrink.epochs):
            return False
        if clock and self._agreed(lambda: clock.left() < clock.reserved(0)):
            return False

        def new_schedule(steps: int) -> Schedule:
            steps = max(1, round(steps * unused * share))
            if not clock:
                return Schedule(steps)
            own = Countdown((clock.left() - clock.reserved(0)) * share)
            return TimedSchedule(steps, own, lambda: 0, descent.runtime.ranks)

        number = len(self.records) + 1
        state.unused *= 1 - share
        try:
            descent.finish(descent.trainer(f"stage {number}", net, new_schedule, None, number), net)
        except TrainingDiverged as error:
            warnings.warn(f"{error} The descent keeps its last good model.", stacklevel=2)
            return False
        return True

    def _agreed(self, question: Callable[[], bool]) -> bool:
        return self.descent.runtime.ranks.from_leader(question)

    def _record(self, stage: Stage, net: Supernet, metric: float, state: State) -> None:
        descent, holds, outdated = self.descent, self._holds(metric), state.checkpoint
        verdict = "within" if holds else "beyond"
        descent.runtime.progress.say(f"Its metric is {metric:.4g}, which is {verdict} max_drop.")
        state.checkpoint = f"shrink-{stage.number}" if holds else outdated
        state.seconds_left = descent.clock.left() if descent.clock else None
        costs = descent.constraints.costs(list(net.widest.values()))
        record = {"budget": stage.budget, "widths": net.widest, **costs, "state": asdict(state)}
        self.records.append(record | {"metric": metric if math.isfinite(metric) else None})
        if writer := descent.writer:
            if holds:
                tensors = {f"model/{key}": each for key, each in net.state_dict().items()}
                writer.save_checkpoint(state.checkpoint, tensors, 0)
            writer.write_json(STAGES, {"format": FORMAT, "stages": self.records})
            if holds and outdated:
                writer.read(lambda folder: folder.checkpoint_path(outdated).unlink(missing_ok=True))

    def _restored(self) -> tuple[Supernet, State]:
        descent, writer = self.descent, self.descent.writer
        records = writer.read(RunFolder.stages) if writer else []
        state = State(**records[-1]["state"]) if records else None
        if not (
            writer and state and (not state.checkpoint or writer.has_checkpoint(state.checkpoint))
        ):
            return descent.net, State(self.original_metric, 1 / stage_count(descent))
        self.records, net = records, descent.as_checkpointed(state.checkpoint)
        if state.checkpoint:
            tensors = writer.load_checkpoint(state.checkpoint)[0]
            net.load_state_dict({key.removeprefix("model/"): each for key, each in tensors.items()})
        if descent.clock and state.seconds_left is not None:
            descent.clock.restart(state.seconds_left)
        return net, state


def check_direction(arguments: Arguments) -> None:
    """A torchmetrics object knows when it is an error, which `max_drop` would let rise freely."""
    if getattr(arguments.metric, "higher_is_better", None) is False:
        problem = (
            f"A higher metric counts as better, and {type(arguments.metric).__name__} is better "
            "when it is lower. Negate it: metric=-metric."
        )
        if arguments.settings.get("shrink.max_drop") is not None:
            raise InputError(problem)
        warnings.warn(f"The verdict will be reversed. {problem}", stacklevel=4)


def stage_count(descent: Descent) -> int:
    """Of a descent that gets all the way down without a failure."""
    usual = math.ceil(math.log(max(_ratios(descent.net, descent)), 1 / _KEPT_BY_A_STAGE))
    stages = descent.recipe.shrink.stages
    return (usual or 1) if stages == "auto" else stages


def _ratios(net: Supernet, descent: Descent) -> list[float]:
    """Of the network's costs to their limits."""
    costs = descent.constraints.costs(list(net.widest.values()))
    return [max(1, costs[name] / limit) for name, limit in descent.constraints.limits.items()]
