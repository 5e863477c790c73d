"""Evolution corrects an importance that misjudges a whole kind of variable."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cafenet.methods.cut_search import SearchedPruning
from tests.cafenet.methods.shrink.test_planted_optima import error, regression_of
from tests.support import mlp, shrink


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(32, 64, 32)

    def forward(self, x):
        return x + self.body(x)


@pytest.fixture
def model():
    model = nn.Sequential(nn.Linear(16, 32), *(Residual() for _ in range(3)), nn.Linear(32, 16))
    for block in model[1:-1]:
        block.body[-1].weight.data *= 4
    return model


def cut(model, candidates, depth_weight=1.0, examples=512, **options):
    torch.manual_seed(0)
    train = regression_of(model, torch.randn(examples, 16))
    settings = {"shrink.candidates": candidates, "shrink.depth_weight": depth_weight}
    return shrink(model, train, loss=F.mse_loss, epochs=0, settings=settings, **options)


def test_blocks_that_the_greedy_cut_undervalues_come_back(model):
    greedy, evolved = (cut(model, count, depth_weight=0.02) for count in (0, 8))
    unseen = torch.randn(512, 16)
    assert len(greedy.model) < len(evolved.model)
    assert error(evolved.model, model, unseen) < 0.95 * error(greedy.model, model, unseen)
    assert evolved.small.flops <= evolved.original.flops / 2


def test_a_winner_that_loses_on_unseen_batches_is_not_taken(model, monkeypatch):
    real, parts = SearchedPruning._divergence, []

    def misleading(self, net, space, candidate, fitted, held_out):
        parts.append((set(fitted), set(held_out)))
        is_final = len(held_out) > 1
        return real(self, net, space, candidate, fitted, held_out) * (1 if is_final else -1)

    monkeypatch.setattr(SearchedPruning, "_divergence", misleading)
    assert cut(model, 3).small.widths == cut(model, 0).small.widths
    (screened, scored), (fitted, unseen) = parts[0], parts[-1]
    assert len(parts) == 1 + 3 + 2
    assert not screened & scored
    assert not unseen & (screened | scored | fitted)


def test_a_folder_keeps_the_choice(model, monkeypatch):
    first = cut(model, 8, depth_weight=0.02, out="run")
    assert max(first["stages"][0]["prices"]) > 1
    monkeypatch.delattr(SearchedPruning, "_evolved")
    assert cut(model, 8, depth_weight=0.02, out="run").small.widths == first.small.widths


@pytest.mark.parametrize(
    ("budget", "epochs", "searches"), [("25%", 0, 1), ("50%", 0, 0), ("25%", 1, 0)]
)
def test_by_default_only_a_deep_cut_without_training_is_searched(model, budget, epochs, searches):
    train = regression_of(model, torch.randn(256, 16))
    result = shrink(model, train, loss=F.mse_loss, budget=budget, epochs=epochs, out="run")
    assert sum("prices" in each for each in result["stages"]) == searches
