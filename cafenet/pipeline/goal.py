"""A budget resolved for one supernet: limits on named costs of its widths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from numpy.typing import ArrayLike

from cafenet.errors import InputError
from cafenet.latency.profile import Profile
from cafenet.recipes.schema import Recipe
from flops.budget import format_costs, parse_budget
from flops.cost import CostModel
from search.space import Limit
from supernet.groups import Group
from supernet.network import Prices, Supernet


@dataclass(frozen=True)
class Goal:
    limits: dict[str, float]
    models: dict[str, CostModel]
    profile: Profile | None

    @classmethod
    def of(
        cls, net: Supernet, limits: Mapping[str, float], profile: Profile | None = None
    ) -> "Goal":
        models: dict[str, CostModel] = {"flops": net._flops, "params": net._params}
        if profile:
            models["latency"] = profile.predictor()
        return cls(dict(limits), models, profile)

    def within(self, limits: Mapping[str, float]) -> "Goal":
        return replace(self, limits=dict(limits))

    def costs(self, widths: ArrayLike) -> dict[str, float]:
        """Also of the quantities that are not limited. The latency is the predicted one."""
        return {name: model(widths) for name, model in self.models.items()}

    def load(self, widths: ArrayLike) -> float:
        """The share of the tightest limit that `widths` use."""
        return max(self.models[name](widths) / limit for name, limit in self.limits.items())

    def space_limits(self) -> dict[str, Limit]:
        return {name: Limit(self.models[name], limit) for name, limit in self.limits.items()}

    def bin_prices(self, bins: str) -> Prices:
        """What a channel of each group counts for, where all bins are to count the same."""
        return self._sensitivities if bins == "sensitive" else _shares_of_width

    def _sensitivities(self, widths: ArrayLike) -> list[float]:
        """The share of the budget that one channel takes, summed over the limited quantities."""
        shares = [
            [cost / limit for cost in self.models[name].sensitivities(widths)]
            for name, limit in self.limits.items()
        ]
        return [sum(group) for group in zip(*shares, strict=True)]

    def reach(self, groups: Sequence[Group], min_ratio: float) -> tuple[dict[str, float], ...]:
        """The costs of the narrowest and of the widest network."""
        legal = [group.legal_widths(min_ratio) for group in groups]
        return tuple(self.costs([widths[end] for widths in legal]) for end in (0, -1))


def _shares_of_width(widths: Sequence[int]) -> list[float]:
    return [1 / width for width in widths]


def resolve_goal(net: Supernet, recipe: Recipe, profile: Profile | None = None) -> Goal:
    goal = Goal.of(net, {}, profile)
    base = goal.costs([group.width for group in net.groups])
    if profile:
        base["latency"] = profile.base_ms
    limits = {name: each.limit(base[name]) for name, each in parse_budget(recipe.budget).items()}
    least, most = goal.reach(net.groups, recipe.space.min_ratio)
    if profile:
        most["latency"] = max(most["latency"], profile.base_ms)

    def refusal(name: str, side: str, way_out: str) -> InputError:
        low, high = format_costs({name: least[name]}), format_costs({name: most[name]})
        exactly = "" if name == "latency" else f" ({least[name]:,} to {most[name]:,})"
        note = " One FLOP is one multiply-add." if name == "flops" else ""
        return InputError(
            f"The budget of {format_costs({name: limits[name]})} is {side} {recipe.model}. "
            f"The reachable range is {low} to {high}{exactly}. {way_out}{note}"
        )

    for name, limit in limits.items():
        if limit < least[name]:
            raise refusal(
                name, "below the narrowest", "Raise it, or lower space.min_ratio and space.align."
            )
    if all(limit > most[name] for name, limit in limits.items()):
        raise refusal(next(iter(limits)), "above the widest", "Lower it, or raise space.widen.")
    return goal.within(limits)
