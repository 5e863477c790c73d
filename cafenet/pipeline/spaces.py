"""Where a supernet meets the search: its budget, its stages and their grids of widths."""

import numpy as np

from cafenet.errors import InputError
from cafenet.recipes.schema import Recipe
from cafenet.training.steps import DrawWidths
from flops.budget import format_count, parse_budget
from search.space import BAND, Candidate, Limit, Space
from search.stages import Stage, stage_schedule
from supernet.network import Supernet, Widths


def named(net: Supernet, candidate: Candidate) -> dict[str, int]:
    return {group.name: width for group, width in zip(net.groups, candidate, strict=True)}


def reachable_flops(net: Supernet, min_ratio: float) -> tuple[int, int]:
    legal = [group.legal_widths(min_ratio) for group in net.groups]
    return net._flops([widths[0] for widths in legal]), net._flops([widths[-1] for widths in legal])


def resolve_budget(net: Supernet, recipe: Recipe) -> int:
    budget = parse_budget(recipe.budget).flops(net.flops(net.uniform(1.0)))
    least, most = reachable_flops(net, recipe.space.min_ratio)
    if least <= budget <= most:
        return budget
    side, way_out = ("above the widest", "Lower it, or raise space.widen.")
    if budget < least:
        side, way_out = "below the narrowest", "Raise it, or lower space.min_ratio and space.align."
    raise InputError(
        f"Budget {format_count(budget)} is {side} {recipe.model}. The reachable range is "
        f"{format_count(least)} to {format_count(most)} FLOPs ({least:,} to {most:,} "
        f"multiply-adds). {way_out}"
    )


def plan_stages(net: Supernet, recipe: Recipe, budget: int) -> list[Stage]:
    search, (coarsest, finest) = recipe.search, net._bin_sizes
    last = search.last_bin_size or min(finest, search.first_bin_size or finest)
    first = search.first_bin_size or max(coarsest, last)
    widest = reachable_flops(net, recipe.space.min_ratio)[1]
    return stage_schedule(widest, budget, search.stages, first, last, search.bin_schedule)


def binned_space(net: Supernet, min_ratio: float, budget: int) -> Space:
    """Whole bins; or single steps, where no sum of bins comes close enough to the budget."""
    limits = {"flops": Limit(net._flops, budget)}
    space = Space([group.binned_widths(min_ratio) for group in net.groups], limits)
    if space.least_load < BAND:
        space = Space([group.legal_widths(min_ratio) for group in net.groups], limits)
    return space


def width_sampler(net: Supernet, space: Space, budget_share: float) -> DrawWidths:
    def draw(rng: np.random.Generator) -> Widths:
        genes = space.draw(rng)
        if rng.random() < budget_share:
            genes = space.rescale(space.candidate(genes))
        return named(net, space.candidate(genes))

    return draw


def uniform_rival(net: Supernet, flops: int, limit: int) -> dict[str, int]:
    """One ratio for all groups, then single steps as long as they bring it nearer to `flops`.

    The group that a step leaves narrowest, relative to the model, goes first.
    """
    legal = [group.legal_widths() for group in net.groups]
    own = np.array([group.width for group in net.groups])
    space = Space(legal, {"flops": Limit(net._flops, flops)})
    genes = space.rescale(own)
    while True:
        gap = abs(net._flops(space.candidate(genes)) - flops)
        growable = [index for index in range(len(genes)) if genes[index] < space.top[index]]
        for index in sorted(growable, key=lambda i: legal[i][genes[i] + 1] / own[i]):
            wider = genes + (np.arange(len(genes)) == index)
            cost = net._flops(space.candidate(wider))
            if cost <= limit and abs(cost - flops) < gap:
                genes = wider
                break
        else:
            return named(net, space.candidate(genes))
