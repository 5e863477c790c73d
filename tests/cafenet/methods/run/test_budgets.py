"""Budgets by name. A made-up clock stands in for the machine, so that no test depends on time."""

import csv
import json

import pytest

import cafenet
import cafenet.engine.latency
from cafenet.runs.folder import CANDIDATES, METRICS, RunFolder
from tests.cafenet.methods.run.test_importance import BY_IMPORTANCE
from tests.support import TINY, file_contents, read_json


@pytest.fixture
def clock(monkeypatch):
    """A network takes its parameters' time plus an overhead. `penalty` slows all but the base."""

    class Clock:
        penalty = 1.0

        def milliseconds(self, network):
            return 0.5 + 1e-4 * sum(parameter.numel() for parameter in network.parameters())

        def time_in_turn(self, networks, target, seconds):
            base, other = map(self.milliseconds, networks)
            return base, other * self.penalty

    made_up = Clock()
    monkeypatch.setattr(cafenet.engine.latency, "prepare", lambda network, *_: network)
    monkeypatch.setattr(cafenet.engine.latency, "time_in_turn", made_up.time_in_turn)
    return made_up


@pytest.fixture
def profile(cli, clock, stripes, tmp_path):
    assert cli("profile", TINY, "--data", stripes, "--set", "latency.samples=40").status == 0
    return tmp_path / "latency.json"


def test_two_limits_are_both_met_and_shrink_by_stages(stripes):
    result = cafenet.run(TINY, data=stripes, budget="flops=50%,params=30%", out="a", quiet=True)
    base, budget = result["base"], result["budget"]
    assert budget == {"flops": base["flops"] // 2, "params": int(base["params"] * 0.3)}
    assert result["stages"][0]["budget"]["params"] == pytest.approx(0.65 * base["params"], abs=2)
    for role in ("searched", "uniform"):
        assert 0.9 < max(result[role][name] / budget[name] for name in budget) <= 1


def test_bins_follow_the_quantity_that_is_limited(stripes):
    def bins(budget):
        settings = {"search.stages": 1, "supernet.epochs": 1, "retrain.epochs": 1, "space.align": 1}
        result = cafenet.run(
            TINY, data=stripes, budget=budget, out=budget, settings=settings, quiet=True
        )
        return list(result["stages"][0]["bins"].values())

    # The last layers see one pixel: beside the others, they cost few FLOPs but many parameters.
    assert bins("params=50%")[-2] < bins("flops=50%")[-2]


@pytest.mark.parametrize(("penalty", "settings"), [(1.0, ()), (1.2, ()), (1.2, BY_IMPORTANCE)])
def test_a_latency_is_met_when_timed_also_where_the_profile_is_too_hopeful(
    cli, clock, profile, stripes, penalty, settings
):
    clock.penalty = penalty
    options = ("--budget=latency=60%", "--profile", profile, *settings)
    assert cli("run", TINY, "--data", stripes, *options, "--out", "a").status == 0
    limit = read_json("a/result.json")["budget"]["latency"]
    assert limit == pytest.approx(0.6 * clock.milliseconds(cafenet.create_model("vgg11@0.0625", 3)))
    assert 0.85 * limit < clock.milliseconds(cafenet.load("a")) * penalty <= limit


def test_a_latency_that_no_timing_meets_is_not_missed_in_silence(cli, clock, profile, stripes):
    clock.penalty = 100
    outcome = cli("run", TINY, "--data", stripes, "--budget", "latency=2ms", "--profile", profile)
    assert outcome.status == 2
    assert "No candidate meets 2 ms" in outcome.err


def test_another_machines_profile_is_trusted_and_kept_in_the_run(cli, clock, profile, stripes):
    profile.write_text(json.dumps(read_json(profile) | {"machine": "elsewhere"}), encoding="utf-16")
    clock.penalty = 100
    assert (
        cli(
            "train", TINY, "--data", stripes, "--budget", "2ms", "--profile", profile, "--out", "a"
        ).status
        == 0
    )
    profile.unlink()
    assert "latency is predicted" in cli("search", "a").err
    assert 1.9 <= RunFolder("a").stages()[-1]["latency"] <= 2
    assert "latency" in cli("search", "a", "--front").out
    assert "The limit of 2 ms is for another machine" in cli("retrain", "a").out


def test_a_profile_brings_its_target_and_refuses_a_default_that_is_asked_for(cli, profile, stripes):
    content = read_json(profile)
    profile.write_text(json.dumps(content | {"target": content["target"] | {"batch_size": 4}}))
    command = ("train", TINY, "--data", stripes, "--budget=2ms", "--profile", profile, "--out=a")
    assert cli(*command, "--set=latency.batch_size=1").refuses("at batch size 4")
    assert cli(*command).status == 0
    assert cli("search", "a", "--set=latency.batch_size=1").refuses("at batch size 4")
    assert cli("search", "a", "--budget=3ms", "--profile", profile).status == 0


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--model=resnet20", "other width groups"),
        ("--set=images.size=16", "inputs of shape [3, 8, 8]"),
        ("--set=space.widen=2", "space.widen"),
        ("--budget=latency=0.1ms", "below the narrowest"),
        ("--set=latency.batch_size=32", "at batch size 1"),
        ("--budget=50%", "would go unused"),
        ("--budget=params=5", "ambiguous"),
        ("--budget=latency=90%,params=0.01%", "parameters is below the narrowest"),
    ],
)
def test_a_profile_or_limit_that_does_not_fit_is_refused(cli, profile, stripes, option, cause):
    assert cli(
        "run", TINY, "--data", stripes, "--budget=latency=60%", "--profile", profile, option
    ).refuses(cause)


