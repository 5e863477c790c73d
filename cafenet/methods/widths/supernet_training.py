"""The paper's training: each stage has new bins, a schedule of its own, and drawn widths."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from torch.nn.modules.batchnorm import _NormBase

from cafenet.engine.hardware import Runtime
from cafenet.engine.optimizer import Optimizer
from cafenet.engine.trainer import Trainer
from cafenet.engine.writer import RunWriter
from cafenet.methods.judging import Judge
from cafenet.methods.supernet_steps import DrawWidths, supernet_step
from cafenet.recipes.schema import Recipe, SearchSettings
from cafenet.seeding import derive_seed
from cafenet.tasks.images.task import ImageTask, ImageTasks
from flops.constraints import Constraints
from search.stages import Stage, stage_schedule
from supernet.dimensions import Widths
from supernet.layout import Cut
from supernet.network import Supernet
from supernet.space import SearchSpace

_SORTING_BATCHES = 48
_SORTING_BATCH_SIZE = 8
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
    recipe: Recipe
    tasks: ImageTasks
    constraints: Constraints
    runtime: Runtime
    writer: RunWriter

    def train(self, net: Supernet, stage: Stage) -> None:
        recipe, settings, name = self.recipe, self.recipe.supernet, f"supernet-{stage.number}"
        if stage.number > 1:
            settings = settings.model_copy(update={"epochs": settings.later_epochs})
        costs = bin_costs(self.constraints, recipe.search)
        task = self.tasks.for_search(settings, recipe.search)
        space = net.space(recipe.space.min_ratio).binned(stage.bin_size, costs)
        net.adopt_bins(space)
        # A checkpoint brings its own order.
        if recipe.weights and stage.number == 1 and not self.writer.has_checkpoint(name):
            self._sort_channels(net, task)
        draw = width_sampler(space, self.constraints.within(stage.budget), settings.budget_share)
        narrowest = space.named([group.legal_widths(space.min_ratio)[0] for group in space.groups])
        seed = derive_seed(recipe.seed, name)
        optimizer = partial(Optimizer, decay_unused=settings.decay_unused)
        trainer = Trainer(name, net, task, settings, seed, self.runtime, self.writer, optimizer)
        is_replay = trainer.schedule.is_over
        trainer.train(supernet_step(net, task, draw, narrowest, self.runtime, settings))
        if self.judge:
            with self.runtime.progress.task("Measuring importance", 1):
                self._measure_statistics(net, task)
                self.judge.measure(net)
                self._sort_once(net, self.judge, f"order-{stage.number}", is_replay)

    @cached_property
    def judge(self) -> Judge | None:
        """With `supernet.whole`. It knows the supernet that was trained last."""
        if not self.recipe.supernet.whole:
            return None
        task = self.tasks.for_search(self.recipe.supernet, self.recipe.search)
        return Judge(task, self.recipe.supernet.refit_passes, self.runtime)

    def follow(self, narrow: Supernet, cut: Cut) -> None:
        """The next stage starts a new optimizer."""

    def _measure_statistics(self, net: Supernet, task: ImageTask) -> None:
        """A supernet's steps keep none. Norms that the training left frozen keep theirs."""
        with self.runtime.hardware.training(net.model):
            frozen = [
                (each, copy.deepcopy(each.state_dict()))
                for each in net.model.modules()
                if isinstance(each, _NormBase) and not each.training
            ]
        task.recalibrate(net.model, _CALIBRATION_BATCHES)
        for norm, state in frozen:
            norm.load_state_dict(state)

    def _sort_once(self, net: Supernet, judge: Judge, name: str, is_replay: bool) -> None:
        """Later checkpoints rely on this order, and another device may round otherwise."""
        if is_replay and (stored := self.writer.load_checkpoint(name)[0]):
            net.set_extra_state(stored["order"])
        else:
            judge.sort(net)
            self.writer.save_checkpoint(name, {"order": net.get_extra_state()}, 0)

    def _sort_channels(self, net: Supernet, task: ImageTask) -> None:
        """All ranks take the first one's order, since their rounding may differ."""
        with self.runtime.progress.task("Sorting channels by importance", 1):
            inputs = task.calibration_inputs(_SORTING_BATCHES, _SORTING_BATCH_SIZE)
            net.to(self.runtime.hardware.device).sort_channels(inputs)
        net.set_extra_state(self.runtime.ranks.from_leader(net.get_extra_state))
