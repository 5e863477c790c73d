"""From a model and a budget to a supernet and its constraints, or to a clear refusal."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import islice, pairwise
from pathlib import PurePath
from statistics import median
from typing import Any

from torch import nn

from cafenet.engine.distributed import Ranks
from cafenet.engine.latency import Profile, Stopwatch
from cafenet.engine.writer import RunWriter
from cafenet.errors import InputError, as_input_error
from cafenet.methods.replay import Record, ReplayLog
from cafenet.recipes.schema import Budget, Recipe
from cafenet.runs.folder import TIMINGS
from cafenet.tasks.batch import upcast
from flops.budget import format_costs, parse_budget
from flops.constraints import Constraints
from flops.cost import CostModel
from search.space import Candidate
from supernet.fit_config import ConfigShapes
from supernet.network import Supernet
from supernet.space import BudgetOutOfReach, SearchSpace
from supernet.tensors import Inputs

_SECONDS_PER_TIMING = 1.0
_TIMED_PER_FINALIST = 3
_TIGHTENINGS = 3

Timing = Callable[[Candidate], float]
"""Real latency, in the milliseconds of a profile's base time."""


def traced(
    model: nn.Module,
    example: Inputs,
    recipe: Recipe,
    manifest: Mapping[str, Any],
    more_inputs: Iterable[Inputs] = (),
    shares: bool = False,
) -> Supernet:
    """What the run of that `manifest` began with frozen stays so."""
    space = recipe.space
    with as_input_error():
        return Supernet(
            model,
            example,
            space.offset,
            space.align,
            space.widen,
            bin_size=recipe.search.last_bin_size,
            least_align=space.least_align,
            freeze=space.freeze,
            dimensions=space.dimensions,
            more_inputs=more_inputs,
            frozen=manifest.get("frozen"),
            within_heads=manifest.get("within_heads", False),
            shares=shares,
        )


def require_groups(net: Supernet, name: str) -> None:
    if not any(len(group.legal_widths()) > 1 for group in net.groups):
        fixed = list((net.found.fixed_blocks | net.frozen).items())
        reasons = "".join(f"\n  {layer}: {why}" for layer, why in fixed[:10])
        raise InputError(f"{name} has nothing to search: no width or block can change.{reasons}")


def cost_models(net: Supernet, profile: Profile | None) -> dict[str, CostModel]:
    return {**net.cost_models, **({"latency": profile.predictor()} if profile else {})}


def resolve_budget(
    net: Supernet, budget: Budget, recipe: Recipe, profile: Profile | None
) -> Constraints:
    """Also pins the groups of `net` that `profile` did not time, so that they stay whole."""
    net.pin(profile.untimed if profile else ())
    unlimited, base_ms = Constraints(cost_models(net, profile)), profile.base_ms if profile else 0
    try:
        space = net.space(recipe.space.min_ratio)
        return space.resolve(budget, unlimited, recipe.model, base_ms)
    except BudgetOutOfReach as error:
        lower = "Lower it. Only `run` makes layers wider, by space.widen."
        way_out = (
            "Raise it, or lower space.min_ratio and space.align." if error.is_too_low else lower
        )
        raise InputError(f"{error} {way_out}") from None


def reachable(
    net: Supernet, example: Inputs, recipe: Recipe, profile: Profile | None
) -> tuple[dict[str, Constraints], ConfigShapes | None]:
    """Each budget's limits, by its name, from the largest down.

    Without a budget, a descent may go as far down as the FLOPs can.
    """
    sizes, shapes = _ordered(net, recipe, profile), None
    constraints = sizes[next(reversed(sizes))]
    space = net.space(recipe.space.min_ratio)
    least = space.reach(constraints)[0]
    if recipe.space.fit_config:
        with as_input_error():
            shapes = ConfigShapes(net, example, space.min_ratio)
        least = constraints.costs(space.ordered(shapes.least))
    if recipe.budget is None:
        return {"": constraints.within({"flops": max(1, least["flops"])})}, shapes
    if any(least[name] > limit for name, limit in constraints.limits.items()):
        smallest = format_costs({name: least[name] for name in constraints.limits})
        raise InputError(
            f"The smallest model that this config can state has {smallest}. Raise the budget, or "
            "unset space.fit_config."
        )
    return sizes, shapes


def _ordered(net: Supernet, recipe: Recipe, profile: Profile | None) -> dict[str, Constraints]:
    # The recipe holds a count such as 30000 as a float.
    sizes = [
        (str(each).strip().removesuffix(".0"), resolve_budget(net, each, recipe, profile))
        for each in recipe.budgets
    ]
    sizes.sort(key=lambda size: list(size[1].limits.values()), reverse=True)
    for (name, larger), (other, smaller) in pairwise(sizes):
        if larger.limits == smaller.limits:
            raise InputError(f"The budgets {name} and {other} are the same. Give each size once.")
        if any(limit > larger.limits[key] for key, limit in smaller.limits.items()):
            raise InputError(
                f"Neither of the budgets {name} and {other} lies within the other, so neither size "
                "can be cut from the other. Give them in two calls."
            )
    return dict(sizes)


def summary_of(net: Supernet, widths: Mapping[str, int]) -> dict[str, Any]:
    return {"widths": dict(widths), "flops": net.flops(widths), "params": net.params(widths)}


def budget_identity(budget: Budget | list[Budget], base: Mapping[str, Any]) -> Any:
    """By which a run knows its budget. A latency is as typed, since its milliseconds vary."""
    if isinstance(budget, list):
        return sorted(map(str, budget))  # As typed, since the sizes' files have these names.
    return {
        name: each.limit(base[name]) if name in base else str(each)
        for name, each in parse_budget(budget).items()
    }


def timing_log(
    net: Supernet,
    example: Inputs,
    profile: Profile | None,
    ranks: Ranks,
    writer: RunWriter | None = None,
    home: PurePath = PurePath(),  # noqa: B008
) -> Timing | None:
    """Where the profile is this machine's. The first rank times each candidate once."""
    if not (profile and profile.is_of_this_machine()):
        return None
    space, stopwatch = net.space(), cache(partial(Stopwatch, net, upcast(example), profile.target))
    log = ReplayLog(writer, Ranks(), home / TIMINGS, lambda line: space.ordered(line["widths"]))

    def measure(candidate: Candidate) -> Record:
        widths = space.named(candidate)
        share = ranks.from_leader(lambda: stopwatch().share(widths, _SECONDS_PER_TIMING))
        return {"widths": widths, "latency": share * profile.base_ms}

    return lambda candidate: next(log.records([candidate], measure))["latency"]


def fast_enough(
    propose: Callable[[Constraints], Sequence[Candidate]],
    aim: Constraints,
    space: SearchSpace,
    timing: Timing,
    count: int,
) -> list[Candidate]:
    """Up to `count` of the best proposals that really meet the latency, or else the fastest one.

    While none does, `propose` is asked to aim lower.
    """
    limit, least, timed = aim.limits["latency"], space.reach(aim)[0]["latency"], list[Candidate]()
    for _ in range(1 + _TIGHTENINGS):
        best = propose(aim)[: count * _TIMED_PER_FINALIST]
        if field := list(islice((each for each in best if timing(each) <= limit), count)):
            return field
        timed += best
        lower = limit * median(aim.costs(each)["latency"] / timing(each) for each in best)
        aim = aim.within(aim.limits | {"latency": max(least, lower)})
    return [min(timed, key=timing)]
