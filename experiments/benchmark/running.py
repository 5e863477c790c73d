"""Run one method with one seed."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from cafenet.errors import InputError
from experiments.benchmark.comparison import Comparison, Entry
from experiments.benchmark.ours import VARIANTS, shrink
from experiments.benchmark.peer import prune_and_train
from experiments.benchmark.peer_settings import PeerSettings
from experiments.benchmark.rows import Row
from experiments.benchmark.tuning import tuned

PEER, PLAIN_PEER = "torch-pruning", "torch-pruning-plain"


def run_method(
    comparison: Comparison,
    row: Row,
    method: str,
    seed: int,
    part: str,
    overrides: dict[str, Any],
    again: bool = False,
) -> Entry:
    """`overrides` are settings of `shrink`, and become part of the method's name."""
    workload, budget = comparison.workload, comparison.budget
    make: Callable[[], nn.Module]
    if method in (PEER, PLAIN_PEER):
        if not (choice := tuned(comparison, row)):
            raise InputError("Torch-Pruning has no settings for this row yet. Run `tune` first.")
        seconds, settings = comparison.seconds, choice["settings" if method == PEER else "plain"]
        peer = PeerSettings(**settings)
        make = partial(prune_and_train, workload, budget, seconds, seed, peer)
    else:
        variant = VARIANTS[method]
        seconds = variant.time_share * comparison.seconds if variant.time_share else 0
        epochs = math.ceil(comparison.epochs)
        length = {"shrink.time_limit": seconds} if seconds else {"shrink.epochs": epochs}
        settings = length | variant.settings | overrides
        method = ", ".join([method, *(f"{key}={overrides[key]}" for key in sorted(overrides))])
        make = partial(
            shrink, workload, budget, seed, settings, row.untrained_batches, variant.descent
        )
    asked = {"method": method, "seed": seed, "settings": settings, "allowed": seconds}
    return comparison.entry(f"{part}/{method}-{seed}.json", asked, make, part, again)