@pytest.mark.parametrize("runtime", ["pytorch", "onnxruntime"])
def test_both_runtimes_are_really_timed(cli, stripes, runtime):
    options = (
        "--runtime",
        runtime,
        "--batch-size",
        2,
        "--threads",
        1,
        "--set",
        "latency.samples=10",
    )
    assert cli("profile", TINY, "--data", stripes, *options).status == 0
    profile = read_json("latency.json")
    asked = {"runtime": runtime, "batch_size": 2, "threads": 1}
    assert profile["target"] == asked | {"device": "cpu", "precision": "fp32"}
    assert profile["base_ms"] > 0
    assert profile["terms"]


def test_another_budget_trains_no_supernet_and_keeps_the_first_result(cli, run_copy):
    first, stored = read_json(run_copy / "result.json"), file_contents(run_copy / "checkpoints")
    epochs = RunFolder(run_copy).lines(METRICS)
    assert "--network flops-30pct" in cli("search", run_copy, "--budget", "30%").out
    assert RunFolder(run_copy).lines(METRICS) == epochs
    assert "Searching" not in cli("search", run_copy, "--budget", "0.3").err
    assert cli("export", run_copy, "--network", "flops-30pct").refuses("retrain")
    assert cli("search", run_copy, "--budget=40%", "--set=search.stages=2").refuses("single stage")

    assert cli("retrain", run_copy).status == 0
    result = read_json(run_copy / "result.json")
    other = result["others"]["flops-30pct"]
    assert 0.95 <= other["searched"]["flops"] / (0.3 * first["base"]["flops"]) <= 1
    assert (result["searched"], result["budget"]) == (first["searched"], first["budget"])
    assert stored.items() <= file_contents(run_copy / "checkpoints").items()
    for network, summary in (("searched", first), ("flops-30pct", other)):
        parameters = cafenet.load(run_copy, network=network).parameters()
        assert sum(parameter.numel() for parameter in parameters) == summary["searched"]["params"]


def test_any_point_of_the_front_can_be_retrained_and_exported(cli, run_copy):
    assert cli("search", run_copy, "--front", "--set", "search.population=12").status == 0
    with (run_copy / "front.csv").open() as file:
        points = list(csv.DictReader(file))
    assert list(points[0])[:3] == ["flops", "params", "score"]
    for column in ("flops", "score"):
        values = [float(point[column]) for point in points]
        assert len(values) > 1
        assert values == sorted(set(values))
    tried = [line["flops"] for line in RunFolder(run_copy).lines(f"searches/front/{CANDIDATES}")]
    assert max(tried) > 10 * min(tried)
    assert "Score against cost" in (run_copy / "report.html").read_text()

    first = (run_copy / "front.csv").read_text()
    assert "front_2-1" in cli("search", run_copy, "--front", "--budget=30%").out
    assert (run_copy / "searches/front/front.csv").read_text() == first
    assert "front_2-1" in (run_copy / "front.csv").read_text()

    name = points[-1]["network"]
    assert cli("retrain", run_copy, "--network", name).status == 0
    assert cli("export", run_copy, "--network", name, "--out", "point.safetensors").status == 0
    parameters = cafenet.load("point.safetensors").parameters()
    assert sum(parameter.numel() for parameter in parameters) == int(points[-1]["params"])
