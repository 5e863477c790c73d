"""The refit runs no more of a model than it needs. The planted optima check what it finds."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn

import cafenet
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
    refit(net, narrow, cut, probes, estimates, passes=1)
    return passes


def test_only_the_pass_that_finds_the_layers_runs_a_tied_output_layer():
    assert passes_of_a_refit({"embed": 8, "up": 64}) == {"begun": 1 + 4 * BATCHES, "whole": 1}


def test_layers_share_a_pass_while_the_gram_matrices_of_their_inputs_fit(monkeypatch):
    widths, entries = {"embed": 8, "up": 64}, 8**2 + 64**2
    monkeypatch.setattr("supernet.pruning.refit._MOST_GRAM_ENTRIES", entries)
    together = passes_of_a_refit(widths)["begun"]
    monkeypatch.setattr("supernet.pruning.refit._MOST_GRAM_ENTRIES", entries - 1)
    assert passes_of_a_refit(widths)["begun"] == together + 2 * BATCHES
