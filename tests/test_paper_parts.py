from functools import partial

import pytest
import torch
import torch.nn.functional as F

from experiments.benchmark import paper_parts
from experiments.benchmark.ours import VARIANTS, shrink
from experiments.benchmark.workload import Workload
from supernet.network import Supernet
from tests.support import chain


@pytest.fixture
def workload():
    batches = [(torch.randn(6, 3, 4, 4), torch.arange(6) % 3) for _ in range(4)]
    return Workload(chain(3, 64, 64, 64).eval(), batches, batches, {}, None, F.cross_entropy)


def widths_after(workload, variant):
    settings = {"shrink.epochs": 5, "precision": "fp32"}
    make = partial(shrink, workload, workload.budget(30), 0, settings)
    model = make(descent=VARIANTS[variant].descent)
    assert workload.flops(model) <= workload.budget(30)
    return [layer.out_channels for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)]


@pytest.mark.parametrize("variant", ["evolution", "evolution-equal-bins"])
def test_evolution_leaves_the_greedy_cut_for_a_better_score(workload, variant, monkeypatch):
    greedy = widths_after(workload, "ours")
    monkeypatch.setattr(paper_parts._Evolving, "_score", lambda _, net, widths: widths["0.0"])
    assert widths_after(workload, variant)[0] > greedy[0]


@pytest.mark.parametrize(("variant", "patterns"), [("zone-0", {0}), ("zone-1", {0, 1, 2})])
def test_the_zone_trains_drawn_widths_in_its_patterns(workload, variant, patterns, monkeypatch):
    seen, subnet = [], Supernet.subnet

    def noted(net, widths, pattern):
        seen.append((tuple(widths.values()), pattern))
        return subnet(net, widths, pattern)

    monkeypatch.setattr(Supernet, "subnet", noted)
    widths_after(workload, variant)
    assert {pattern for _, pattern in seen} == patterns
    assert len({widths for widths, _ in seen}) > 1
