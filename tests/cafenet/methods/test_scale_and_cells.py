import json

import pytest
import torch

import cafenet
import supernet.tracing.variables
from cafenet.methods.scaling import bases_grid
from cafenet.runs.folder import CANDIDATES, RunFolder
from cafenet.zoo.cells import NASNET_A, read_cells
from tests.support import TINY, read_json

BRIEFLY = [
    f"--set={each}"
    for each in ("search.stages=1", "search.generations=1", "supernet.epochs=1", "retrain.epochs=1")
]


def without_times(run):
    return [line | {"seconds": 0} for line in RunFolder(run).lines(CANDIDATES)]


def test_every_point_of_the_grid_about_doubles_the_flops():
    grid = bases_grid(0.05)
    assert all(min(bases) >= 1 for bases in grid)
    assert all(1.9 <= depth * (width * resolution) ** 2 <= 2.1 for depth, width, resolution in grid)
    assert (1.25, 1.1, 1.15) in grid


def test_scale_trains_the_grid_once_and_finds_the_largest_member(cli, stripes):
    command = (
        "scale",
        TINY,
        "--model",
        "resnet20@0.25",
        "--data",
        stripes,
        "--out",
        "a",
        "--set",
        "search.scaling_step=0.4",
    )
    assert cli(*command, "--phi", "0,2").status == 0
    found, trials = read_json("a/scaling.json"), RunFolder("a").lines(CANDIDATES)
    best = max(found["grid"], key=lambda record: record["score"])
    assert len(trials) == 3
    assert list(found["bases"].values()) == best["bases"]
    assert 3 < found["family"][1]["flops"] / found["family"][0]["flops"] < 5.5

    assert cli(*command, "--budget", "300%").status == 0
    assert RunFolder("a").lines(CANDIDATES) == trials
    assert 2.2 < read_json("a/scaling.json")["largest"]["flops"] / found["family"][0]["flops"] <= 3
    assert cli(*command, "--budget", "300%", "--memory", "0.3MB").status == 0
    assert read_json("a/scaling.json")["largest"]["memory"] <= 300_000
    assert cli("export", "a").refuses("cafenet scale")
    assert cli("run", TINY, "--data", stripes, "--out", "a").refuses("cafenet scale")


def test_a_scaled_search_goes_straight_into_a_run(cli, finished, stripes, monkeypatch):
    assert (
        cli(
            "scale",
            TINY,
            "--model",
            finished,
            "--data",
            stripes,
            "--bases",
            "1.5,1.1,1.25",
            "--phi",
            "0,1",
            "--out",
            "a",
        ).status
        == 0
    )
    same, larger = read_json("a/scaling.json")["family"]
    assert same["flops"] == read_json(finished / "result.json")["searched"]["flops"]
    assert (
        cli(
            "run", TINY, "--model", larger["model"], "--data", stripes, "--out", "b", *BRIEFLY
        ).status
        == 0
    )
    result = read_json("b/result.json")
    assert (result["base"]["flops"], result["input"]["shape"]) == (larger["flops"], [3, 10, 10])
    monkeypatch.delattr(supernet.tracing.variables, "trace_model")
    assert cafenet.load("b")(torch.zeros(1, 3, 10, 10)).shape == (1, 3)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--bases=1.2,1.1", "three ratios"),
        ("--phi=one", "--phi takes numbers"),
        ("--memory=1,5GB", "--memory takes"),
        ("--budget=10 FLOPs", "No scaling"),
        ("--model=torchvision:resnet18", "zoo's models"),
        ("--model=resnet2", "Did you mean 'resnet20'"),
    ],
)
def test_scale_refuses_mistakes_before_training(cli, stripes, option, cause):
    assert cli("scale", TINY, "--data", stripes, option).refuses(cause)


def test_cells_resume_and_go_straight_into_a_run(cli, stripes, tmp_path):
    command = (
        "cells",
        TINY,
        "--model",
        "nasnet@n=1,p=48,drop_path=0.2",
        "--data",
        stripes,
        "--out",
        "a",
        "--set",
        "search.population=2",
    )
    assert cli(*command).status == 0
    whole, log = without_times("a"), tmp_path / "a" / CANDIDATES
    best = max(whole, key=lambda line: line["score"])
    assert len(whole) == 4
    assert best["model"].endswith(read_cells(tmp_path / "a" / "cells.json").code())
    assert "The cells" in (tmp_path / "a" / "report.html").read_text()
    log.write_bytes(log.read_bytes()[:-20])
    (tmp_path / "a" / "cells.json").write_text(json.dumps(NASNET_A.as_json()))
    assert cli(*command).status == 0
    assert without_times("a") == whole
    assert read_cells(tmp_path / "a" / "cells.json") == NASNET_A

    model = "a/cells.json@n=1,p=48,aux=true,drop_path=0.2"
    run = ("run", TINY, "--data", stripes, "--out", "b", "--set=search.strategy=controller")
    assert cli(*run, *BRIEFLY, "--model", model).status == 0
    assert cli(*run, *BRIEFLY, "--model", f"{model}5").refuses("differs in the model")
    (tmp_path / "a" / "cells.json").unlink()
    network = cafenet.load("b")
    assert network(torch.zeros(1, 3, 8, 8)).shape == (1, 3)
    assert network.progress > 0.5


def test_the_flops_exponent_lets_a_cheaper_network_win(stripes):
    settings = {
        "search.flops_exponent": -1,
        "search.stages": 1,
        "search.population": 8,
        "retrain.epochs": 1,
    }
    result = cafenet.run(TINY, data=stripes, out="a", settings=settings, quiet=True)
    lines = RunFolder("a").lines(CANDIDATES)
    last_round = [line for line in lines if line["batches"] == lines[-1]["batches"]]
    assert (
        result["searched"]["widths"]
        == max(last_round, key=lambda line: line["score"] / line["flops"])["widths"]
    )
    assert result["searched"]["flops"] < 0.9 * result["budget"]["flops"]


def test_scale_takes_a_budget_that_is_set_and_cells_refuses_one(cli, stripes):
    command = ("scale", TINY, "--model=resnet20@0.25", "--data", stripes, "--bases=1.2,1.1,1.15")
    assert cli(*command, "--set=budget=1%").refuses("is within flops of")
    assert cli("cells", "--set=budget=50%").refuses("takes no budget")


def test_a_phi_that_is_too_large_is_refused_before_the_grid_trains(cli, stripes):
    command = ("scale", TINY, "--model=resnet20@0.25", "--data", stripes, "--out=a")
    assert cli(*command, "--set=search.scaling_step=0.4", "--phi=12").refuses("--phi 12")
    assert not RunFolder("a").lines(CANDIDATES)


def test_an_image_size_wins_over_the_resolution_in_a_name(cli):
    command = ("inspect", "--model=vgg11@width=0.0625,resolution=48")
    assert "3x48x48" in cli(*command).out
    assert "3x40x40" in cli(*command, "--set=images.size=40").out


def test_a_run_with_frozen_layers_can_be_a_model(stripes):
    once = ("search.stages", "search.generations", "supernet.epochs", "retrain.epochs")
    settings = {"space.freeze": ["features.0"]} | dict.fromkeys(once, 1)
    result = cafenet.run(TINY, data=stripes, out="a", baseline=False, settings=settings)
    model = cafenet.create_model("a", num_classes=3)
    assert sum(each.numel() for each in model.parameters()) == result["searched"]["params"]
