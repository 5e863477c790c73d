"""A folder continues with the settings that it stored, whatever the defaults have become."""

import shutil
from pathlib import Path

from cafenet.recipes.reading import BUNDLED
from cafenet.recipes.schema import keys_of
from cafenet.runs.migration import completed
from tests.support import ROOT, TINY, read_json

STORED = ROOT / "tests" / "format_1"


def test_every_setting_has_a_frozen_value_for_runs_that_predate_it():
    assert {*completed({}), "capture"} == set(keys_of("run"))


def test_a_released_command_continues_after_the_defaults_changed(cli, stripes, monkeypatch):
    changed = {"retrain.lr": 0.5, "search.bins": "equal", "augment.flip": False}
    monkeypatch.setattr("cafenet.tasks.images.settings._defaults", lambda *_: changed)
    old = shutil.copytree(STORED / "run", "old")
    stored = read_json("old/result.json")
    Path("old/result.json").unlink()
    command = ("run", STORED / "recipe.toml", "--data", stripes, "--out", old)
    assert cli(*command, "--set=retrain.lr=0.5").refuses("retrain.lr (there: 0.1; here: 0.5)")
    assert cli(*command).status == 0
    assert read_json("old/result.json")["searched"] == stored["searched"] | {
        "input_shape": [3, 8, 8]
    }


def test_a_changed_bundled_recipe_continues_and_another_is_refused(cli, stripes, monkeypatch):
    monkeypatch.setitem(BUNDLED, "digits", Path(shutil.copy(BUNDLED["digits"], "digits.toml")))
    options = ("--model=vgg11@0.0625", "--data", stripes, "--budget=50%", "--out", "a")
    assert cli("train", "digits", *options).status == 0
    begun = read_json("a/run.json")
    Path("digits.toml").write_text("supernet.epochs = 9")
    assert cli("train", "digits", *options).status == 0
    assert read_json("a/run.json")["recipe"] == begun["recipe"]
    assert cli("train", "cifar10-resnet20", *options).refuses("differs")


def test_the_device_is_chosen_anew_and_a_new_optimizer_gets_its_own_rate(cli, stripes):
    assert cli("train", TINY, "--data", stripes, "--out", "a").status == 0
    Path("a/run.json").write_text(Path("a/run.json").read_text().replace('"cpu"', '"cuda:99"'))
    assert cli("train", "--out", "a", "--set=retrain.optimizer=adamw").status == 0
    assert read_json("a/run.json")["recipe"]["retrain"]["lr"] == 1e-3
