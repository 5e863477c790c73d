"""The strategies by name, and the objective that any of them can be given."""

from collections.abc import Callable

from search.controller import Controller
from search.evolution import Evolution
from search.greedy import GreedySlimming
from search.strategy import RandomSearch, Strategy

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
