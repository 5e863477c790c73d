"""The descent to a budget: all its cuts lie within one learning-rate schedule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from cafenet.engine.hardware import Runtime
from cafenet.engine.optimizer import OptimizerFactory
from cafenet.engine.schedule import Schedule, TimedSchedule
from cafenet.engine.steps import PlainStep, Step
from cafenet.engine.trainer import Trainer
from cafenet.engine.writer import RunWriter
from cafenet.methods.distillation import Teacher
from cafenet.methods.presets import kept_share, new_optimizer, saliency_weights, training_settings
from cafenet.methods.shrinking.clock import Clock
from cafenet.methods.shrinking.cutting import Chooser, Cutter
from cafenet.methods.stage_loop import Choice, descend
from cafenet.recipes.schema import ShrinkRecipe
from cafenet.seeding import derive_seed
from cafenet.tasks.task import Task
from flops.constraints import Constraints
from search.stages import Stage
from supernet.dimensions import Widths
from supernet.layout import Cut, Layout
from supernet.network import Supernet


class NoTraining:
    def train(self, net: Supernet, stage: Stage) -> None:
        """With `epochs=0`, only the refit changes weights."""

    def follow(self, narrow: Supernet, cut: Cut) -> None:
        """There is no optimizer."""


@dataclass(frozen=True)
class ContinuousTraining:
    trainer: Trainer
    step_of: Callable[[Supernet], Step]
    stage_count: int
    cutting_share: float

    def cut_position(self, stage: Stage) -> int:
        """The first cut comes before any training, so the original's weights can be the teacher."""
        progress = (stage.number - 1) / max(1, self.stage_count - 1)
        length = self.trainer.schedule.length
        return min(round(progress * self.cutting_share * length), length - 1)

    def train(self, net: Supernet, stage: Stage) -> None:
        self.trainer.train(self.step_of(net), until=self.cut_position(stage))

    def follow(self, narrow: Supernet, cut: Cut) -> None:
        self.trainer.follow(
            narrow, lambda name, state: cut.select(name.removeprefix("model."), state)
        )


@dataclass(frozen=True)
class Descent:
    net: Supernet
    """It keeps the original's weights, and is the teacher."""
    task: Task
    constraints: Constraints
    recipe: ShrinkRecipe
    optimizer: OptimizerFactory | None
    runtime: Runtime
    writer: RunWriter | None
    clock: Clock | None = None

    def to_budget(
        self,
        name: str,
        stages: Sequence[Stage],
        choose: Chooser,
        record: Callable[[Stage, Widths], None] | None = None,
    ) -> Supernet:
        """With a checkpoint of that `name`, it goes on from there."""
        cutter, settings, cuts_left = self.cutter(choose), self.recipe.shrink, len(stages)

        def search(net: Supernet, stage: Stage) -> Choice:
            nonlocal cuts_left
            cuts_left, choice = len(stages) - stage.number, cutter.search(net, stage)
            self.tell_clock(net.space().ordered(choice.widths))
            if record:
                record(stage, choice.widths)
            return choice

        def new_schedule(steps: int) -> Schedule:
            if not (clock := self.clock):
                return Schedule(steps)
            return TimedSchedule(
                steps, clock, lambda: clock.reserved(cuts_left), self.runtime.ranks
            )

        if not settings.epochs:
            return descend(self.net, stages, NoTraining(), search, cutter.refit)
        net = self.as_checkpointed(name)
        trainer = self.trainer(name, net, new_schedule, self.writer)
        training = ContinuousTraining(trainer, self.step, len(stages), settings.cutting_share)
        remaining = [
            stage
            for stage in stages
            if training.cut_position(stage) >= trainer.schedule.position
            or self.constraints.within(stage.budget).load(list(net.widest.values())) > 1
        ]
        cuts_left = len(remaining)
        net = descend(net, remaining, training, search, cutter.refit)
        self.finish(trainer, net)
        return net

    def cutter(self, choose: Chooser) -> Cutter:
        settings, min_ratio = self.recipe.shrink, self.recipe.space.min_ratio
        self.task.eval_mode(self.runtime.hardware.place(self.net).model)

        def weights(stage: Stage) -> dict[str, float]:
            kept = kept_share(self.net, self.constraints.within(stage.budget))
            return saliency_weights(settings, kept)

        passes = settings.refit_passes or 0
        return Cutter(self.task, passes, self.runtime, choose, self.constraints, min_ratio, weights)

    def trainer(
        self,
        name: str,
        net: Supernet,
        new_schedule: Callable[[int], Schedule],
        writer: RunWriter | None,
        *seed_parts: int,
    ) -> Trainer:
        self.tell_clock(list(net.widest.values()))
        kept = kept_share(self.net, self.constraints)
        schedule = training_settings(self.recipe.shrink, self.net, kept)
        seed = derive_seed(self.recipe.seed, "shrink", *seed_parts)
        optimizer = new_optimizer(self.recipe.shrink, self.net, kept, self.optimizer)
        early = self.recipe.shrink.epochs_without_dropout or 0
        return Trainer(
            name,
            net,
            self.task,
            schedule,
            seed,
            self.runtime,
            writer,
            optimizer,
            new_schedule,
            early,
        )

    def finish(self, trainer: Trainer, net: Supernet) -> None:
        trainer.train(self.step(net))
        trainer.recalibrate_batch_norm(net.model)
        self.runtime.ranks.share(net)

    def step(self, net: Supernet) -> Step:
        return self.step_of(net, net.width.layout)

    def step_of(self, student: Supernet, layout: Layout) -> Step:
        if not self.recipe.shrink.distill:
            return PlainStep(student.model, self.task)
        dropped = [block.name for block in student.depth.dropped(student.widest)]
        return self._teacher.step(student.model, layout, dropped)

    @cached_property
    def _teacher(self) -> Teacher:
        return Teacher(self.net, self.task, self.recipe.shrink)

    def tell_clock(self, candidate: Sequence[int]) -> None:
        """What is still to be done takes less time with a smaller network."""
        if self.clock:
            whole = self.constraints.costs(list(self.net.widest.values()))["flops"]
            self.clock.flops_share = self.constraints.costs(candidate)["flops"] / whole

    def as_checkpointed(self, name: str) -> Supernet:
        """With the shapes of that checkpoint, if there is one, and still our weights."""
        if not (self.writer and self.writer.has_checkpoint(name)):
            return self.net
        return self.net.narrowed_as(self.writer.load_checkpoint(name)[0]["model/_extra_state"])
