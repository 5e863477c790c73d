"""From a model and a budget to a supernet and its constraints, or to a clear refusal."""

from collections.abc import Mapping
from typing import Any

from cafenet.engine.latency import Profile
from cafenet.errors import InputError
from flops.budget import parse_budget
from flops.constraints import Constraints
from flops.cost import CostModel
from supernet.network import Supernet
from supernet.space import BudgetOutOfReach


def require_groups(net: Supernet, name: str) -> None:
    if not any(len(group.legal_widths()) > 1 for group in net.groups):
        fixed = list((net.found.fixed_blocks | net.frozen).items())
        reasons = "".join(f"\n  {layer}: {why}" for layer, why in fixed[:10])
        raise InputError(f"{name} has nothing to search: no width or block can change.{reasons}")


def cost_models(net: Supernet, profile: Profile | None) -> dict[str, CostModel]:
    return {**net.cost_models, **({"latency": profile.predictor()} if profile else {})}


def resolve_budget(
    net: Supernet, budget: str | float, min_ratio: float, profile: Profile | None, name: str
) -> Constraints:
    """Also pins the groups of `net` that `profile` did not time, so that they stay whole."""
    net.pin(profile.untimed if profile else ())
    unlimited = Constraints(cost_models(net, profile))
    try:
        return net.space(min_ratio).resolve(
            budget, unlimited, name, profile.base_ms if profile else 0
        )
    except BudgetOutOfReach as error:
        lower = "Lower it. Only `run` makes layers wider, by space.widen."
        way_out = (
            "Raise it, or lower space.min_ratio and space.align." if error.is_too_low else lower
        )
        raise InputError(f"{error} {way_out}") from None


def summary_of(net: Supernet, widths: Mapping[str, int]) -> dict[str, Any]:
    return {"widths": dict(widths), "flops": net.flops(widths), "params": net.params(widths)}


def budget_identity(budget: str | float, base: Mapping[str, Any]) -> dict[str, Any]:
    """By which a run knows its budget. A latency is as typed, since its milliseconds vary."""
    return {
        name: each.limit(base[name]) if name in base else str(each)
        for name, each in parse_budget(budget).items()
    }
