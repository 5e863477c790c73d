"""Run one method with one seed."""

from functools import partial
from itertools import islice
from typing import Any

from torch import nn

import cafenet
from cafenet.errors import InputError
from experiments.benchmark.comparison import Comparison, Entry
from experiments.benchmark.from_scratch import Untrained, recipe_entry, rival, train_uniform
from experiments.benchmark.peer_settings import PeerSettings
from experiments.benchmark.tuning import peer_job, tuned
from experiments.benchmark.workload import Workload

PEER, PLAIN_PEER = "torch-pruning", "torch-pruning-plain"
_PEERS = {PEER: "settings", PLAIN_PEER: "plain", "fastnas": "fastnas"}
"""With the key of each one's settings in a tuned choice."""
# Not `baseline=True`, under which two networks would share one time limit.
UNIFORM = {"shrink.allocation": "uniform", "space.dimensions": ["width", "heads"]}
_OURS: dict[str, tuple[float, dict[str, Any]]] = {
    "ours": (1, {}),
    "half-time": (0.5, {}),
    "uniform": (1, UNIFORM),
}
"""With their shares of the allowed time."""


def methods_of(comparison: Comparison) -> list[str]:
    if isinstance(comparison.workload, Untrained):
        return ["ours", "uniform", PEER]
    return [*_OURS, *(name for name, key in _PEERS.items() if key in tuned(comparison))]


def run_method(
    comparison: Comparison, method: str, seed: int, part: str, overrides: dict[str, Any]
) -> Entry:
    """`overrides` are settings of `shrink`, or of a recipe. They become part of the name."""
    if method not in (known := methods_of(comparison)):
        raise InputError(f"This model has only the methods {', '.join(known)}.")
    if overrides and part == "test":
        raise InputError("Other settings are tried with --score-on validation.")
    workload, settings = comparison.workload, {}
    name = ", ".join([method, *(f"{key}={overrides[key]}" for key in sorted(overrides))])
    if method in _PEERS:
        name, settings = method, tuned(comparison)[_PEERS[method]]
        seconds, make = peer_job(comparison, seed, part, PeerSettings(**settings))
    elif isinstance(workload, Untrained):
        if method == "ours":
            return recipe_entry(comparison, name, seed, part, overrides)
        name, (seconds, make) = method, rival(comparison, seed, part, train_uniform)
    else:
        seconds, settings = _OURS[method][0] * comparison.seconds, _OURS[method][1] | overrides
        given = {"budget": comparison.budget, "seed": seed, "shrink.time_limit": seconds}
        make = partial(shrunk, workload, given | settings)
    return comparison.entry(part, name, seed, {"settings": settings, "allowed": seconds}, make)


def shrunk(workload: Workload, settings: dict[str, Any]) -> nn.Module:
    # It scores `val` twice within its limit, and chooses nothing by it.
    data = (workload.original, workload.train, list(islice(workload.validation, 1)))
    return cafenet.shrink(*data, loss=workload.loss, settings=settings, quiet=True).model
