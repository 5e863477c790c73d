"""The widths that a supernet can take, and the grids on which they are searched."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from flops.bins import sensitive_bins, useful_bin_sizes
from flops.budget import format_costs, parse_budget
from flops.constraints import Constraints
from search.importance_cut import Saliency, cut_with_blocks
from search.space import BUDGET_TOLERANCE, Candidate, Limit, Space
from supernet.dimensions import Widths
from supernet.variables import Variable

MarginalCosts = Callable[[Sequence[int]], list[float]]
"""From the groups' widths to what one channel of each costs, which bins are sensitive to."""


class BudgetOutOfReach(ValueError):
    def __init__(self, message: str, is_too_low: bool) -> None:
        super().__init__(message)
        self.is_too_low = is_too_low


@dataclass(frozen=True)
class SearchSpace:
    groups: Sequence[Variable]
    frozen: Mapping[str, str]
    min_ratio: float = 0.0

    def named(self, candidate: Sequence[int]) -> dict[str, int]:
        return {group.name: width for group, width in zip(self.groups, candidate, strict=True)}

    def ordered(self, widths: Widths) -> Candidate:
        return tuple(widths[group.name] for group in self.groups)

    def checked(self, widths: Widths) -> dict[str, int]:
        """`widths` in the groups' order. Raises ValueError unless they are legal."""
        if not isinstance(widths, Mapping):
            raise ValueError(f"Widths must map group names to channels, not be {widths!r}.")
        names = [group.name for group in self.groups]
        if unknown := widths.keys() - names:
            name = min(map(str, unknown))
            cause = f"it is frozen: {self.frozen[name]}" if name in self.frozen else None
            raise ValueError(f"{name!r} is no width group; {cause or f'these are: {names}'}.")
        for group in self.groups:
            if group.name not in widths:
                raise ValueError(f"The widths lack the group {group.name!r}.")
            width: Any = widths[group.name]
            is_whole = isinstance(width, Integral) and type(width) is not bool
            if not (is_whole and group.allows(width)):
                if group.values:
                    raise ValueError(
                        f"{group.name!r} must be one of {group.legal_widths()}, not {width!r}."
                    )
                own = f", or {group.width}" if group.width % group.step else ""
                raise ValueError(
                    f"The width of {group.name!r} must be a multiple of {group.step} from "
                    f"{group.step} to {group.max_width}{own}, not {width!r}."
                )
        return {name: int(widths[name]) for name in names}

    def reach(self, constraints: Constraints) -> tuple[dict[str, float], ...]:
        """The costs of the narrowest and of the widest network."""
        legal = [group.legal_widths(self.min_ratio) for group in self.groups]
        return tuple(constraints.costs([widths[end] for widths in legal]) for end in (0, -1))

    def resolve(
        self, budget: str | float, constraints: Constraints, name: str, base_ms: float = 0.0
    ) -> Constraints:
        """The limits that `budget` sets for the model `name`, whose latency is `base_ms`."""
        base = constraints.costs([group.width for group in self.groups]) | {"latency": base_ms}
        limits = {key: each.limit(base[key]) for key, each in parse_budget(budget).items()}
        least, most = self.reach(constraints)
        most["latency"] = max(most.get("latency", 0), base_ms)
        too_low = [key for key, limit in limits.items() if limit < least[key]]
        if too_low or all(limit > most[key] for key, limit in limits.items()):
            key = next(iter(too_low or limits))
            asked, low, high = (format_costs({key: each[key]}) for each in (limits, least, most))
            exactly = "" if key == "latency" else f" ({least[key]:,} to {most[key]:,})"
            side = "below the narrowest" if too_low else "above the widest"
            raise BudgetOutOfReach(
                f"The budget of {asked} is {side} {name}. "
                f"The reachable range is {low} to {high}{exactly}."
                + (" One FLOP is one multiply-add." if key == "flops" else ""),
                bool(too_low),
            )
        return constraints.within(limits)

    def bin_sizes(self, costs: MarginalCosts) -> tuple[float, float]:
        """The coarsest and the finest that are worth using."""
        return useful_bin_sizes(*self._bin_facts(costs))

    def binned(self, bin_size: float | None, costs: MarginalCosts) -> "SearchSpace":
        bins = sensitive_bins(*self._bin_facts(costs), bin_size or self.bin_sizes(costs)[1])
        groups = [replace(group, bin=size) for group, size in zip(self.groups, bins, strict=False)]
        return replace(self, groups=[*groups, *self.groups[len(bins) :]])

    def centre(self, constraints: Constraints) -> Candidate:
        """The widest bins, scaled onto the limits by one ratio. Each variable can still fall.

        All blocks stay, and so does the resolution.
        """
        bins = (group.binned_widths(self.min_ratio) for group in self.groups)
        choices = [
            row[-1:] if each.values else row for each, row in zip(self.groups, bins, strict=True)
        ]
        genes = np.zeros(len(choices), int)
        if constraints.load([row[0] for row in choices]) <= 1:
            genes = Space(choices, limits_of(constraints)).rescale([row[-1] for row in choices])
        pairs = zip(choices, genes, strict=True)
        return tuple(row[min(max(gene, 1), len(row) - 1)] for row, gene in pairs)

    def near(self, constraints: Constraints) -> "SearchSpace":
        """No group goes below half of its `centre`."""
        free = replace(self, groups=[replace(group, floor=0) for group in self.groups])
        pairs = zip(self.groups, free.centre(constraints), strict=True)
        near = replace(self, groups=[replace(group, floor=width / 2) for group, width in pairs])
        least = [group.legal_widths(self.min_ratio)[0] for group in near.groups]
        return near if constraints.load(least) <= BUDGET_TOLERANCE else free

    def coarse(self) -> dict[int, list[int]]:
        """By index: each block and the resolution, with the groups that lie within it."""
        return {
            index: [at for at, each in enumerate(self.groups) if each.block == group.name]
            for index, group in enumerate(self.groups)
            if group.values
        }

    def cut(self, constraints: Constraints, losses: Saliency, least_load: float = 0.0) -> Widths:
        """What loses the least within the limits. `losses` has one for each legal value."""
        choices = [group.legal_widths(self.min_ratio) for group in self.groups]
        limits = limits_of(constraints)
        return self.named(cut_with_blocks(choices, limits, losses, self.coarse(), least_load))

    def grid_of_steps(self, constraints: Constraints, tolerance: float = BUDGET_TOLERANCE) -> Space:
        choices = [group.legal_widths(self.min_ratio) for group in self.groups]
        return Space(choices, limits_of(constraints), tolerance)

    def grid(self, constraints: Constraints, tolerance: float = BUDGET_TOLERANCE) -> Space:
        """Whole bins; or single steps, where no sum of bins comes close enough to the budget."""
        choices = [group.binned_widths(self.min_ratio) for group in self.groups]
        grid = Space(choices, limits_of(constraints), tolerance)
        return grid if grid.least_load >= tolerance else self.grid_of_steps(constraints, tolerance)

    def uniform_baseline(self, constraints: Constraints, load: float = 1.0) -> dict[str, int]:
        """One ratio for all groups, then single steps while they bring its load nearer to `load`.

        The group that a step leaves narrowest, relative to the model, goes first. Blocks and the
        resolution stay, unless the narrowest widths alone cost too much.
        """
        legal = [[group.whole] if group.values else group.legal_widths() for group in self.groups]
        if constraints.load([values[0] for values in legal]) > load:
            legal = [group.legal_widths() for group in self.groups]
        own = np.array([group.width for group in self.groups])
        grid = Space(legal, {"load": Limit(constraints.load, load)})
        genes = grid.rescale(own)
        while True:
            gap = abs(constraints.load(grid.candidate(genes)) - load)
            growable = np.flatnonzero(genes < grid.top)
            for index in sorted(growable, key=lambda i: legal[i][genes[i] + 1] / own[i]):
                wider = genes + (np.arange(len(genes)) == index)
                reached = constraints.load(grid.candidate(wider))
                if reached <= max(load, 1) and abs(reached - load) < gap:
                    genes = wider
                    break
            else:
                return self.named(grid.candidate(genes))

    def _bin_facts(self, costs: MarginalCosts) -> tuple[list[float], list[int], list[int]]:
        """Of the groups of channels, which come first."""
        widest = [group.max_width for group in self.groups]
        steps = [group.step for group in self.groups if not group.values]
        return costs(widest)[: len(steps)], steps, widest[: len(steps)]


def limits_of(constraints: Constraints) -> dict[str, Limit]:
    return {
        name: Limit(constraints.models[name], most) for name, most in constraints.limits.items()
    }
