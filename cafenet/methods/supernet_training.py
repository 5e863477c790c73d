"""The paper's plan: each stage has new bins, a schedule of its own, and drawn widths."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from torch.nn.modules.batchnorm import _NormBase

from cafenet.engine.optimizer import Optimizer
from cafenet.engine.trainer import Trainer
from cafenet.methods.budgets import Timing
from cafenet.methods.context import Context
from cafenet.methods.loop import Record, restored
from cafenet.methods.pruning import Pruning
from cafenet.methods.supernet_steps import DrawWidths, supernet_step
from cafenet.recipes.schema import SearchSettings
from cafenet.seeding import derive_seed
from cafenet.tasks.task import Task
from flops.constraints import Constraints
from search.stages import Stage, stage_schedule
from supernet.dimensions import Widths
from supernet.layout import Cut
from supernet.network import Supernet
from supernet.space import SearchSpace

_CALIBRATION_BATCHES = 4


def bin_costs(
    constraints: Constraints, settings: SearchSettings
) -> Callable[[Sequence[int]], list[float]]:
    """What a channel of each group counts for, where all bins are to count the same."""
    if settings.bins == "sensitive":
        return constraints.marginal_costs
    return lambda widths: [1 / max(1, width) for width in widths]


def plan_stages(
    space: SearchSpace, constraints: Constraints, search: SearchSettings
) -> list[Stage]:
    coarsest, finest = space.bin_sizes(bin_costs(constraints, search))
    last = search.last_bin_size or min(finest, search.first_bin_size or finest)
    first, widest = search.first_bin_size or max(coarsest, last), space.reach(constraints)[1]
    return stage_schedule(
        widest, constraints.limits, search.stages, first, last, search.bin_schedule
    )


def width_sampler(space: SearchSpace, constraints: Constraints, budget_share: float) -> DrawWidths:
    grid = space.grid(constraints)

    def draw(rng: np.random.Generator) -> Widths:
        genes = grid.draw(rng)
        if rng.random() < budget_share:
            genes = grid.rescale(grid.candidate(genes))
        return space.named(grid.candidate(genes))

    return draw


@dataclass(frozen=True)
class SupernetTraining:
    context: Context

    @cached_property
    def stages(self) -> list[Stage]:
        return plan_stages(self.context.space, self.context.constraints, self.context.recipe.search)

    @cached_property
    def task(self) -> Task:
        """For the importance and the scores."""
        context = self.context
        return context.phases.for_training(context.task, context.recipe.supernet, 0, holds_out=True)

    def pruning(self, constraints: Constraints, timing: Timing | None = None) -> Pruning:
        task = self.task.with_calibration(self.task.calibration[:_CALIBRATION_BATCHES])
        passes = self.context.recipe.supernet.refit_passes
        return Pruning(self.context, task, constraints, passes, timing)

    def resume(self, net: Supernet, records: Sequence[Record]) -> tuple[Supernet, Sequence[Stage]]:
        for stage in reversed(self.stages[: len(records) + 1]):
            if stored := restored(net, self.context.writer, f"supernet-{stage.number}"):
                return stored, self.stages[stage.number - 1 :]
        return copy.deepcopy(net), self.stages

    def train(self, net: Supernet, stage: Stage) -> None:
        context, name = self.context, f"supernet-{stage.number}"
        recipe, runtime, writer = context.recipe, context.runtime, context.writer
        settings, seed = recipe.supernet, derive_seed(recipe.seed, name)
        constraints = context.constraints.within(stage.budget)
        costs = bin_costs(context.constraints, recipe.search)
        space = net.space(recipe.space.min_ratio).binned(stage.bin_size, costs)
        if stage.number > 1:
            settings = settings.model_copy(update={"epochs": settings.later_epochs})
            # A real latency and a weighted objective may each need far less than the budget.
            may_fall = recipe.search.flops_exponent or "latency" in stage.budget
            if recipe.search.rank_by == "law" and not may_fall:
                space = space.near(constraints)
        net.adopt_bins(space)
        # A checkpoint brings its own order.
        if recipe.weights and stage.number == 1 and not (writer and writer.has_checkpoint(name)):
            self.pruning(context.constraints).measure(net, stage)
        draw = width_sampler(space, constraints, settings.budget_share)
        narrowest = space.named([group.legal_widths(space.min_ratio)[0] for group in space.groups])
        task = context.phases.for_training(context.task, settings, seed, holds_out=True)
        optimizer = partial(Optimizer, decay_unused=settings.decay_unused)
        trainer = Trainer(name, net, task, settings, seed, runtime, writer, optimizer)
        trainer.train(supernet_step(net, task, draw, narrowest, runtime, settings))
        if settings.whole:
            self._measure_statistics(net)

    def follow(self, narrow: Supernet, cut: Cut, stage: Stage, record: Record) -> bool:
        """The next stage starts a new optimizer."""
        return True

    def _measure_statistics(self, net: Supernet) -> None:
        """A supernet's steps keep none. Norms that the training left frozen keep theirs."""
        with self.context.runtime.hardware.training(net.model):
            frozen = [
                (each, copy.deepcopy(each.state_dict()))
                for each in net.model.modules()
                if isinstance(each, _NormBase) and not each.training
            ]
        self.task.recalibrate(net.model, self.task.calibration[:_CALIBRATION_BATCHES])
        for norm, state in frozen:
            norm.load_state_dict(state)
