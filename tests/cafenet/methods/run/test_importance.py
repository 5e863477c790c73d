"""A supernet that is trained whole, and cut by importance."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import cafenet
from cafenet.methods import cell_search
from cafenet.methods.request import Request
from cafenet.methods.width_search import Search
from cafenet.runs.folder import CANDIDATES, RunFolder
from experiments.kills import outcome_of
from supernet.pruning.importance import Importance
from tests.cafenet.methods.run.test_trained_weights import STILL, rows_kept
from tests.cafenet.methods.shrink.test_planted_optima import error, with_copies
from tests.support import TINY, mlp

BY_IMPORTANCE = ("--set=supernet.whole=true", "--set=search.rank_by=importance")
BY_SCORE = "--set=search.rank_by=score"


def run(model, data, settings, budget):
    options = {"weights": "pretrained", "loss": F.mse_loss, "budget": budget, "quiet": True}
    still = STILL | {"retrain": {"epochs": 1, "lr": 1e-12}, "supernet.whole": True}
    cafenet.run(model=model, data=(data, data), out="a", settings=still | settings, **options)
    return cafenet.load("a", model=model)


@pytest.mark.parametrize("rank_by", ["importance", "score"])
def test_the_cut_finds_the_live_channels_between_the_bins(rank_by):
    model, inputs = mlp(8, 64, 64, 3), torch.randn(256, 8)
    model[2].weight.data[:, :56] = 0
    outputs = model(inputs).detach()
    data = TensorDataset(inputs, outputs + 0.01 * outputs.std() * torch.randn_like(outputs))
    settings = {"space.offset": 1, "search.first_bin_size": 16.0, "search.last_bin_size": 16.0}
    # The FLOPs of the widths 8 and 64.
    small = run(
        model, data, settings | {"space.min_ratio": 0.0, "search.rank_by": rank_by}, "0.768k"
    )
    assert sorted(rows_kept(small, model)) == list(range(56, 64))
    torch.testing.assert_close(small(inputs), model(inputs), rtol=1e-3, atol=1e-3)


def test_the_winner_and_any_other_widths_absorb_the_channels_that_they_lose():
    model, inputs = mlp(8, 32, 3), torch.randn(512, 8)
    with_copies(model[0], model[2])
    outputs = model(inputs).detach()
    data = TensorDataset(inputs, outputs + 0.1 * outputs.std() * torch.randn_like(outputs))
    assert error(run(model, data, {"space.offset": 0}, "50%"), model, inputs) < 0.05
    given = {"model": model, "data": (data, data), "loss": F.mse_loss, "quiet": True}
    with pytest.warns(UserWarning, match="150.0% of the budget"):
        result = cafenet.retrain("a", widths={"0": 24}, **given)
    (name,) = result["others"]
    assert result.model[0].out_features == result.uniform.model[0].out_features == 24
    assert cafenet.load(result.export("other.safetensors"), model)[0].out_features == 24
    first = result.export("first.safetensors", network="winner")
    assert cafenet.load(first, model)[0].out_features == 16
    other = cafenet.load("a", model=model, network=name)
    assert other[0].out_features == 24
    assert error(other, model, inputs) < 0.05


def test_only_the_widest_is_trained_and_the_commands_give_what_run_gives(
    cli, stripes, tmp_path, monkeypatch
):
    subnet, is_widest = cafenet.Supernet.subnet, []

    def noted(net, widths, *arguments):
        if net.training and widths != net.uniform(0.5):
            is_widest.append(widths == net.widest)
        return subnet(net, widths, *arguments)

    monkeypatch.setattr(cafenet.Supernet, "subnet", noted)
    options = (TINY, "--data", stripes, *BY_IMPORTANCE, "--set=retrain.inherit=true")
    assert cli("run", *options, "--out", "once").status == 0
    assert is_widest[:6] == [True] * 6
    assert cli("train", *options, "--out", "steps").status == 0
    for command in ("search", "retrain"):
        assert cli(command, "steps", "--set=device=cpu").status == 0
    assert outcome_of(tmp_path / "steps") == outcome_of(tmp_path / "once")


def test_candidates_are_scored_only_on_request(cli, stripes):
    def scored(name):
        return {tuple(line["widths"].values()) for line in RunFolder(name).lines(CANDIDATES)}

    options = (TINY, "--data", stripes, *BY_IMPORTANCE, "--set=search.stages=1")
    for out, asked in (("cut", ()), ("random", (BY_SCORE, "--set=search.strategy=random"))):
        assert cli("train", *options, "--out", out).status == cli("search", out, *asked).status == 0
    assert len(scored("cut")) == 1
    assert scored("cut") < scored("random")
    further = ("--budget=30%", "--set=search.population=3")
    assert cli("search", "cut", *further).refuses("search.population would go unused")
    assert (
        cli("search", "cut", *further, BY_SCORE).status
        == cli("search", "cut", "--front").status
        == 0
    )
    assert len(scored("cut/searches/flops-30pct")) > 1


@pytest.mark.parametrize(
    "setting", ["search.generations=9", "search.strategy=greedy", "supernet.pattern=random"]
)
def test_a_setting_that_a_bundled_recipe_would_ignore_is_refused(setting, cli):
    outcome = cli("run", "cifar10-prune", f"--set={setting}")
    assert outcome.refuses(setting.partition("=")[0], "search.rank_by=score")


def test_the_bundled_recipe_still_serves_a_cell_search():
    request = Request({}, "cells", defaults=cell_search.DEFAULTS).with_recipe("cifar10-prune")
    assert request.recipe().search.strategy == "controller"


def test_the_users_own_settings_are_refused_where_one_would_be_ignored(cli, run_copy, stripes):
    assert cli("search", run_copy, BY_IMPORTANCE[1], "--budget=30%").refuses("supernet.whole=true")
    options = (TINY, "--data", stripes, *BY_IMPORTANCE)
    assert cli("run", *options, "--set=search.strategy=greedy").refuses("search.rank_by=score")
    assert cli("run", *options, "--set=supernet.sandwich=true").refuses("supernet.whole=false")


def test_a_run_continues_where_the_importance_comes_out_otherwise(cli, stripes, monkeypatch):
    options = (TINY, "--data", stripes, *BY_IMPORTANCE, "--set=retrain.inherit=true")
    assert cli("train", *options, "--out", "a").status == cli("search", "a").status == 0
    backwards = property(lambda importance: [each.order[::-1] for each in importance.ranked])
    monkeypatch.setattr(Importance, "orders", backwards)
    assert cli("retrain", "a").status == 0


def test_a_frozen_norm_keeps_its_statistics():
    model, inputs = mlp(8, 32, 3).insert(0, nn.BatchNorm1d(8)), 3 + torch.randn(64, 8)
    model[0].requires_grad_(False)
    small = run(model, TensorDataset(inputs, inputs[:, :3]), {"space.offset": 0}, "60%")
    assert not small[0].running_mean.any()


def test_a_uniform_finalist_may_be_wider_than_the_last_supernet(cli, stripes, monkeypatch):
    winner = Search.winner

    def first_narrow(search, title, starts, is_final):
        found, uniform = winner(search, title, starts, is_final), starts[0]
        group = search._space.groups[-1]
        if is_final:
            assert group.max_width < uniform[group.name]
            return found | {"widths": uniform}
        return found | {"widths": uniform | {group.name: group.legal_widths()[0]}}

    monkeypatch.setattr(Search, "winner", first_narrow)
    options = (TINY, "--data", stripes, *BY_IMPORTANCE, "--out", "a")
    assert cli("train", *options).status == cli("search", "a").status == 0
    first, last = (each["widths"] for each in RunFolder("a").stages())
    assert first != last
