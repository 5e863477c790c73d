"""What each value of each variable would lose, in one unit for all dimensions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from search.importance_cut import Saliency
from supernet.network import Supernet
from supernet.pruning.importance import (
    UNKNOWN,
    Floats,
    Importance,
    Probe,
    measure_importance,
    per_example,
)
from supernet.routes import Route, routed
from supernet.space import SearchSpace
from supernet.tensors import Inputs, tensors_in
from supernet.tracing.resolutions import is_images

UNMEASURED = "unmeasured"


@dataclass(frozen=True)
class Estimates:
    importance: Importance
    coarse: Mapping[str, Floats]
    """For each block and the resolution, the loss of each value that it has left."""

    def losses(self, space: SearchSpace, weights: Mapping[str, float]) -> Saliency:
        """For each legal value. `weights` are by dimension or for `UNMEASURED`, and else 1."""
        rankings, losses = iter(self.importance.ranked), []
        for group in space.groups:
            legal = group.legal_widths(space.min_ratio)
            if group.values:
                own = self.coarse[group.name][[group.values.index(value) for value in legal]]
            else:
                _, gains, unmeasured = next(rankings)
                gains = gains - (1 - weights.get(UNMEASURED, 1)) * unmeasured
                lost_beyond = np.r_[np.cumsum(gains[::-1])[::-1], 0]
                own = lost_beyond[np.array(legal) // group.unit]
            losses.append(own * weights.get(group.dimension, 1))
        return losses


def estimate_saliency(net: Supernet, probes: Sequence[Probe]) -> Estimates:
    pairs = zip(net.depth.variables, net.depth.blocks, strict=True)
    kept = {gate.name: block for gate, block in pairs if gate.max_width}
    importance = measure_importance(net.model, net.width.layout, probes, list(kept.values()))
    of_blocks = dict(zip(kept, importance.block_losses, strict=True))
    coarse = {each.name: np.r_[of_blocks.get(each.name, 0), 0.0] for each in net.depth.variables}
    for variable in net.resolution.variables:
        routes = [net.resolution.resizings.get(height) for height in variable.legal_widths()]
        of_batches = partial(_resizing_losses, net.model, routes)
        lost = sum(map(of_batches, probes, importance.example_weights), np.zeros(1))
        coarse[variable.name] = np.maximum.accumulate(lost[::-1])[::-1]
    return Estimates(importance, coarse)


def _resizing_losses(
    model: nn.Module, routes: Sequence[Route | None], probe: Probe, weights: torch.Tensor
) -> Floats:
    """The gate is on the change of the outputs against those of the last route."""
    outputs: list[torch.Tensor] = []

    def noted(route: Route | None, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = Inputs(args, kwargs).map(
            lambda each: each.detach().requires_grad_().clone() if is_images(each) else each
        )
        result = inputs.feed(partial(route, forward) if route else forward)
        outputs[:] = [each for each in tensors_in(result) if each.ndim and each.is_floating_point()]
        return result

    with torch.enable_grad(), routed(model, partial(noted, routes[-1])):
        loss = probe.loss(model) * probe.examples
    whole = {at: each for at, each in enumerate(outputs) if each.requires_grad}
    found = torch.autograd.grad(loss, list(whole.values()), allow_unused=True) if whole else ()
    grads = {at: grad for at, grad in zip(whole, found, strict=True) if grad is not None}
    if not grads:
        return np.r_[np.full(len(routes) - 1, UNKNOWN), 0]
    losses = np.zeros(len(routes))
    for index, route in enumerate(routes[:-1]):
        with torch.no_grad(), routed(model, partial(noted, route)):
            probe.loss(model)
            changes = (grad * (outputs[at] - whole[at]) for at, grad in grads.items())
            losses[index] = sum(
                per_example(each, probe.examples).cpu().double() ** 2 @ weights for each in changes
            )
    return losses
