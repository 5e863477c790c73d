"""Seeded property tests over networks that nobody designed."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cafenet
from cafenet.methods.budgets import resolve_budget
from cafenet.recipes.reading import validate
from tests.support import assert_right_cuts, conv

JOINS = {
    "plain": lambda layer, x, other: layer(x),
    "grouped": lambda layer, x, other: layer(x),
    "depthwise": lambda layer, x, other: layer(x),
    "sum": lambda layer, x, other: layer(x) + other,
    "gate": lambda layer, x, other: other * layer(x).mean((2, 3), keepdim=True).sigmoid(),
    "concatenation": lambda layer, x, other: torch.cat([other, layer(x)], 1),
    "glu": lambda layer, x, other: F.glu(layer(x), 1),
    "unknown": lambda layer, x, other: layer(x).sort(1).values,
}


class RandomNetwork(nn.Module):
    """Each layer reads the last tensor, and may be joined to any earlier one."""

    def __init__(self, rng):
        super().__init__()
        self.stem, self.layers, self.plan, widths = conv(3, 12), nn.ModuleList(), [], [12]
        for _ in range(rng.randint(2, 6)):
            kind, other = rng.choice(list(JOINS)), rng.randrange(len(widths))
            inputs, outputs = widths[-1], rng.choice([8, 12, 20, 32])
            outputs = {"sum": widths[other], "gate": widths[other], "depthwise": inputs}.get(
                kind, outputs
            )
            groups = {"grouped": 2, "depthwise": inputs}.get(kind, 1)
            self.layers.append(conv(inputs, outputs, rng.choice([1, 3]), groups=groups))
            self.plan.append((kind, other))
            widths.append(
                {"concatenation": outputs + widths[other], "glu": outputs // 2}.get(kind, outputs)
            )
        self.tail, self.head = conv(widths[-1], 16), nn.Linear(16, 3)

    def forward(self, images):
        tensors = [self.stem(images)]
        for layer, (kind, other) in zip(self.layers, self.plan, strict=True):
            tensors.append(JOINS[kind](layer, tensors[-1], tensors[other]))
        return self.head(self.tail(tensors[-1]).mean((2, 3)))


@pytest.mark.parametrize("seed", range(25))
def test_a_right_cut_within_the_budget_or_a_clear_refusal(seed):
    rng = random.Random(seed)
    options = {
        "offset": rng.choice([0, 1]),
        "align": rng.choice([1, 8]),
        "widen": rng.choice([1, 1.5]),
    }
    net = assert_right_cuts(RandomNetwork(rng), torch.randn(3, 3, 4, 4), seeds=[seed], **options)
    narrowest = net.flops({group.name: group.step for group in net.groups})
    widest = net.flops({group.name: group.max_width for group in net.groups})

    for flops in (narrowest - 1, narrowest, rng.randint(narrowest, widest), widest, widest + 1):
        budget = f"{flops} FLOPs"
        if not narrowest <= flops <= widest:
            with pytest.raises(cafenet.InputError, match=f"{narrowest:,} to {widest:,}"):
                resolve_budget(net, budget, validate({"space.min_ratio": 0}), None)
            continue
        constraints = resolve_budget(net, budget, validate({"space.min_ratio": 0}), None)
        space, grid = net.space(), net.space().grid(constraints)
        widths = space.named(grid.candidate(grid.sample(np.random.default_rng(seed))))
        assert net.flops(widths) <= flops
        assert net.flops(space.uniform_baseline(constraints, net.flops(widths) / flops)) <= flops
