import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cafenet
from cafenet.engine.trainer import Trainer
from tests.support import Killed, blobs, file_contents, kill_at, mlp, read_json, shrink


def model():
    torch.manual_seed(0)
    return mlp(8, 64, 64, 3).insert(1, nn.BatchNorm1d(64)).insert(2, nn.Dropout(0.2))


def loader():
    inputs, labels = map(torch.cat, zip(*blobs(), strict=True))
    return DataLoader(TensorDataset(inputs, labels), 16, shuffle=True)


class Counting(torch.optim.SGD):
    """Its state holds a plain number, on which its steps depend."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            count = self.state[parameter]["count"] = self.state[parameter].get("count", 0) + 1
            parameter.data -= parameter.grad / (10 + count)


@pytest.mark.parametrize("optimizer", [None, Counting])
def test_kills_between_and_at_the_cuts_change_nothing(optimizer, monkeypatch):
    # An epoch has 8 steps, and the cuts come at steps 0, 8, 16 and 24 of 40, or at 0, 6, 13, 20.
    settings = {"shrink.stages": 4, "shrink.cutting_share": 0.5 if optimizer else 0.6}
    options = {"epochs": 5, "optimizer": optimizer, "settings": settings, "baseline": True}
    whole, take_step = shrink(model(), loader(), out="whole", **options), Trainer.take_step
    moments, taken = [("shrink", 3), ("shrink", 9), ("shrink", 22), ("uniform", 35)], []

    def dying(trainer, *arguments):
        if moments and moments[0] == (trainer._name, trainer.steps_done):
            raise Killed(moments.pop(0))
        taken.append(trainer.steps_done)
        return take_step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "take_step", dying)
    while moments:
        with pytest.raises(Killed):
            shrink(model(), loader(), out="killed", **options)
    resumed = shrink(model(), loader(), out="killed", **options)
    assert len(taken) == 80 + 3 + 1 + 6 + 3
    for role in ("small", "uniform"):
        states = (getattr(each, role).model.state_dict() for each in (resumed, whole))
        torch.testing.assert_close(*states, rtol=0, atol=0)
    assert read_json("killed/stages.json") == read_json("whole/stages.json")


def test_a_kill_skips_no_stage_whose_budget_is_met_already(monkeypatch):
    small = mlp(8, 16, 3)
    options = {"epochs": 5, "settings": {"shrink.stages": 12, "shrink.cutting_share": 0.9}}
    whole = shrink(small, blobs(), out="whole", **options)
    kill_at(17, monkeypatch)
    with pytest.raises(Killed):
        shrink(small, blobs(), out="killed", **options)
    assert read_json("killed/stages.json")["stages"][-1]["flops"] == whole.small.flops
    resumed = shrink(small, blobs(), out="killed", **options)
    assert resumed["stages"] == whole["stages"]
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("epochs", [0, 2])
def test_a_finished_folder_is_read_back_loaded_and_reported(epochs, cli, tmp_path):
    first = shrink(model(), loader(), out="a", epochs=epochs, settings={"shrink.stages": 3})
    before, stored = file_contents("a"), read_json("a/result.json")
    again = shrink(model(), loader(), out="a", epochs=None)
    assert file_contents("a") == before
    assert str(again) == str(first)
    assert (stored["base"]["flops"], stored["searched"]["val_metric"]) == (
        first.original.flops,
        first.small.metric,
    )
    (tmp_path / "a" / "networks" / "searched.safetensors").unlink()
    rebuilt = shrink(model(), loader(), out="a", epochs=epochs)
    for network in (again.model, rebuilt.model, cafenet.load("a", model=model())):
        torch.testing.assert_close(network.state_dict(), first.model.state_dict())
    assert cli("report", "a").status == 0
    assert f"{first.small.metric:.2f}%" in (tmp_path / "a" / "report.html").read_text()
    assert cli("search", "a").refuses("cafenet.shrink")


CHANGES = {
    "budget": {"budget": "40%"},
    "epochs": {"epochs": 2},
    "the weights": {
        "model": mlp(8, 64, 64, 3).insert(1, nn.BatchNorm1d(64)).insert(2, nn.Dropout(0.2))
    },
    "the data": {"train": blobs(seed=1)},
    "the loss": {"loss": lambda outputs, labels: F.cross_entropy(3 * outputs, labels)},
    "the metric": {"metric": lambda outputs, labels: outputs.std()},
    "the optimizer": {"optimizer": torch.optim.Adam},
}


def test_another_run_in_the_same_folder_is_refused():
    usual = {"model": model(), "train": blobs(), "val": blobs(), "out": "a"}
    shrink(**usual)
    for cause, change in CHANGES.items():
        with pytest.raises(cafenet.InputError, match=cause):
            shrink(**usual | change)


@pytest.mark.parametrize(
    ("cause", "own"),
    [
        ("the metric", {"evaluate": lambda net, batches: net(blobs()[0][0]).std().item()}),
        (
            "the loss",
            {"batch_loss": lambda net, batch: 3 * F.cross_entropy(net(batch[0]), batch[1])},
        ),
    ],
)
def test_a_function_that_is_added_or_left_out_is_refused(cause, own):
    for out, first, second in (("added", {}, own), ("left out", own, {})):
        shrink(model(), blobs(), out=out, epochs=0, **first)
        with pytest.raises(cafenet.InputError, match=cause):
            shrink(model(), blobs(), out=out, epochs=0, **second)


def test_batches_that_no_seed_repeats_still_resume():
    class Noisy:
        own = torch.Generator()

        def __iter__(self):
            return ((x + torch.rand(1, generator=self.own), y) for x, y in blobs())

    first, again = (shrink(model(), Noisy(), blobs(), out="a") for _ in range(2))
    assert again.small.metric == first.small.metric
