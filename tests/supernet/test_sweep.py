"""A block at a time gives what whole passes give, for work that grows only with the depth."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import cafenet
from supernet.pruning import ranking
from supernet.pruning.importance import Probe
from supernet.pruning.refit import refit
from supernet.pruning.saliency import estimate_saliency

DEPTH = 8


class Block(nn.Module):
    runs = 0

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        Block.runs, x = Block.runs + 1, x.float()
        return x + self.down(self.up(x).relu())


class Tower(nn.Module):
    """The sixth block reads the second one's output too."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))

    def forward(self, x):
        outputs = []
        for block in self.blocks:
            outputs.append(x := block(x + outputs[1] if len(outputs) == 5 else x))
        return x


def cut(sweeps, calls=1):
    """The rankings, the refitted weights, and how often a block ran for them."""
    torch.manual_seed(0)
    model, rows = Tower(), torch.randn(2, 64, 8)
    net = cafenet.Supernet(model, rows[0], 0)
    if not sweeps:
        net.found = replace(net.found, links=[])
    probes = [
        Probe(lambda own, x=x: sum(own(x + n).square().mean() for n in range(calls)), 64)
        for x in rows
    ]
    Block.runs, estimates = 0, estimate_saliency(net, probes)
    net.width.reorder(orders := estimates.importance.orders)
    narrow, kept = net.narrowed(net.width.atoms(net.uniform(0.5), 0), {})
    refit(net, narrow, kept, probes, estimates.importance.counted, passes=DEPTH)
    return np.array(orders), list(narrow.parameters()), Block.runs


def test_the_tracer_knows_which_outputs_only_the_next_block_reads():
    links = cafenet.Supernet(Tower(), torch.zeros(2, 8)).found.links
    assert [each.name[-1] for each in links if not each.feeds] == ["1", "4", "7"]


def test_a_block_that_also_returns_a_size_is_never_skipped():
    class Sized(Block):
        def forward(self, x):
            return super().forward(x), len(x)

    class Model(nn.ModuleList):
        def forward(self, x):
            for block in self:
                x, size = block(x)
            return x / size

    assert not cafenet.Supernet(Model([Sized(), Sized()]), torch.zeros(2, 8)).found.links


@pytest.mark.parametrize("calls", [1, 2])
def test_a_sweep_changes_no_result(monkeypatch, calls):
    monkeypatch.setattr(ranking, "MOST_GRAM_ENTRIES", 1)
    (orders, weights, runs), (usual_orders, usual, whole_runs) = cut(True, calls), cut(False, calls)
    assert (orders == usual_orders).all()
    torch.testing.assert_close(weights, usual)
    assert runs < whole_runs * (0.5 if calls == 1 else 1)


def test_groups_are_ranked_alike_whether_their_matrices_fit_together_or_not(monkeypatch):
    together = cut(True)[0]
    monkeypatch.setattr(ranking, "MOST_GRAM_ENTRIES", 2 * 32**2)
    assert (cut(True)[0] == together).all()


def test_without_room_for_outputs_the_blocks_run_again(monkeypatch):
    _, weights, runs = cut(True)
    monkeypatch.setattr("supernet.pruning.sweep._ROOM", 0)
    _, again, more_runs = cut(True)
    torch.testing.assert_close(weights, again)
    assert more_runs > runs


def test_the_pivots_of_a_device_are_lapacks(monkeypatch):
    monkeypatch.setattr(ranking, "_PANEL", 16)
    rows = torch.randn(60, 40, dtype=torch.float64) * (torch.arange(40) != 7)
    order, gains = ranking.pivots_on_device(rows.T @ rows)
    usual_order, usual_gains = ranking._pivots_by_lapack(rows.T @ rows)
    assert order.tolist() == usual_order.tolist()
    assert gains == pytest.approx(usual_gains)
