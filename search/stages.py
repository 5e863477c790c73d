"""The schedule along which the budget and the bin size shrink."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Stage:
    number: int
    budget: dict[str, float]
    bin_size: float


def geometric_stages(
    start: Mapping[str, float], budget: Mapping[str, float], count: int
) -> list[Stage]:
    """Each keeps the same share of the costs before it."""
    return [
        Stage(number, part_way(start, budget, number / count), 1) for number in range(1, count + 1)
    ]


def part_way(
    start: Mapping[str, float], budget: Mapping[str, float], share: float
) -> dict[str, float]:
    """The limits at that `share` of the way down, on a logarithmic scale."""
    return {
        name: type(limit)(limit * max(1, start[name] / limit) ** (1 - share))
        for name, limit in budget.items()
    }


def stage_schedule(
    start: Mapping[str, float],
    budget: Mapping[str, float],
    count: int,
    first_bin_size: float = 1.0,
    last_bin_size: float = 1.0,
    bin_schedule: Literal["linear", "geometric"] = "linear",
) -> list[Stage]:
    """Stages 1..count, from the costs `start` down to `budget`. One stage has the last bin size."""
    stages = []
    for number in range(1, count + 1):
        progress = (number - 1) / (count - 1) if count > 1 else 1.0
        if bin_schedule == "linear":
            bin_size = first_bin_size + (last_bin_size - first_bin_size) * progress
        else:
            bin_size = first_bin_size * (last_bin_size / first_bin_size) ** progress
        # Of the limit's own type, so that counts stay whole.
        limits = {
            name: limit + type(limit)(max(start[name] - limit, 0) * (count - number) / count)
            for name, limit in budget.items()
        }
        stages.append(Stage(number, limits, bin_size))
    return stages
