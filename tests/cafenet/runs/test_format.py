"""`format_1/` was written by format 1's code. It never changes, and every release must open it."""

import json
import shutil

import pytest
import torch

import cafenet
import supernet.network
from tests.support import ROOT, read_json, stripe_images

STORED = ROOT / "tests" / "format_1"


@pytest.fixture
def old_run(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "old")


def test_its_network_loads_without_tracing_and_computes_what_it_did(old_run, monkeypatch):
    monkeypatch.delattr(supernet.network, "trace_model")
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
    assert read_json(old_run / "result.json")["searched"] == stored["searched"]


def test_a_setting_that_it_predates_counts_as_the_default(cli, old_run, stripes):
    assert "bins" not in read_json(old_run / "run.json")["recipe"]["search"]
    assert cli("search", old_run, "--data", stripes, "--set=search.bins=equal").refuses(
        "search.bins (there: sensitive; here: equal)"
    )
    assert list(cafenet.search(old_run, data=stripes, budget="30%", quiet=True)) == ["flops-30pct"]


@pytest.mark.parametrize("name", ["run.json", "result.json"])
def test_a_newer_format_is_refused(cli, old_run, name):
    (old_run / name).write_text(json.dumps(read_json(old_run / name) | {"format": 99}))
    assert cli("report", old_run).refuses("format 99", "newer")
    with pytest.raises(cafenet.InputError, match="format 99"):
        cafenet.load(old_run)
