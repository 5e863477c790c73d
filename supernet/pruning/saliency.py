"""What each value of each variable would lose, in one unit for all dimensions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from search.importance_cut import Saliency
from supernet.dimensions import Widths
from supernet.pruning import Prunable
from supernet.pruning.importance import (
    Importance,
    Probe,
    measure_importance,
    per_example,
)
from supernet.pruning.ranking import UNKNOWN, Floats
from supernet.routes import routed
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


def estimate_saliency(
    net: Prunable, probes: Iterable[Probe], expected: int = 0, by_position: bool = False
) -> Estimates:
    """Reads `probes` once, as it goes. `expected` is about their number, if they have no length."""
    pairs = zip(net.depth.variables, net.depth.blocks, strict=True)
    kept = {gate.name: block for gate, block in pairs if gate.max_width}
    importance = measure_importance(
        net.model,
        net.width.layout,
        probes,
        list(kept.values()),
        expected,
        net.found.links,
        by_position,
    )
    of_blocks = dict(zip(kept, importance.block_losses, strict=True))
    coarse = {each.name: np.r_[of_blocks.get(each.name, 0), 0.0] for each in net.depth.variables}
    for variable in net.resolution.variables:
        sizes = [{variable.name: height} for height in variable.legal_widths()]
        of_batches = partial(_resizing_losses, net, sizes)
        lost = sum(map(of_batches, importance.probes, importance.example_weights), np.zeros(1))
        coarse[variable.name] = np.maximum.accumulate(lost[::-1])[::-1]
    return Estimates(importance, coarse)


def _resizing_losses(
    net: Prunable, sizes: Sequence[Widths], probe: Probe, weights: torch.Tensor
) -> Floats:
    """The gate is on the change of the outputs against those at the last of the `sizes`."""
    outputs: list[torch.Tensor] = []

    def noted(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = Inputs(args, kwargs).map(
            lambda each: each.detach().requires_grad_().clone() if is_images(each) else each
        )
        result = inputs.feed(forward)
        outputs[:] = [each for each in tensors_in(result) if each.ndim and each.is_floating_point()]
        return result

    with torch.enable_grad(), net.resolution.applied(sizes[-1]), routed(net.model, noted):
        loss = probe.loss(net.model) * probe.examples
    whole = {at: each for at, each in enumerate(outputs) if each.requires_grad}
    found = torch.autograd.grad(loss, list(whole.values()), allow_unused=True) if whole else ()
    grads = {at: grad for at, grad in zip(whole, found, strict=True) if grad is not None}
    if not grads:
        return np.r_[np.full(len(sizes) - 1, UNKNOWN), 0]
    losses = np.zeros(len(sizes))
    for index, size in enumerate(sizes[:-1]):
        with torch.no_grad(), net.resolution.applied(size), routed(net.model, noted):
            probe.loss(net.model)
            changes = (grad * (outputs[at] - whole[at]) for at, grad in grads.items())
            losses[index] = sum(
                per_example(each, probe.examples).cpu().double() ** 2 @ weights for each in changes
            )
    return losses
