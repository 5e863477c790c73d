"""Run one method with one seed."""

import math
from functools import partial
from typing import Any

from cafenet.errors import InputError
from experiments.benchmark.comparison import Comparison, Entry
from experiments.benchmark.from_scratch import (
    RECIPES,
    Untrained,
    recipe_entry,
    rival,
    train_uniform,
)
from experiments.benchmark.ours import VARIANTS, shrink
from experiments.benchmark.peer_settings import PeerSettings
from experiments.benchmark.rows import Row
from experiments.benchmark.tuning import peer_job, required_choice

PEER, PLAIN_PEER, FASTNAS = "torch-pruning", "torch-pruning-plain", "fastnas"
PEERS = {PEER: "settings", PLAIN_PEER: "plain", FASTNAS: "fastnas"}
"""With the key of each one's settings in a tuned choice."""


def methods_of(comparison: Comparison) -> list[str]:
    if isinstance(comparison.workload, Untrained):
        return [*RECIPES, "uniform", PEER, FASTNAS]
    return [*VARIANTS, *PEERS]


def run_method(
    comparison: Comparison,
    row: Row,
    method: str,
    seed: int,
    part: str,
    overrides: dict[str, Any],
    again: bool = False,
) -> Entry:
    """`overrides` are settings of `shrink`, or of a recipe."""
    if method not in (known := methods_of(comparison)):
        raise InputError(f"This model has only the methods {', '.join(known)}.")
    workload, budget = comparison.workload, comparison.budget
    if method in PEERS:
        settings, overrides = required_choice(comparison, row, PEERS[method])[PEERS[method]], {}
        seconds, make = peer_job(comparison, seed, part, PeerSettings(**settings))
    elif isinstance(workload, Untrained):
        if method in RECIPES:
            return recipe_entry(comparison, method, seed, part, overrides, again)
        settings, overrides = {}, {}
        seconds, make = rival(comparison, seed, part, train_uniform)
    else:
        variant = VARIANTS[method]
        seconds = variant.time_share * comparison.seconds if variant.time_share else 0
        epochs = math.ceil(comparison.epochs)
        length = {"shrink.time_limit": seconds} if seconds else {"shrink.epochs": epochs}
        settings = length | variant.settings | overrides
        make = partial(shrink, workload, budget, seed, settings, row.untrained_batches)
    return comparison.method_entry(method, overrides, seed, settings, seconds, make, part, again)
