"""The parts of the pipeline that trained weights rely on, each seen from the outside."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

import cafenet
from cafenet.methods.pruning import Pruning
from cafenet.methods.scoring import Scorer
from cafenet.methods.width_search import Search
from cafenet.runs.folder import METRICS, RunFolder
from cafenet.runs.tensor_files import load_tensors
from tests.support import mlp

STILL = {
    "supernet": {"epochs": 1, "later_epochs": 1, "lr": 1e-12},
    "search": {"stages": 1, "population": 2, "generations": 1},
    "retrain": {"epochs": 1, "lr": 1e-12, "label_smoothing": 0.0},
}


def run(model, settings, out="a", **options):
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(inputs, inputs[:, :3].argmax(dim=1))
    options = {"weights": "pretrained", "settings": STILL | settings, "quiet": True} | options
    cafenet.run(model=model, data=(data, data), out=out, **options)
    return cafenet.load(out, model=model), data.tensors


def rows_kept(small, model):
    return torch.cdist(small[0].weight, model[0].weight).argmin(dim=1).tolist()


def test_channels_are_sorted_so_that_dead_ones_go():
    model = mlp(8, 32, 3)
    model[2].weight.data[:, :16] = 0
    small, _ = run(model, {"space.offset": 0})
    assert rows_kept(small, model) == list(range(16, 32))


@pytest.mark.parametrize("stages", [1, 2])
def test_the_winner_inherits_the_channels_of_its_own_pattern(stages, monkeypatch):
    winner = Search.winner

    def with_pattern(*arguments, **options):
        found = winner(*arguments, **options)
        return found | {"pattern": 2 if found["widths"]["0"] == 48 else 0}

    monkeypatch.setattr(Search, "winner", with_pattern)
    monkeypatch.setattr(Pruning, "measure", lambda *_: None)
    model = mlp(8, 64, 3)
    bins = {"search.first_bin_size": 8.0, "search.last_bin_size": 8.0, "search.stages": stages}
    small, _ = run(model, bins, budget="75%" if stages == 1 else "50%")
    # Pattern 2 of six bins is the first four, and then the sixth and the seventh.
    expected = [*range(32), *range(40, 56)]
    if stages == 1:
        assert rows_kept(small, model) == expected
    else:
        order = RunFolder("a").checkpoint_path("supernet-2")
        atoms = load_tensors(order)[0]["model/_extra_state"] - 1
        assert atoms[:48].tolist() == expected


def test_with_distillation_the_loss_is_the_distance_from_the_original():
    model = mlp(8, 32, 3)
    small, (inputs, _) = run(model, {"retrain.distill": 1.0, "retrain.temperature": 1.0})
    own, taught = small(inputs).log_softmax(1), model(inputs).softmax(1)
    logged = [line for line in RunFolder("a").lines(METRICS) if "retrain" in line["phase"]]
    expected = F.kl_div(own, taught, reduction="batchmean").item()
    assert logged[0]["loss"] == pytest.approx(expected, rel=0.05)


def test_a_module_that_is_drawn_anew_gets_a_warning_which_points_to_shrink():
    with pytest.warns(UserWarning, match=r"anew.*cafenet\.shrink"):
        run(mlp(8, 32, 3), {}, weights=None)


def test_a_baseline_and_a_further_winner_inherit_the_channels_of_their_best_pattern(monkeypatch):
    monkeypatch.setattr(Pruning, "measure", lambda *_: None)
    monkeypatch.setattr(Scorer, "_mean", lambda _, widths, given, pattern, at: float(pattern == 2))
    model, bins = mlp(8, 64, 3), {"search.first_bin_size": 8.0, "search.last_bin_size": 8.0}
    _, tensors = run(model, bins, budget="50%")
    given = {"model": model, "data": (TensorDataset(*tensors),) * 2, "quiet": True}
    (name,) = cafenet.search("a", budget="75%", **given)
    cafenet.retrain("a", network=name, **given)
    # Pattern 2 of six bins is the first four, and then the sixth and the seventh.
    for network in (name, f"{name}-uniform"):
        small = cafenet.load("a", model=model, network=network)
        assert rows_kept(small, model) == [*range(32), *range(40, 56)]


def test_a_retraining_that_does_harm_is_discarded():
    model, ruinous = mlp(8, 32, 3), {"retrain": {"epochs": 1, "lr": 30.0}, "space.offset": 0}
    with pytest.warns(UserWarning, match="made a network worse"):
        small, _ = run(model, ruinous)
    torch.testing.assert_close(small[0].weight, model[0].weight[rows_kept(small, model)])
