"""How `shrink` trains, and its plan for a budget: all cuts lie within one schedule."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from cafenet.engine.schedule import Countdown, Schedule, TimedSchedule
from cafenet.engine.steps import Step
from cafenet.engine.trainer import Trainer
from cafenet.engine.writer import RunWriter
from cafenet.methods.context import Context
from cafenet.methods.distillation import Teacher
from cafenet.methods.loop import Record, restored, store
from cafenet.methods.presets import kept_share, new_optimizer, training_settings
from cafenet.methods.safeguards import has_improved
from cafenet.seeding import derive_seed
from flops.constraints import Constraints
from search.stages import Stage
from supernet.layout import Cut
from supernet.network import Supernet


@dataclass(frozen=True)
class FineTuner:
    """Trains what is left of the original, which is its teacher."""

    context: Context
    teacher: Teacher
    kept: float
    """The share of the original's cost that the budget keeps."""
    share: float = 1.0
    """Of the epochs."""
    size: int = 0

    @classmethod
    def of(cls, context: Context) -> "FineTuner":
        net = context.runtime.hardware.place(context.net)
        teacher = Teacher(net.model, context.task, context.recipe.shrink, net)
        if context.deadline:
            _ = context.task.check_batches  # Now, since the training uses up the time.
        return cls(context, teacher, kept_share(net, context.constraints))

    def for_size(self, index: int, count: int, constraints: Constraints) -> "FineTuner":
        """Each size gets whole epochs if there are enough, so that it sees all of the data."""
        epochs = self.context.recipe.shrink.epochs
        share = (epochs + index) // count / epochs if epochs >= count else 1 / count
        return replace(
            self, kept=kept_share(self.context.net, constraints), share=share, size=index
        )

    def trainer(
        self,
        name: str,
        net: Supernet,
        new_schedule: Callable[[int], Schedule],
        writer: RunWriter | None,
        *seed_parts: int,
    ) -> Trainer:
        context, settings, original = self.context, self.context.recipe.shrink, self.context.net
        kept, seed_parts = self.kept, (*seed_parts, self.size) if self.size else seed_parts
        if context.task.train.serves_once:
            settings = settings.model_copy(update={"epochs": 1})
        return Trainer(
            name,
            net,
            context.task,
            training_settings(settings, original, kept),
            derive_seed(context.recipe.seed, "shrink", *seed_parts),
            context.runtime,
            writer,
            new_optimizer(settings, original, kept, context.sources.own.optimizer),
            lambda steps: new_schedule(max(1, round(steps * self.share))),
            settings.epochs_without_dropout,
        )

    def step(self, net: Supernet) -> Step:
        return self.teacher.step(net.model, net)

    def finish(self, trainer: Trainer, net: Supernet) -> None:
        trainer.train(self.step(net))
        trainer.recalibrate_batch_norm(net.model)
        self.context.runtime.ranks.share(net)


@dataclass
class ToBudget:
    """The first cut comes before any training, and the last after `shrink.cutting_share` of it."""

    name: str
    """Of its checkpoint."""
    context: Context
    constraints: Constraints
    stages: Sequence[Stage]
    tuner: FineTuner | None
    """Without one, only the refit changes weights."""
    deadline: Countdown | None
    _trainer: Trainer | None = field(default=None, init=False)
    _last_cut: Supernet | None = field(default=None, init=False)
    _cuts_left: int = field(default=0, init=False)
    _cut_seconds: float = field(default=0.0, init=False)

    def resume(self, net: Supernet, records: Sequence[Record]) -> tuple[Supernet, Iterator[Stage]]:
        context = self.context
        # From the original, since a larger size that was made again may have other channels.
        if not (self.tuner and (stored := restored(context.net, context.writer, self.name))):
            return net, self._in_time(self.stages)
        self._trainer = self._new_trainer(self.tuner, stored)
        schedule, candidate = self._trainer.schedule, list(stored.widest.values())
        # A coarse cut may meet later budgets too. Against the clock, only the costs tell.
        left = [
            stage
            for stage in self.stages
            if self.constraints.within(stage.budget).load(candidate) > 1
            or (not self.deadline and self._position(stage, schedule) >= schedule.position)
        ]
        return stored, self._in_time(left)

    def train(self, net: Supernet, stage: Stage) -> None:
        if self.tuner and self._trainer:
            self._trainer.train(self.tuner.step(net), self._position(stage, self._trainer.schedule))
        self._cut_began = time.perf_counter()

    def follow(self, narrow: Supernet, cut: Cut, stage: Stage, record: Record) -> bool:
        self._cuts_left -= 1
        self._cut_seconds = time.perf_counter() - self._cut_began
        if self._trainer:
            self._trainer.follow(
                narrow, lambda name, state: cut.select(name.removeprefix("model."), state)
            )
        elif self.tuner:
            self._trainer = self._new_trainer(self.tuner, narrow)
        if self.tuner and not self._cuts_left:
            self._last_cut = copy.deepcopy(narrow)
            if writer := self.context.writer:
                store(narrow, writer, f"{self.name}-cut")
        return True

    def finish(self, net: Supernet) -> Supernet:
        """`net` itself, trained; or its copy from the last cut, if training has made it worse."""
        if not (self.tuner and self._trainer):
            return net
        context = self.context
        self.tuner.finish(self._trainer, net)
        start = self._last_cut or restored(context.net, context.writer, f"{self.name}-cut")
        if start is None:
            return net
        is_better = partial(has_improved, context.task, start.model, net.model)
        return net if context.runtime.ranks.from_leader(is_better) else start

    def _position(self, stage: Stage, schedule: Schedule) -> int:
        """Of its cut."""
        progress = (stage.number - self.stages[0].number) / max(1, len(self.stages) - 1)
        share = self.context.recipe.shrink.cutting_share
        return min(round(progress * share * schedule.length), schedule.length - 1)

    def _in_time(self, stages: Sequence[Stage]) -> Iterator[Stage]:
        """Where the cuts that are left would outlast the deadline, the next one is the last."""
        ranks, deadline, self._cuts_left = self.context.runtime.ranks, self.deadline, len(stages)
        for stage in stages:
            if deadline and ranks.from_leader(lambda: deadline.left() < self._reserved()):
                self._cuts_left = 1
                yield replace(stages[-1], number=stage.number)
                return
            yield stage

    def _reserved(self) -> float:
        return self._cuts_left * self._cut_seconds

    def _new_trainer(self, tuner: FineTuner, net: Supernet) -> Trainer:
        def new_schedule(steps: int) -> Schedule:
            if not self.deadline:
                return Schedule(steps)
            return TimedSchedule(steps, self.deadline, self._reserved, self.context.runtime.ranks)

        return tuner.trainer(self.name, net, new_schedule, self.context.writer)
