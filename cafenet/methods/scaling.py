"""Compound scaling (Tan and Le, 2019): find the three bases, then raise them to a power."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from cafenet.errors import InputError
from cafenet.methods.footprint import footprint
from cafenet.methods.replay import Record
from cafenet.methods.trials import Trials
from cafenet.runs import FORMAT
from cafenet.runs.folder import SCALING, RunFolder
from cafenet.zoo.names import parse_name
from flops.budget import Budget
from search.strategies import cost_weighted

FLOPS_FACTOR = 2
_TOLERANCE = 0.1
_LEAST_PHI = -8
_BISECTIONS = 6


class Bases(NamedTuple):
    """alpha, beta and gamma."""

    depth: float
    width: float
    resolution: float

    def member(self, model: str, side: int, phi: float) -> str:
        depth, width, resolution = (base**phi for base in self)
        ratios = f"depth={max(round(depth, 3), 0.001):g},width={max(round(width, 3), 0.001):g}"
        return f"{model}@{ratios},resolution={max(1, round(side * resolution))}"


def bases_grid(step: float) -> list[Bases]:
    """beta and gamma in steps from 1, and the alpha of at least 1 that doubles the FLOPs."""
    ratios, grid = np.arange(1, 1.5, step).round(4).tolist(), []
    for resolution, width in product(ratios, ratios):
        rest = (width * resolution) ** 2
        if rest <= FLOPS_FACTOR + _TOLERANCE:
            grid.append(Bases(round(max(1, FLOPS_FACTOR / rest), 2), width, resolution))
    return grid


def scale(
    trials: Trials,
    bases: Bases | None,
    phis: Sequence[float],
    budget: Mapping[str, Budget],
    memory: int | None,
) -> Record:
    """Step 1 unless `bases` are given; then the members for `phis`, and the largest that fits."""
    base = trials.writer.read(RunFolder.manifest)["base"]
    limits = {name: each.limit(base[name]) for name, each in budget.items()}
    limits |= {"memory": memory} if memory else {}
    # With the published bases, so that limits which nothing meets are refused before training.
    if limits and not _fits(trials, bases or Bases(1.2, 1.1, 1.15), _LEAST_PHI, limits):
        raise _too_tight(trials, limits)
    _check_members(
        trials, [bases] if bases else bases_grid(trials.recipe.search.scaling_step), phis
    )
    grid = [] if bases else _judge_grid(trials, base["flops"])
    chosen = bases or Bases(*max(grid, key=lambda record: record["objective"])["bases"])
    family = [_member(trials, chosen, phi) for phi in phis]
    largest = None
    if limits:
        phi = _largest_phi(lambda phi: _fits(trials, chosen, phi, limits))
        if phi is None:
            raise _too_tight(trials, limits)
        largest = _member(trials, chosen, phi)
    found = {
        "format": FORMAT,
        "bases": chosen._asdict(),
        "grid": grid,
        "family": family,
        "limits": limits,
        "largest": largest,
    }
    trials.writer.write_json(SCALING, found)
    return found


def _check_members(trials: Trials, possible: Sequence[Bases], phis: Sequence[float]) -> None:
    """Before any training, and so for all the bases that the grid may choose."""
    for phi, bases in product(phis, possible):
        try:
            parse_name(bases.member(trials.recipe.model, min(trials.data.shape[1:]), phi))
        except InputError as error:
            way_out = " Or list it afterwards, with the grid's choice as --bases." * bool(
                possible[1:]
            )
            raise InputError(
                f"--phi {phi:g} is too large for the bases {','.join(map(str, bases))}. {error} "
                f"Lower it.{way_out}"
            ) from None


def _judge_grid(trials: Trials, base_flops: int) -> list[Record]:
    recipe, grid = trials.recipe, bases_grid(trials.recipe.search.scaling_step)
    names = [bases.member(recipe.model, min(trials.data.shape[1:]), 1) for bases in grid]
    with trials.progress.task("Training the grid", len(names)) as advance:
        records = trials.judge(names, advance)
    target, exponent = FLOPS_FACTOR * base_flops, recipe.search.flops_exponent
    return [
        record
        | {
            "bases": list(bases),
            "objective": cost_weighted(record["score"], record["flops"], target, exponent),
        }
        for bases, record in zip(grid, records, strict=True)
    ]


def _member(trials: Trials, bases: Bases, phi: float) -> Record:
    name = bases.member(trials.recipe.model, min(trials.data.shape[1:]), phi)
    side = int(name.rpartition("=")[2])
    costs = footprint(
        trials.create(name), (trials.data.shape[0], side, side), trials.recipe.retrain.batch_size
    )
    return {"phi": phi, "model": name, **costs}


def _fits(trials: Trials, bases: Bases, phi: float, limits: Mapping[str, float]) -> bool:
    try:
        member = _member(trials, bases, phi)
    except InputError:  # Deeper, wider or larger than a name may say.
        return False
    return all(member[name] <= limit for name, limit in limits.items())


def _largest_phi(fits: Callable[[float], bool]) -> float | None:
    """Whole steps first, so that no member far beyond the limits is built."""
    phi = 0.0
    while not fits(phi):
        phi -= 1
        if phi < _LEAST_PHI:
            return None
    while fits(phi + 1):
        phi += 1
    for halving in range(1, _BISECTIONS + 1):
        phi += 0.5**halving * fits(phi + 0.5**halving)
    return phi


def _too_tight(trials: Trials, limits: Mapping[str, float]) -> InputError:
    stated = ", ".join(f"{name} of {limit:,.0f}" for name, limit in limits.items())
    return InputError(
        f"No scaling of {trials.recipe.model} down to phi = {_LEAST_PHI} is within {stated}."
    )
