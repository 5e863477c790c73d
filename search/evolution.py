"""NSGA-II: pymoo's selection, variation and survival, with our sampling and budget repair."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.mutation import Mutation
from pymoo.core.population import Population
from pymoo.core.problem import Problem
from pymoo.core.termination import NoTermination
from pymoo.operators.crossover.ux import UniformCrossover
from pymoo.operators.mutation.pm import PM

from search.space import Candidate, Genes, Space
from search.strategy import Novelty

# Repair and rounding turn many offspring into copies, so breed more than a generation needs.
_SPARE_OFFSPRING = 6
# The default of 20 mostly mutates by less than half a bin, which rounds to no change.
_MUTATION_ETA = 5


class _Redrawing(Mutation):
    """For choices without an order: on average, one variable takes a random one."""

    def __init__(self, space: Space, rng: np.random.Generator) -> None:
        super().__init__()
        self._space, self._rng = space, rng

    def _do(self, problem: Problem, parents: np.ndarray, *args: Any, **kwargs: Any) -> np.ndarray:
        redrawn = self._rng.random(parents.shape) < 1 / parents.shape[1]
        return np.where(redrawn, [self._space.draw(self._rng) for _ in parents], parents)


class Evolution:
    """The first generation is `starts` and random points; each later one is bred.

    A `cost` becomes a second objective, so that the population spreads along the Pareto front.
    """

    def __init__(
        self,
        space: Space,
        population: int,
        seed: int,
        starts: Sequence[Genes] = (),
        cost: Callable[[Candidate], float] | None = None,
    ) -> None:
        self._cost = cost
        self._space, self._population, self._starts = space, population, starts
        rng = np.random.default_rng(seed)
        self._novelty = Novelty(space, rng)
        self._asked: list[Genes] = []
        self._algorithm = NSGA2(
            pop_size=population,
            n_offsprings=population * _SPARE_OFFSPRING,
            crossover=UniformCrossover(),
            mutation=PM(eta=_MUTATION_ETA) if space.ordered else _Redrawing(space, rng),
            eliminate_duplicates=False,
        )
        # Half a bin of margin gives the outermost choices a fair share after rounding.
        problem = Problem(
            n_var=len(space.top), n_obj=2 if cost else 1, xl=-0.49, xu=space.top + 0.49
        )
        self._algorithm.setup(problem, termination=NoTermination(), seed=seed)

    def ask(self) -> list[Candidate]:
        # pymoo must be asked also for the first generation, or it does not start.
        offspring = self._algorithm.ask().get("X").round().astype(np.int64)
        proposals = list(offspring) if self._asked else self._starts
        self._asked = self._novelty.batch(self._population, proposals)
        return [self._space.candidate(genes) for genes in self._asked]

    def tell(self, scores: Sequence[float]) -> None:
        objectives = -np.array(scores, dtype=float)[:, None]
        if self._cost:
            costs = [self._cost(self._space.candidate(genes)) for genes in self._asked]
            objectives = np.c_[objectives, costs]
        genes = np.array(self._asked, dtype=float)
        self._algorithm.tell(infills=Population.new(X=genes, F=objectives))
