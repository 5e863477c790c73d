"""`shrink` with its defaults, and with one thing changed at a time."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import nn

import cafenet
from experiments.benchmark.resolution import at_resolution
from experiments.benchmark.workload import Workload


@dataclass(frozen=True)
class Variant:
    settings: dict[str, Any] = field(default_factory=dict)
    time_share: float | None = 1.0
    """Of the allowed time. With None there is no limit, and it trains the row's epochs."""


VARIANTS = {
    "ours": Variant(),
    "half-time": Variant(time_share=0.5),
    "no-training": Variant({"shrink.epochs": 0}, time_share=None),
    "no-limit": Variant(time_share=None),
    # Not `baseline=True`, under which two networks would share one time limit.
    "uniform": Variant({"shrink.allocation": "uniform", "space.dimensions": ["width", "heads"]}),
    "no-refit": Variant({"shrink.refit_passes": 0}),
    "gradual": Variant({"shrink.stages": 3}),
    "no-depth": Variant({"space.dimensions": ["width", "heads"]}),
    "resolution": Variant({"space.dimensions": ["width", "heads", "depth", "resolution"]}),
    "no-distillation": Variant({"shrink.distill": 0.0}),
    "no-blocks": Variant({"shrink.block_weight": 0.0}),
    "no-features": Variant({"shrink.feature_weight": 0.0}),
    "no-muon": Variant({"shrink.kernel_lr": 0.0}),
}


def shrink(
    workload: Workload,
    budget: int,
    seed: int,
    settings: dict[str, Any],
    untrained_batches: int | None = None,
) -> nn.Module:
    train = workload.train
    if settings.get("shrink.epochs") == 0 and untrained_batches:
        torch.manual_seed(seed)
        train = list(islice(train, untrained_batches))
    # It scores `val` twice within its limit, and chooses nothing by it.
    data = (workload.original, train, list(islice(workload.validation, 1)))
    settings = {"device": "cpu", "budget": budget, "seed": seed} | settings
    result = cafenet.shrink(*data, loss=workload.loss, settings=settings, quiet=True)
    return at_resolution(result.model, result.small.widths)
