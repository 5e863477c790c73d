import math
from functools import partial

import numpy as np
import pytest
import torch

import cafenet
from cafenet.methods.scoring import Score, Scorer
from cafenet.recipes.reading import flatten, nested, validate
from cafenet.runs.folder import CANDIDATES, METRICS, RunFolder
from cafenet.runs.migration import migrated_manifest
from experiments.kills import outcome_of
from flops.constraints import Constraints
from tests.reference_flops import fvcore_flops
from tests.support import TINY, chain, file_contents, read_json, stripe_images, write_stripes


def test_the_default_command_learns_the_digits(cli, tmp_path):
    outcome = cli("run")
    result = read_json(tmp_path / "runs" / "digits" / "result.json")
    assert outcome.status == 0
    assert result["searched"]["test_accuracy"] >= 95
    assert all(role in outcome.out for role in ("original", "uniform", "small"))
    assert "\x1b" not in outcome.out + outcome.err
    budgets = [stage["budget"]["flops"] for stage in result["stages"]]
    assert budgets[0] - budgets[1] == pytest.approx(budgets[1] - budgets[2], abs=1)
    bins = [sum(stage["bins"].values()) for stage in result["stages"]]
    assert bins[0] > bins[1] > bins[2]


@pytest.mark.parametrize("role", ["searched", "uniform"])
def test_the_result_describes_the_network_that_loads(finished, role):
    result, network = read_json(finished / "result.json"), cafenet.load(finished, network=role)
    pixels, labels = stripe_images(30, seed=1)
    inputs = (pixels / 255 - result["input"]["mean"]) / result["input"]["std"]
    images = torch.tensor(inputs, dtype=torch.float32).permute(0, 3, 1, 2)
    accuracy = 100 * (network(images).argmax(1).numpy() == labels).mean()
    assert not network.training
    assert result[role]["test_accuracy"] == pytest.approx(accuracy, abs=1e-3)
    assert result[role]["flops"] == fvcore_flops(network, images)
    assert result[role]["params"] == sum(parameter.numel() for parameter in network.parameters())
    assert result[role]["flops"] <= result["budget"]["flops"] == result["base"]["flops"] // 2


def test_every_finalist_uses_its_stages_budget(finished):
    stages = read_json(finished / "result.json")["stages"]
    candidates = [each for each in RunFolder(finished).lines(CANDIDATES) if not each["screening"]]
    assert {candidate["stage"] for candidate in candidates} == {1, 2}
    for candidate in candidates:
        assert 0.95 <= candidate["flops"] / stages[candidate["stage"] - 1]["budget"]["flops"] <= 1


def test_a_later_stage_stays_above_half_of_its_centre():
    net = cafenet.Supernet(chain(3, 64, 64), torch.zeros(1, 3, 4, 4), bin_size=8)
    limits = Constraints(net.cost_models).within({"flops": net.flops(net.uniform(0.75))})
    assert net.space().centre(limits) == (48, 48)
    assert [group.legal_widths()[0] for group in net.space().near(limits).groups] == [24, 24]


@pytest.mark.parametrize("name", ["resnet20", "vgg11@0.5"])
@pytest.mark.parametrize("share", [0.26, 0.5, 0.8])
def test_the_uniform_baseline_is_even_and_matches_the_flops(name, share):
    net = cafenet.Supernet(cafenet.create_model(name), torch.zeros(1, 3, 32, 32))
    flops = int(net.flops(net.uniform(1.0)) * share)
    baseline = net.widths_for(flops)
    assert 0.98 * flops <= net.flops(baseline) <= flops
    for group in net.groups:
        assert abs(baseline[group.name] - group.width * share**0.5) <= max(
            2 * group.step, 0.1 * group.width
        )


def test_test_images_change_no_width_and_no_weight(finished, tmp_path):
    noise = np.random.default_rng(5).integers(0, 256, (30, 8, 8, 3), np.uint8)
    data = write_stripes(tmp_path / "noise.npz", x_test=noise)
    cafenet.run(TINY, data=data, out="noisy", quiet=True)
    assert outcome_of(tmp_path / "noisy") == outcome_of(finished)


def test_another_seed_gives_another_result(finished, stripes, tmp_path):
    cafenet.run(TINY, data=stripes, out="other", seed=1, quiet=True)
    assert outcome_of(tmp_path / "other") != outcome_of(finished)


def test_the_three_commands_give_what_run_gives(cli, finished, stripes, tmp_path):
    assert cli("train", TINY, "--data", stripes, "--out", "steps").status == 0
    assert {line["phase"] for line in RunFolder("steps").lines(METRICS)} == {"supernet-1"}
    assert cli("retrain", "steps").refuses("cafenet search")
    (tmp_path / "steps").rename("moved")
    for command in ("search", "retrain"):
        assert cli(command, "moved", "--set=device=cpu").status == 0
    assert outcome_of(tmp_path / "moved") == outcome_of(finished)


def test_a_finished_run_is_not_repeated(run_copy, stripes):
    before = file_contents(run_copy)
    assert cafenet.run(TINY, data=stripes, out=run_copy) == read_json(run_copy / "result.json")
    assert file_contents(run_copy) == before


