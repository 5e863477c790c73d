"""The folders in `format_1/shrink/` never change either. `outputs.json` is of undisturbed runs."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import cafenet
from cafenet.engine.trainer import Trainer
from cafenet.runs.folder import RunFolder
from tests.support import ROOT, batches_of, read_json, stripe_images

STORED = ROOT / "tests" / "format_1" / "shrink"
ORIGINAL = STORED / "original.safetensors"
MODEL = "resnet20@0.25"


def original():
    model = cafenet.create_model(MODEL, 3)
    model.load_state_dict(load_file(ORIGINAL))
    return model


def save_with_two_classes(path):
    """The command then fits a new classifier."""
    weights = load_file(ORIGINAL)
    save_file(weights | {key: weights[key][:2] for key in weights if "classifier" in key}, path)


def images_and_labels(count):
    pixels, labels = map(torch.tensor, stripe_images(count))
    return pixels.permute(0, 3, 1, 2).contiguous() / 255, labels


def shrink(out, **options):
    batches = batches_of(*images_and_labels(96), size=24)
    options |= {"budget": "30%", "out": out, "quiet": True}
    return cafenet.shrink(original(), train=batches, val=batches, **options)


def assert_stored_outputs(model, name, tolerance):
    expected = torch.tensor(read_json(STORED / "outputs.json")[name])
    torch.testing.assert_close(model(images_and_labels(3)[0]), expected, rtol=0, atol=tolerance)


def test_a_finished_one_loads_and_every_command_opens_it(cli, stripes):
    old = shutil.copytree(STORED / "finished", "old")
    stored = read_json("old/result.json")["searched"]
    assert 0 in stored["widths"].values(), "It has lost a block."
    for model in (None, cafenet.create_model(MODEL, 3)):
        assert_stored_outputs(cafenet.load(old, model=model), "finished", 1e-4)
    assert f"{stored['test_accuracy']:.2f}%" in cli("evaluate", old, "--data", stripes).out
    assert cli("export", old, "--format", "safetensors").status == 0
    assert cli("report", old).status == 0
    save_with_two_classes("two.safetensors")
    command = ("shrink", "--model", MODEL, "--weights=two.safetensors", "--budget=30%")
    outcome = cli(*command, "--data", stripes, "--out", old)
    assert outcome.status == 0
    assert "is finished" in outcome.err


@pytest.mark.parametrize(("name", "steps_before"), [("time-limited", 4), ("within-a-drop", 0)])
def test_an_interrupted_one_goes_on_to_the_undisturbed_result(name, steps_before, monkeypatch):
    old, steps, take_step = shutil.copytree(STORED / name, "old"), [], Trainer.take_step
    stages = RunFolder(old).stages()

    def noted(trainer, *arguments):
        steps.append(trainer.steps_done)
        return take_step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "take_step", noted)
    result = shrink(old)
    assert steps[0] == steps_before
    assert RunFolder(old).stages()[: len(stages)] == stages != []
    # After max_drop's last training, 0.1 gave its model in train mode, and these outputs of it.
    assert_stored_outputs(result.model.train(name == "within-a-drop"), name, 0.01)
