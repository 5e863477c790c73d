"""Time networks on this machine's CPU."""

import time
from collections.abc import Mapping
from statistics import median

import torch
from torch import nn

from supernet.tracing import throwaway

_WARM_UP_ROUNDS = 2
_LEAST_ROUNDS = 5
_MOST_ROUNDS = 50
_SECONDS = 2.0


@torch.no_grad()
def measure_latencies(networks: Mapping[str, nn.Module], example: torch.Tensor) -> dict[str, float]:
    """Median milliseconds a pass. The networks take turns, so that noise hits all alike."""
    networks = {name: throwaway(network).eval() for name, network in networks.items()}
    times: dict[str, list[float]] = {name: [] for name in networks}
    deadline = time.perf_counter() + _SECONDS
    for turn in range(_WARM_UP_ROUNDS + _MOST_ROUNDS):
        if turn >= _WARM_UP_ROUNDS + _LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, network in networks.items():
            started = time.perf_counter()
            network(example)
            times[name].append(time.perf_counter() - started)
    return {name: round(median(each[_WARM_UP_ROUNDS:]) * 1000, 4) for name, each in times.items()}
