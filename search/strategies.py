"""The strategies by name, greedy slimming, and the objective that any of them can be given."""

from collections.abc import Callable, Sequence

import numpy as np

from search.controller import Controller
from search.evolution import Evolution
from search.space import Candidate, Genes, Space
from search.strategy import RandomSearch, Strategy


class GreedySlimming:
    """AutoSlim (Yu and Huang, 2019): from the top, take the step that hurts least.

    Asks for candidates above the limits too, and ends by itself once its best is within them.
    It has one path, so it uses neither a population nor starting points.
    """

    def __init__(
        self, space: Space, population: int, seed: int, starts: Sequence[Genes] = ()
    ) -> None:
        self._space, self._rng = space, np.random.default_rng(seed)
        self._next = [space.top] if space.load(space.top) <= 1 else self._slimmer(space.top)

    def ask(self) -> list[Candidate]:
        return [self._space.candidate(genes) for genes in self._next]

    def tell(self, scores: Sequence[float]) -> None:
        best = self._next[int(np.argmax(scores))]
        self._next = self._slimmer(best) if self._space.load(best) > 1 else []

    def _slimmer(self, genes: Genes) -> list[Genes]:
        space, found = self._space, {}
        for step in np.eye(len(genes), dtype=np.int64)[genes > 0]:
            child = genes - step
            # The last step may overshoot, and would then leave some of the budget unused.
            child = child if space.load(child) > 1 else space.repair(child, self._rng)
            found[space.candidate(child)] = child
        return list(found.values())


STRATEGIES: dict[str, Callable[..., Strategy]] = {
    "evolution": Evolution,
    "random": RandomSearch,
    "controller": Controller,
    "greedy": GreedySlimming,
}
"""Each takes a space, a population, a seed and optional starting points."""


def cost_weighted(score: float, cost: float, target: float, exponent: float) -> float:
    """The objective of MnasNet and EfficientNet, which has an exponent of -0.07."""
    return score * (cost / target) ** exponent
