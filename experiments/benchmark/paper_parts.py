"""The parts of the CafeNet paper that `shrink` does not use, each added to its descent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from statistics import fmean
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from cafenet.methods.shrinking.cutting import Chooser, Cutter
from cafenet.methods.shrinking.descent import Descent
from cafenet.methods.stage_loop import Choice

from cafenet.engine.steps import Step
from cafenet.methods.scoring import finite_or_worst
from cafenet.methods.supernet_training import bin_costs
from cafenet.recipes.schema import SearchSettings
from cafenet.tasks.batch import Batch
from search.evolution import Evolution
from search.importance_cut import Saliency
from search.stages import Stage
from search.strategy import run_search
from supernet.dimensions import Widths
from supernet.dimensions.width import pattern_count
from supernet.network import Supernet
from supernet.space import SearchSpace
from supernet.statistics import own_statistics
from supernet.variables import Variable

T = TypeVar("T")

_POPULATION = 8
_GENERATIONS = 4
_SCORED_BATCHES = 2
# Of the variables, in each of the first generation. Random candidates would be far worse.
_MOVED_SHARE = 0.3


def recast(base: Any, subclass: Callable[..., T], **own: Any) -> T:
    """The dataclass `base` as one of its subclasses."""
    shared = {each.name: getattr(base, each.name) for each in fields(base) if each.init}
    return subclass(**shared, **own)


@dataclass(frozen=True)
class EvolvingDescent(Descent):
    """Evolution starts around the greedy cut, and scores candidates in the sorted supernet."""

    bins: Literal["sensitive", "equal"] = "sensitive"

    def cutter(self, choose: Chooser) -> Cutter:
        settings = SearchSettings(bins=self.bins)
        return recast(super().cutter(choose), _Evolving, settings=settings, seed=self.recipe.seed)


@dataclass
class _Evolving(Cutter):
    settings: SearchSettings
    seed: int

    def chosen(self, net: Supernet, stage: Stage) -> Choice:
        constraints, rng = self.constraints.within(stage.budget), np.random.default_rng(self.seed)
        space = net.space(self.min_ratio).binned(None, bin_costs(constraints, self.settings))
        greedy, grid = space.ordered(super().chosen(net, stage).widths), space.grid(constraints)
        shares = [_MOVED_SHARE / 2, 1 - _MOVED_SHARE, _MOVED_SHARE / 2]
        moves = rng.choice([-1, 0, 1], (_POPULATION, len(greedy)), p=shares)
        starts = list(np.clip(grid.nearest(greedy) + moves, 0, grid.top))
        scores = {greedy: self._score(net, space.named(greedy))} | run_search(
            Evolution(grid, _POPULATION, self.seed, starts),
            lambda batch: [self._score(net, space.named(each)) for each in batch],
            _GENERATIONS,
        )
        return Choice(space.named(max(scores, key=scores.__getitem__)))

    @torch.no_grad()
    def _score(self, net: Supernet, widths: Widths) -> float:
        batches = self.task.calibration[:_SCORED_BATCHES]
        with (
            self.runtime.hardware.autocast(),
            net.subnet(widths, 0) as model,
            own_statistics(model, self.task.eval_mode),
        ):
            losses = [float(self.task.forward(model, each).loss) for each in batches]
        return finite_or_worst(-fmean(losses))


@dataclass(frozen=True)
class ZoneDescent(Descent):
    """The first cut keeps the channels in doubt, and a second one decides after some training.

    Until then, each step draws widths within a bin of the first choice, and trains by min-min.
    """

    offset: int = 1
    _centre: dict[str, int] = field(default_factory=dict)
    """The first choice, until the second is made."""

    def to_budget(
        self,
        name: str,
        stages: Sequence[Stage],
        choose: Chooser,
        record: Callable[[Stage, Widths], None] | None = None,
    ) -> Supernet:
        def with_zone(space: SearchSpace, stage: Stage, losses: Saliency) -> Widths:
            widths = choose(space, stage, losses)
            self._centre.clear()
            if stage.number > 1:
                return widths
            self._centre.update(widths)
            return {each.name: self._moved(each, 1 + self.offset) for each in space.groups}

        twice = [replace(stages[-1], number=number) for number in (1, 2)]
        return super().to_budget(name, twice, with_zone, record)

    def cutter(self, choose: Chooser) -> Cutter:
        return recast(super().cutter(choose), _Recalibrating, original=self.net)

    def step(self, net: Supernet) -> Step:
        if not self._centre:
            return super().step(net)
        net.width.offset, net.patterns = self.offset, pattern_count(self.offset)

        def min_min(batch: Batch, widths: Widths) -> torch.Tensor:
            losses = []
            for pattern in net.width.distinct_patterns(widths):
                layout = net.width.layout.narrowed(net.width.atoms(widths, pattern))
                with net.subnet(widths, pattern):
                    losses.append(self.step_of(net, layout)(batch))
            return min(losses, key=torch.Tensor.item)

        class MinMin(Step):
            def prepare(self, batch: Batch, rng: np.random.Generator) -> Any:
                return batch, {each.name: moved(each, rng.integers(-1, 2)) for each in net.groups}

            def __call__(self, prepared: Any) -> torch.Tensor:
                return min_min(*prepared)

        moved = self._moved
        return MinMin()

    def _moved(self, group: Variable, bins: Any) -> int:
        centre = self._centre[group.name]
        return centre if group.values else group.nearest(centre + bins * group.bin)


@dataclass
class _Recalibrating(Cutter):
    """Drawn widths leave the running statistics as they were."""

    original: Supernet

    def measure(self, net: Supernet) -> None:
        if net is not self.original:
            self.task.recalibrate(net.model, len(self.task.calibration))
        super().measure(net)
