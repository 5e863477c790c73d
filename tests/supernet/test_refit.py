"""The refit runs no more of a model than it needs. The planted optima check what it finds."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import cafenet
from supernet.pruning import ranking
from supernet.pruning.importance import Probe
from supernet.pruning.refit import refit
from supernet.pruning.saliency import estimate_saliency

BATCHES = 3


class TiedLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.up, self.down = (
            nn.Embedding(12, 16),
            nn.Linear(16, 256),
            nn.Linear(256, 16),
        )
        self.norm = nn.LayerNorm(16)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        hidden = hidden + self.down(self.up(hidden).relu())
        return F.linear(self.norm(hidden), self.embed.weight)


def passes_of_a_refit(widths):
    """How many began, and how many ran to their end."""
    passes, tokens = Counter(), torch.randint(12, (8, 4))

    def loss(model):
        passes["begun"] += 1
        logits = model(tokens)
        passes["whole"] += 1
        return F.cross_entropy(logits.mT, tokens.flip(1))

    net, probes = cafenet.Supernet(TiedLanguageModel(), tokens, 0), [Probe(loss, 8)] * BATCHES
    estimates = estimate_saliency(net, probes)
    narrow, cut = net.narrowed(net.width.atoms_around(widths, 0, 0), widths)
    passes.clear()
    refit(net, narrow, cut, probes, estimates.importance.counted, passes=1)
    return passes


def test_only_the_pass_that_finds_the_layers_runs_a_tied_output_layer():
    assert passes_of_a_refit({"embed": 8, "up": 64}) == {"begun": 1 + 4 * BATCHES, "whole": 1}


def test_layers_share_a_pass_while_the_gram_matrices_of_their_inputs_fit(monkeypatch):
    widths, entries = {"embed": 8, "up": 64}, 8**2 + 64**2
    monkeypatch.setattr("supernet.pruning.refit.MOST_GRAM_ENTRIES", entries)
    together = passes_of_a_refit(widths)["begun"]
    monkeypatch.setattr("supernet.pruning.refit.MOST_GRAM_ENTRIES", entries - 1)
    assert passes_of_a_refit(widths)["begun"] == together + 2 * BATCHES


class Largest(TorchFunctionMode):
    entries = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.entries = max(self.entries, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_a_wide_layer_is_ranked_in_parts_and_refitted_without_its_gram_matrix(monkeypatch):
    monkeypatch.setattr("supernet.pruning.ranking._GRAM_ENTRIES", 100**2)
    monkeypatch.setattr("supernet.pruning.wave._MOST_LAYER_ENTRIES", 100**2)
    model, rows = nn.Sequential(nn.Linear(2, 512), nn.Linear(512, 2)), torch.randn(40, 16, 2)
    model[1].weight.detach()[:, ::2] = 0
    probes = [Probe(lambda model, x=x: model(x).square().mean(), 16) for x in rows]
    net, sizes = cafenet.Supernet(model, rows[0], 0), []
    original = ranking.dpstrf
    monkeypatch.setattr(ranking, "dpstrf", lambda a, **k: sizes.append(a.size) or original(a, **k))
    estimates = estimate_saliency(net, probes)
    net.width.reorder(estimates.importance.orders)
    narrow, cut = net.narrowed(net.width.atoms({"0": 256}, 0), {})
    assert narrow.model[1].weight.all()
    with Largest() as largest:
        refit(net, narrow, cut, probes, estimates.importance.counted, passes=1)
    assert max(sum(sizes), largest.entries) < 256**2 / 4
    torch.testing.assert_close(narrow.model(rows[0]), model(rows[0]), atol=1e-4, rtol=0)


def test_probes_are_read_once_and_only_as_they_are_needed():
    events, tokens = [], torch.randint(12, (8, 4))

    def probes():
        for _ in range(2):
            events.append("read")
            yield Probe(lambda model: events.append("run") or model(tokens).square().mean(), 8)

    estimate_saliency(cafenet.Supernet(TiedLanguageModel(), tokens, 0), probes())
    assert events == ["read", "run"] * 2


@pytest.mark.parametrize(("by_position", "shares"), [(False, [1, 0]), (True, [0.5, 0.5])])
def test_gradients_of_opposite_signs_cancel_only_in_the_gate_of_a_whole_example(
    by_position, shares
):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 1))
    model[0].weight.data, model[1].weight.data = torch.eye(2), torch.ones(1, 2)
    tokens = torch.tensor([[[1.0, 1.0], [1.0, -1.0]]])
    net, probes = cafenet.Supernet(model, tokens, 0, 1), [Probe(lambda own: own(tokens).sum(), 1)]
    importance = estimate_saliency(net, probes, by_position=by_position).importance
    assert importance.saliency[net.width.layout.orders[0]].tolist() == shares
