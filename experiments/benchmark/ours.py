"""`shrink` with its defaults, and with one thing changed at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

from cafenet.methods.shrinking.arguments import Arguments
from cafenet.methods.shrinking.descent import Descent
from cafenet.methods.shrinking.opening import open_shrinker
from torch import nn

import cafenet
from cafenet.result import Result
from cafenet.seeding import seeded
from experiments.benchmark.paper_parts import EvolvingDescent, ZoneDescent, recast
from experiments.benchmark.resolution import at_resolution
from experiments.benchmark.workload import Workload


@dataclass(frozen=True)
class Variant:
    settings: dict[str, Any] = field(default_factory=dict)
    time_share: float | None = 1.0
    """Of the allowed time. With None there is no limit, and it trains the row's epochs."""
    descent: Callable[..., Descent] | None = None
    """In place of the usual one."""


VARIANTS = {
    "ours": Variant(),
    "half-time": Variant(time_share=0.5),
    "no-training": Variant({"shrink.epochs": 0}, time_share=None),
    "no-limit": Variant(time_share=None),
    # Not `baseline=True`, under which two networks would share one time limit.
    "uniform": Variant({"shrink.allocation": "uniform", "space.dimensions": ["width", "heads"]}),
    "refit": Variant({"shrink.refit_passes": 1}),
    "no-refit": Variant({"shrink.refit_passes": 0}),
    "gradual": Variant({"shrink.stages": 3}),
    "no-depth": Variant({"space.dimensions": ["width", "heads"]}),
    "resolution": Variant({"space.dimensions": ["width", "heads", "depth", "resolution"]}),
    "no-distillation": Variant({"shrink.distill": 0.0}),
    "no-blocks": Variant({"shrink.block_weight": 0.0}),
    "no-features": Variant({"shrink.feature_weight": 0.0}),
    "no-muon": Variant({"shrink.kernel_lr": 0.0}),
    "evolution": Variant(descent=EvolvingDescent),
    "evolution-equal-bins": Variant(descent=partial(EvolvingDescent, bins="equal")),
    "zone-0": Variant(descent=partial(ZoneDescent, offset=0)),
    "zone-1": Variant(descent=partial(ZoneDescent, offset=1)),
}


def shrink(
    workload: Workload,
    budget: int,
    seed: int,
    settings: dict[str, Any],
    untrained_batches: int | None = None,
    descent: Callable[..., Descent] | None = None,
) -> nn.Module:
    train = workload.train
    if settings.get("shrink.epochs") == 0 and untrained_batches:
        with seeded(seed):
            train = list(islice(train, untrained_batches))
    # It scores `val` twice within its limit, and chooses nothing by it.
    data = (workload.original, train, list(islice(workload.validation, 1)))
    settings = {"device": "cpu", "budget": budget, "seed": seed} | settings
    result: Result
    if descent:
        arguments = Arguments(*data, workload.loss, None, None, None, None, settings)
        with open_shrinker(arguments, None, baseline=False, quiet=True) as shrinker:
            result = replace(shrinker, descent=recast(shrinker.descent, descent)).run()
    else:
        result = cafenet.shrink(*data, loss=workload.loss, settings=settings, quiet=True)
    return at_resolution(result.model, result.small.widths)
