"""A supernet that is trained whole, and cut by importance."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

import cafenet
from experiments.kills import outcome_of
from tests.cafenet.methods.shrinking.test_planted_optima import error, with_copies
from tests.cafenet.methods.widths.test_trained_weights import STILL, rows_kept
from tests.support import TINY, mlp


def run(model, data, settings, budget, network="searched"):
    options = {"weights": "pretrained", "loss": F.mse_loss, "budget": budget, "quiet": True}
    still = STILL | {"retrain": {"epochs": 1, "lr": 1e-12}, "supernet.whole": True}
    cafenet.run(model=model, data=(data, data), out="a", settings=still | settings, **options)
    return cafenet.load("a", model=model, network=network)


@pytest.mark.parametrize("offset", [0, 1])
def test_the_cut_finds_the_live_channels_between_the_bins(offset, monkeypatch):
    monkeypatch.setattr(cafenet.Supernet, "sort_channels", lambda *_: None)
    model, inputs = mlp(8, 64, 64, 3), torch.randn(256, 8)
    model[2].weight.data[:, :56] = 0
    outputs = model(inputs).detach()
    data = TensorDataset(inputs, outputs + 0.01 * outputs.std() * torch.randn_like(outputs))
    settings = {"space.offset": offset, "search.first_bin_size": 16.0, "search.last_bin_size": 16.0}
    # The FLOPs of the widths 8 and 64.
    small = run(model, data, settings | {"space.min_ratio": 0.0}, "0.768k")
    assert sorted(rows_kept(small, model)) == list(range(56, 64))
    torch.testing.assert_close(small(inputs), model(inputs), rtol=1e-3, atol=1e-3)


def test_the_winner_and_the_uniform_network_absorb_the_channels_that_they_lose():
    model, inputs = mlp(8, 32, 3), torch.randn(512, 8)
    with_copies(model[0], model[2])
    outputs = model(inputs).detach()
    data = TensorDataset(inputs, outputs + 0.1 * outputs.std() * torch.randn_like(outputs))
    for network in ("searched", "uniform"):
        assert error(run(model, data, {"space.offset": 0}, "50%", network), model, inputs) < 0.05


def test_only_the_widest_is_trained_and_the_commands_give_what_run_gives(
    cli, stripes, tmp_path, monkeypatch
):
    forward, is_widest = cafenet.Supernet.forward, []

    def noted(net, inputs, widths, **options):
        if len(inputs) == 24:
            is_widest.append(widths == net.widest)
        return forward(net, inputs, widths, **options)

    monkeypatch.setattr(cafenet.Supernet, "forward", noted)
    options = (TINY, "--data", stripes, "--set=supernet.whole=true", "--set=retrain.inherit=true")
    assert cli("run", *options, "--out", "once").status == 0
    assert is_widest == [True] * 9
    assert cli("train", *options, "--out", "steps").status == 0
    assert cli("search", "steps").status == cli("retrain", "steps").status == 0
    assert outcome_of(tmp_path / "steps") == outcome_of(tmp_path / "once")
