"""Several sizes from one descent."""

from pathlib import Path

import pytest
import torch

import cafenet
from cafenet.engine.trainer import Trainer
from cafenet.methods.pruning import Pruning
from tests.support import Killed, blobs, kill_at, mlp, read_json, shrink

TRAIN, BUDGETS = blobs(256), ["25%", 0.5, "10%"]


def model():
    torch.manual_seed(0)
    return mlp(8, 64, 64, 3)


def test_each_size_meets_its_budget_and_is_cut_from_the_one_before():
    still = {"shrink.refit_passes": 0}
    result = shrink(model(), TRAIN, budget=BUDGETS, epochs=0, settings=still)
    shares = [size.flops / result.original.flops for size in result.sizes]
    assert 0.5 >= shares[0] > 0.25 >= shares[1] > 0.1 >= shares[2]
    assert result.small is result.sizes[-1]
    assert result.model is result.small.model
    rows = [set(map(tuple, size.model[0].weight.tolist())) for size in result.sizes]
    assert rows[0] >= rows[1] >= rows[2]
    for size in result.sizes:
        assert size.metric == cafenet.evaluate(size.export("a.safetensors"), TRAIN, model=model())
    assert [line.split()[0] for line in repr(result).splitlines()[1:5]] == [
        "original",
        "0.5",
        "25%",
        "10%",
    ]


@pytest.mark.parametrize(("epochs", "steps"), [(5, [8, 16, 16]), (1, [3, 3, 3])])
def test_the_sizes_share_the_epochs(epochs, steps, monkeypatch):
    trainers, take_step = [], Trainer.take_step
    monkeypatch.setattr(
        Trainer, "take_step", lambda own, *rest: (trainers.append(own), take_step(own, *rest))[1]
    )
    shrink(model(), TRAIN, budget=BUDGETS, epochs=epochs)
    assert [trainers.count(each) for each in dict.fromkeys(trainers)] == steps


def test_a_killed_descent_goes_on_and_every_size_is_stored(monkeypatch, cli):
    options = {"budget": BUDGETS, "epochs": 6, "baseline": True}
    whole, steps = shrink(model(), TRAIN, **options), kill_at(27, monkeypatch)
    with pytest.raises(Killed):
        shrink(model(), TRAIN, out="a", **options)
    resumed, again = (shrink(model(), TRAIN, out="a", **options) for _ in range(2))
    assert steps[27] == 8, "In the second epoch of the second size."
    assert len(steps) == 2 * 6 * len(TRAIN) + 3
    for index, name in enumerate(["0.5", "25%", "10%"]):
        wanted = whole.sizes[index].model.state_dict()
        stored = cafenet.load("a", model=model(), network=name)
        for own in (resumed.sizes[index].model, again.sizes[index].model, stored):
            torch.testing.assert_close(own.state_dict(), wanted)
    assert len(read_json("a/stages.json")["stages"]) == 3
    assert cafenet.load("a", model=model(), network="25%-uniform")[0].out_features < 64
    assert "25%, with a budget" in Path("a/report.html").read_text(encoding="utf-8")


def test_a_size_goes_on_though_the_one_before_comes_out_otherwise(monkeypatch):
    options, measure = {"budget": ["50%", "25%"], "epochs": 4, "out": "a"}, Pruning.measure
    steps = kill_at(27, monkeypatch)
    with pytest.raises(Killed):
        shrink(model(), TRAIN, **options)
    Path("a/checkpoints/shrink to 50%.safetensors").unlink()

    def backwards(method, net, stage):
        measure(method, net, stage)
        net.width.reorder([order[::-1].copy() for order in net.width.layout.orders])

    monkeypatch.setattr(Pruning, "measure", backwards)
    shrink(model(), TRAIN, **options)
    assert steps[27:] == [*range(16), *range(8, 16)]


@pytest.mark.parametrize("budget", ["25%", 1200])
def test_one_budget_gives_one_size_which_goes_by_its_name(budget):
    result = shrink(model(), TRAIN, budget=[budget], epochs=0, out="a")
    assert result.sizes == [result.small]
    assert cafenet.load("a", model=model(), network=str(budget))[0].out_features < 64


def test_the_command_takes_budget_several_times(cli, finished):
    outcome = cli(
        "shrink", "--model", finished, "--budget=70%", "--budget=50%", "--epochs=0", "--out=a"
    )
    assert outcome.status == 0
    assert "\n70% " in outcome.out
    assert cli("evaluate", "a", "--network=70%").status == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": ["50%", 0.5]}, "are the same"),
        ({"budget": ["50%", "params=25%"]}, "cannot be ordered"),
        ({"budget": ["flops=50%,params=20%", "flops=30%,params=40%"]}, "lies within the other"),
        ({"budget": ["50%", "0.01%"]}, "below the narrowest"),
        ({"budget": ["50%", "half"]}, "Cannot read the budget 'half'"),
        ({"budget": []}, "budget"),
        ({"budget": BUDGETS, "max_drop": 1}, "one budget at most"),
    ],
    ids=str,
)
def test_budgets_that_make_no_descent_are_refused(options, cause):
    with pytest.raises(cafenet.InputError, match=cause):
        shrink(model(), TRAIN, out="a", **options)
    assert not Path("a").exists()


def test_any_lost_network_is_made_again_and_the_baseline_stays():
    first = shrink(model(), TRAIN, budget=["50%", "25%"], epochs=0, baseline=True, out="a")
    Path("a/networks/50%-uniform.safetensors").unlink()
    again = shrink(model(), TRAIN, budget=None, epochs=None, out="a")
    assert again.uniform.widths == first.uniform.widths
    assert Path("a/networks/50%-uniform.safetensors").exists()
