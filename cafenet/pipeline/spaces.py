"""Where a supernet meets the search: its stages, and their grids of widths."""

from collections.abc import Sequence

import numpy as np

from cafenet.pipeline.goal import Goal
from cafenet.recipes.schema import Recipe
from cafenet.training.steps import DrawWidths
from search.space import BAND, Candidate, Limit, Space
from search.stages import Stage, stage_schedule
from supernet.groups import Group
from supernet.network import Supernet, Widths


def named(net: Supernet, candidate: Candidate) -> dict[str, int]:
    return {group.name: width for group, width in zip(net.groups, candidate, strict=True)}


def in_order(net: Supernet, widths: Widths) -> Candidate:
    return tuple(widths[group.name] for group in net.groups)


def plan_stages(net: Supernet, recipe: Recipe, goal: Goal) -> list[Stage]:
    search, (coarsest, finest) = recipe.search, net._bin_sizes
    last = search.last_bin_size or min(finest, search.first_bin_size or finest)
    first = search.first_bin_size or max(coarsest, last)
    widest = goal.reach(net.groups, recipe.space.min_ratio)[1]
    return stage_schedule(widest, goal.limits, search.stages, first, last, search.bin_schedule)


def binned_space(
    groups: Sequence[Group], min_ratio: float, goal: Goal, band: float = BAND
) -> Space:
    """Whole bins; or single steps, where no sum of bins comes close enough to the budget."""
    limits = goal.space_limits()
    space = Space([group.binned_widths(min_ratio) for group in groups], limits, band)
    if space.least_load < band:
        space = Space([group.legal_widths(min_ratio) for group in groups], limits, band)
    return space


def width_sampler(net: Supernet, space: Space, budget_share: float) -> DrawWidths:
    def draw(rng: np.random.Generator) -> Widths:
        genes = space.draw(rng)
        if rng.random() < budget_share:
            genes = space.rescale(space.candidate(genes))
        return named(net, space.candidate(genes))

    return draw


def uniform_rival(net: Supernet, goal: Goal, load: float) -> dict[str, int]:
    """One ratio for all groups, then single steps as long as they bring its load nearer to `load`.

    The group that a step leaves narrowest, relative to the model, goes first.
    """
    legal = [group.legal_widths() for group in net.groups]
    own = np.array([group.width for group in net.groups])
    space = Space(legal, {"load": Limit(goal.load, load)})
    genes = space.rescale(own)
    while True:
        gap = abs(goal.load(space.candidate(genes)) - load)
        growable = [index for index in range(len(genes)) if genes[index] < space.top[index]]
        for index in sorted(growable, key=lambda i: legal[i][genes[i] + 1] / own[i]):
            wider = genes + (np.arange(len(genes)) == index)
            reached = goal.load(space.candidate(wider))
            if reached <= max(load, 1) and abs(reached - load) < gap:
                genes = wider
                break
        else:
            return named(net, space.candidate(genes))