def test_the_other_choices_run_and_seeds_show_their_spread(stripes, tmp_path):
    settings = {
        "search": {
            "strategy": "random",
            "scorer": "exhaustive",
            "metric": "accuracy",
            "bin_schedule": "geometric",
        },
        "retrain": {
            "seeds": 2,
            "base": True,
            "epochs": 1,
            "optimizer": "muon",
            "small_images": 0.5,
        },
        "supernet.budget_share": 0.5,
        "space.offset": 0,
        "augment.cutout": 2,
        "precision": "bf16",
        "tensorboard": True,
    }
    result = cafenet.run(TINY, data=stripes, out="a", settings=settings, quiet=True)
    assert [len(result[role]["seeds"]) for role in ("base", "uniform", "searched")] == [2, 2, 2]
    assert all(0 <= line["score"] <= 100 for line in RunFolder("a").lines(CANDIDATES))
    assert list((tmp_path / "a" / "tensorboard").glob("events.*"))


def test_greedy_slimming_over_equal_bins_ends_within_the_budget(cli, stripes):
    options = ["search.strategy=greedy", "search.bins=equal", "supernet.sandwich=true"]
    options += ["budget=85%", "search.stages=1", "search.last_bin_size=1", "space.align=1"]
    cli("train", TINY, "--data", stripes, "--out", "a", *(f"--set={each}" for each in options))
    winner = cafenet.search("a", quiet=True)["winner"]
    assert list(winner["bins"].values()) == [1, 2, 4, 4, 8, 8, 8, 8]
    assert 0.95 <= winner["flops"] / winner["budget"]["flops"] <= 1
    assert cli("search", "a", "--front").refuses("no front")


def test_a_compiled_retraining_gives_the_same_weights(finished, stripes, tmp_path, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    cafenet.run(TINY, data=stripes, out="a", settings={"retrain.compile": True}, quiet=True)
    assert len(graphs) == 2
    assert outcome_of(tmp_path / "a") == outcome_of(finished)


def test_the_trained_finalist_with_the_best_score_wins_and_uniform_is_one(stripes):
    settings = {"search.stages": 1, "search.trained_finalists": 2, "retrain.epochs": 1}
    result = cafenet.run(TINY, data=stripes, out="a", settings=settings, quiet=True)
    finalists = result["stages"][0]["finalists"]
    net = cafenet.Supernet(cafenet.create_model("vgg11@0.0625", 3), torch.zeros(1, 3, 8, 8))
    assert finalists[2]["widths"] == net.widths_for(result["budget"]["flops"])
    assert len({each["score"] for each in finalists}) == 3
    assert result["searched"]["widths"] == max(finalists, key=lambda each: each["score"])["widths"]


def test_the_law_widens_the_group_that_gains_beyond_where_its_score_levels_off(
    stripes, monkeypatch, tmp_path
):
    def score(self, widths, *_, **__):
        return Score(math.log2(min(list(widths.values())[4], 24)), 0)

    monkeypatch.setattr(Scorer, "score", score)
    settings = {"search.stages": 1, "search.population": 30}
    settings |= {"search.finalists": 1, "supernet.epochs": 1, "retrain.epochs": 1}
    result = cafenet.run(TINY, data=stripes, out="a", settings=settings, quiet=True)
    (stage,), name = result["stages"], list(result.small.widths)[4]
    assert max(stage["slopes"], key=stage["slopes"].get) == name
    assert result.uniform.widths[name] <= 24 < result.small.widths[name]
    assert stage["predicted_gain"] > 0
    page = (tmp_path / "a" / "report.html").read_text()
    assert f"{stage['slopes'][name]:.3g}" in page
    assert f"<td>{result.small.metric - result.uniform.metric:+.3g}</td>" in page


@pytest.mark.parametrize(
    ("stored", "key", "value"),
    [
        ({"search.rank_by": "trend"}, "search.rank_by", "law"),
        ({"search.rank_by": "score", "search.width_prior": 2.0}, "search.rank_by", "law"),
        ({"supernet.step": "fastest"}, "supernet.step", "auto"),
    ],
)
def test_recipes_and_runs_of_the_first_release_get_todays_values(stored, key, value):
    manifest = {"format": 1, "identity": {"command": "run"}, "recipe": nested(stored)}
    assert flatten(migrated_manifest(manifest, False)["recipe"])[key] == value
    assert flatten(validate(stored).model_dump())[key] == value


def test_an_efficientnet_is_searched_at_its_own_flops_from_a_wider_supernet(cli, stripes):
    options = ["model=efficientnet_b0@depth=0.25,width=0.25", "budget=100%", "space.widen=1.5"]
    options += ["search.stages=1", "supernet.epochs=1", "search.generations=1"]
    cli("train", TINY, "--data", stripes, "--out", "a", *(f"--set={each}" for each in options))
    winner, base = cafenet.search("a", quiet=True)["winner"], RunFolder("a").manifest()["base"]
    assert 0.95 <= winner["flops"] / base["flops"] <= 1
    tried = [line["widths"] for line in RunFolder("a").lines(CANDIDATES)]
    assert any(each[name] > width for each in tried for name, width in base["widths"].items())
    assert RunFolder("a").lines(METRICS)[0]["loss"] < 3
