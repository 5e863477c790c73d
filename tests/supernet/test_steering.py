"""A layer that writes to a residual stream also makes up for what earlier cuts did to it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cafenet
from supernet.pruning.importance import Probe
from supernet.pruning.refit import refit
from supernet.pruning.saliency import estimate_saliency
from supernet.pruning.sums import Sums

SCALE = torch.tensor([0.5, -2.0, 4.0])
WAYS = {
    "plain": (lambda result: result, 1),
    "layer scale": (lambda result: result * SCALE, SCALE),
    "transposed": (lambda result: (result * SCALE).transpose(0, 1).contiguous(), SCALE),
    "batch norm": (
        lambda result: F.batch_norm(result, SCALE, SCALE**2, eps=1e-12),
        1 / SCALE.abs(),
    ),
}


@pytest.mark.parametrize("way", WAYS)
@torch.no_grad()
def test_the_change_that_a_stream_asks_for_leads_to_the_wanted_stream(way):
    (passed, gains), streams = WAYS[way], []
    results, skips = torch.randn(2, 5, 3), torch.randn(2, *passed(torch.zeros(5, 3)).shape)
    for result, skip in zip(results, skips, strict=True):
        (sums := Sums()).follow(result, streams.append)
        with sums:
            (skip + passed(result)).relu()
    torch.testing.assert_close(streams[0].gains, torch.ones(5, 3) * gains)
    changed = results[0] + streams[0].change_towards(streams[1].values)
    wanted = skips[1] + passed(results[1])
    torch.testing.assert_close(skips[0] + passed(changed), wanted, atol=0.2, rtol=0)


@pytest.mark.parametrize("between", [torch.relu, lambda result: result * torch.randn(5, 3)])
def test_no_stream_is_found_behind_an_activation_or_a_gate(between):
    result, streams = torch.randn(5, 3), []
    (sums := Sums()).follow(result, streams.append)
    with sums:
        torch.randn(5, 3) + between(result)
    assert not streams


class Branches(nn.Module):
    """Both read the input, so only the sum shows the second what the first has lost."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)
        self.up2, self.down2 = nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        stream = x + self.down(self.up(x))
        return stream + 0.1 * self.down2(self.up2(x))


@pytest.mark.parametrize(("passes", "least", "most"), [(1, 0.05, 1), (2, 0, 0.01)])
def test_a_later_branch_restores_what_an_earlier_one_has_lost(passes, least, most):
    model, rows = Branches(), torch.randn(4096, 8)
    net, probes = cafenet.Supernet(model, rows, 0, 1), [Probe(lambda own: own(rows).sum(), 4096)]
    counted = estimate_saliency(net, probes).importance.counted
    narrow, cut = net.narrowed(net.width.atoms({"up": 2, "up2": 24}, 0), {})
    refit(net, narrow, cut, probes, counted, passes)
    assert least < (narrow.model(rows) - model(rows)).norm() / model(rows).norm() < most
