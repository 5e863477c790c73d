"""`format_1/` was written by format 1's code. It never changes, and every release must open it."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import cafenet
import supernet.tracing.variables
from cafenet.hashing import digest
from cafenet.methods.pipeline import open_pipeline
from cafenet.methods.request import Request
from cafenet.runs.folder import CANDIDATES, METRICS, RunFolder
from cafenet.zoo.structure import model_structure
from tests.support import (
    ROOT,
    Encoder,
    load,
    read_json,
    stripe_images,
    stripe_sets,
    write_stripe_folder,
)

STORED = ROOT / "tests" / "format_1"


@pytest.fixture
def old_run(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "old")


@pytest.fixture
def latency_run(tmp_path):
    """Of a widened ResNet, on pictures that we split. Retraining `front-1` was interrupted."""
    write_stripe_folder(tmp_path / "pictures")
    return shutil.copytree(STORED / "latency-run", tmp_path / "old")


def test_its_network_loads_without_tracing_and_computes_what_it_did(old_run, monkeypatch):
    monkeypatch.delattr(supernet.tracing.variables, "trace_model")
    images = torch.tensor(stripe_images(3)[0]).permute(0, 3, 1, 2) / 255
    expected = torch.tensor(read_json(STORED / "logits.json"))
    torch.testing.assert_close(cafenet.load(old_run)(images), expected, rtol=1e-3, atol=1e-4)


def test_every_command_opens_it(cli, old_run, stripes):
    accuracy = read_json(old_run / "result.json")["searched"]["test_accuracy"]
    assert f"{accuracy:.2f}%" in cli("evaluate", old_run, "--data", stripes).out
    assert cli("export", old_run, "--format", "safetensors").status == 0
    assert cli("report", old_run).status == cli("inspect", old_run).status == 0


def test_its_further_search_can_be_retrained(cli, old_run, stripes):
    assert cli("retrain", old_run, "--data", stripes).status == 0
    stored = read_json(old_run / "searches" / "flops-30pct" / "flops-30pct.json")
    assert (
        read_json(old_run / "result.json")["others"]["flops-30pct"]["searched"]["widths"] == stored
    )


def test_it_continues_from_its_checkpoints(cli, old_run, stripes):
    stored = read_json(old_run / "result.json")
    (old_run / "result.json").unlink()
    outcome = cli("run", STORED / "recipe.toml", "--data", stripes, "--out", old_run)
    assert outcome.status == 0
    assert "Training" not in outcome.err
    assert read_json(old_run / "result.json")["searched"].items() >= stored["searched"].items()


def test_a_setting_that_it_predates_counts_as_the_default(cli, old_run, stripes):
    assert "bins" not in read_json(old_run / "run.json")["recipe"]["search"]
    assert cli("search", old_run, "--data", stripes, "--set=search.bins=equal").refuses(
        "search.bins (there: sensitive; here: equal)"
    )
    assert list(cafenet.search(old_run, data=stripes, budget="30%", quiet=True)) == ["flops-30pct"]


def test_one_that_chose_the_fastest_step_continues(cli, old_run, stripes):
    manifest = read_json(old_run / "run.json")
    manifest["recipe"]["supernet"]["step"] = "fastest"
    (old_run / "run.json").write_text(json.dumps(manifest))
    assert cli("search", old_run, "--data", stripes, "--set=supernet.step=fastest").status == 0


@pytest.mark.parametrize("name", ["run.json", "result.json"])
def test_a_newer_format_is_refused(cli, old_run, name):
    (old_run / name).write_text(json.dumps(read_json(old_run / name) | {"format": 99}))
    assert cli("report", old_run).refuses("format 99", "newer")
    with pytest.raises(cafenet.InputError, match="format 99"):
        cafenet.load(old_run)


def test_its_pictures_are_recognised_and_split_as_before(cli, latency_run):
    known = read_json(STORED / "known.json")
    assert load("pictures").test.indices.tolist() == known["test images"]
    accuracy = read_json(latency_run / "result.json")["searched"]["test_accuracy"]
    for stored in (latency_run, latency_run / "searched.safetensors"):
        assert f"{accuracy:.2f}% on 12 " in cli("evaluate", stored, "--data", "pictures").out


def test_an_interrupted_retraining_goes_on_from_its_optimiser(latency_run):
    before = RunFolder(latency_run).lines(METRICS)
    result = cafenet.retrain(latency_run, network="front-1", quiet=True)
    (seed,) = result["others"]["front-1"]["searched"]["seeds"]
    lines = [
        each for each in RunFolder(latency_run).lines(METRICS) if each["phase"] == seed["phase"]
    ]
    assert [line["epoch"] for line in lines] == [1, 2]
    assert lines[0] == before[-1]


def test_a_stored_pattern_keeps_its_bins(latency_run):
    (stage,) = RunFolder(latency_run).stages()
    with open_pipeline(Request({}), RunFolder(latency_run), quiet=True) as pipeline:
        assert {group.name: group.bin for group in pipeline.first_supernet().groups} == stage[
            "bins"
        ]


def test_its_profile_and_its_widths_file_serve_again(latency_run):
    profile = {"latency.profile": latency_run / "latency.json"}
    (found,) = cafenet.search(
        latency_run, budget="latency=100%", settings=profile, quiet=True
    ).values()
    assert found["latency"] <= read_json(latency_run / "latency.json")["base_ms"]
    stored = read_json(latency_run / "result.json")
    assert cafenet.retrain(latency_run, widths=latency_run / "widths.json", quiet=True) == stored


def test_its_scaling_and_its_cells_build_their_models(cli, tmp_path):
    for name in ("scale-run", "cells-run"):
        assert cli("report", shutil.copytree(STORED / name, tmp_path / name)).status == 0
    member = read_json("scale-run/scaling.json")["family"][-1]
    child = max(RunFolder("cells-run").lines(CANDIDATES), key=lambda line: line["score"])
    for name, stored in ((member["model"], member), ("cells-run", child)):
        model = cafenet.create_model(name, 3)
        assert sum(each.numel() for each in model.parameters()) == stored["params"]


def test_the_zoo_keeps_the_layers_that_runs_know_it_by():
    known = read_json(STORED / "known.json")["zoo"]
    with torch.device("meta"):
        now = {name: digest(*model_structure(name, cafenet.create_model(name))) for name in known}
    assert now == known


def test_its_inherited_weights_are_recognised_and_inherited_again(stripes, tmp_path):
    old = shutil.copytree(STORED / "inherited-run", tmp_path / "old")
    stored, before = read_json(old / "result.json"), cafenet.load(old).state_dict()
    (old / "result.json").unlink()
    (seed,) = stored["searched"]["seeds"]
    RunFolder(old).checkpoint_path(seed["phase"]).unlink()
    weights = STORED / "inherited-weights.safetensors"
    result = cafenet.run(
        STORED / "inherited.toml", data=stripes, weights=weights, out=old, quiet=True
    )
    assert result["stages"] == stored["stages"]
    torch.testing.assert_close(cafenet.load(old).state_dict(), before, rtol=0.02, atol=0.02)


def test_its_own_data_sets_are_recognised_by_their_contents(tmp_path):
    old = shutil.copytree(STORED / "own-data-run", tmp_path / "old")
    stored, (train, test) = read_json(old / "result.json"), stripe_sets()
    (old / "result.json").unlink()
    given = {"model": Encoder, "loss": F.cross_entropy, "out": old, "quiet": True}
    with pytest.raises(cafenet.InputError, match="the data"):
        cafenet.run(STORED / "own-data.toml", data=(train, test[::-1]), **given)
    result = cafenet.run(STORED / "own-data.toml", data=(train, test), **given)
    assert result["searched"].items() >= stored["searched"].items()
