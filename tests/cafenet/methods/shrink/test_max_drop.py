"""The answers are planted: in the model's weights, or in a metric that reads off its width."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torchmetrics import MeanSquaredError

from cafenet.engine.trainer import Trainer
from cafenet.errors import InputError
from cafenet.methods.pruning import Pruning
from tests.support import Killed, batches_of, blobs, kill_at, mlp, read_json, shrink

FINE = {"space.align": 1}


def within(max_drop, model, train, **options):
    usual = {"budget": None, "epochs": 0, "settings": FINE}
    return shrink(model, train, max_drop=max_drop, **usual | options)


def width_of(model, batches=None):
    return float(model[0].out_features)


@torch.no_grad()
def accuracy(model, batches):
    inputs, labels = map(torch.cat, zip(*batches, strict=True))
    return 100 * (model(inputs).argmax(1) == labels).double().mean().item()


def test_a_training_that_diverges_loses_no_good_model():
    def rash(parameters):
        return torch.optim.SGD(parameters, 1e30)

    with pytest.warns(UserWarning, match="last good model"):
        result = within(43, mlp(8, 64, 3), blobs(), evaluate=width_of, epochs=8, optimizer=rash)
    assert result.model[0].out_features in (21, 22)
    assert all(each.isfinite().all() for each in result.model.parameters())


def test_it_stops_where_the_dead_channels_run_out():
    model, inputs = mlp(8, 32, 4), torch.randn(256, 8)
    model[2].weight.data[:, torch.randperm(32)[:24]] = 0
    train = batches_of(inputs, model(inputs).detach())
    result = within(1e-6, model, train, loss=F.mse_loss)
    assert (result.model[0].out_features, result.stopped_by) == (8, "max_drop")
    assert "stopped at max_drop" in str(result)


@pytest.mark.parametrize(
    ("max_drop", "budget", "widths", "cause"),
    [
        (43, None, [21, 22], "max_drop"),
        (40, "25%", range(24, 28), "max_drop"),
        (40, "50%", [32], "budget"),
        (32, "50%", [32], "budget"),
        (64, None, [1], "narrowest"),
    ],
)
def test_it_stops_at_whichever_comes_first(max_drop, budget, widths, cause):
    result = within(max_drop, mlp(8, 64, 3), blobs(), budget=budget, evaluate=width_of)
    assert result.model[0].out_features in widths
    assert result.stopped_by == cause
    assert "It stopped " in str(result)
    points = [(point["flops"], point["metric"]) for point in result.curve]
    assert len(points) > 3
    assert points[0] == (64 * 11, 64)
    assert points == sorted(points, reverse=True)
    assert all(flops == 11 * metric for flops, metric in points)


@pytest.mark.parametrize("epochs", [0, 1])
def test_if_nothing_smaller_qualifies_the_original_comes_back(epochs):
    model, inputs = mlp(8, 64, 3), torch.randn(16, 8)
    with pytest.warns(UserWarning, match="No smaller model"):
        result = within(0.5, model, blobs(), evaluate=width_of, epochs=epochs, out="a")
    torch.testing.assert_close(result.model(inputs), model(inputs))
    assert (result.small.flops, result.small.metric) == (result.original.flops, 64)
    assert "so the result is the original" in str(result)


def test_a_metric_that_is_not_a_number_does_not_qualify():
    def broken_below_40(model, batches):
        return 1.0 if width_of(model) >= 40 else float("nan")

    result = within(5, mlp(8, 64, 3), blobs(), evaluate=broken_below_40, out="a")
    assert 40 <= result.model[0].out_features < 46


@pytest.mark.parametrize(
    ("metric", "sign"), [(MeanSquaredError(), 1), (F.mse_loss, 1), (-MeanSquaredError(), -1)]
)
def test_an_error_may_rise_by_max_drop_however_it_is_given(metric, sign):
    model, inputs = mlp(8, 32, 1), torch.randn(64, 8)
    train = batches_of(inputs, model(inputs).detach())
    result = within(1e-4, model, train, loss=F.mse_loss, metric=metric)
    error = F.mse_loss(result.model(inputs), model(inputs)).item()
    assert 0 < error <= 1e-4
    assert result.small.metric == pytest.approx(sign * error, rel=1e-3)
    assert "worse than the original" in repr(result)


def test_a_max_drop_that_limits_nothing_is_refused_and_a_missed_budget_gets_a_warning(trained):
    def share_right(outputs, labels):
        return (outputs.argmax(1) == labels).float().mean()

    with pytest.raises(InputError, match="max_drop=1 limits nothing"):
        within(1.0, trained, blobs(512), metric=share_right)
    with pytest.warns(UserWarning, match="of its limit on flops"):
        within(1.0, trained, blobs(512), budget="4%")


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    model = mlp(8, 64, 64, 3)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for inputs, labels in blobs(512) * 3:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model


TRAINING = {"epochs": 8, "settings": {"shrink.refit_passes": 0, "shrink.lr": 0.01}}


def test_training_goes_further_down_and_keeps_to_its_epochs(trained, monkeypatch):
    train, val, steps, take_step = blobs(512), blobs(256, seed=1), [], Trainer.take_step
    monkeypatch.setattr(Trainer, "take_step", lambda *all: steps.append(1) or take_step(*all))
    without = within(3, trained, train, val=val, **TRAINING | {"epochs": 0})
    assert not steps
    result = within(3, trained, train, val=val, **TRAINING)
    assert 0 < len(steps) <= 8 * len(train)
    assert result.small.flops < 0.6 * without.small.flops
    for each in (without, result):
        assert each.small.metric == pytest.approx(accuracy(each.model, val))
        assert each.small.metric >= accuracy(trained, val) - 3


def test_the_baseline_gets_the_cost_at_which_the_descent_stopped():
    result = within(40, mlp(8, 64, 64, 3), blobs(), evaluate=width_of, baseline=True)
    assert 0.9 * result.small.flops < result.uniform.flops <= result.small.flops


def test_a_killed_descent_goes_on_from_its_last_stage(trained, monkeypatch):
    def descent(out):
        return within(3, trained, blobs(512), out=out, budget="12%", **TRAINING)

    whole, search, begun = descent("whole"), Pruning.measure, []
    stages = read_json("whole/stages.json")["stages"]

    def dying_once(cutter, net, stage):
        begun.append(stage.number)
        if stage.number in (2, len(stages)) and begun.count(stage.number) == 1:
            raise KeyboardInterrupt
        return search(cutter, net, stage)

    monkeypatch.setattr(Pruning, "measure", dying_once)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            descent("killed")
    resumed = descent("killed")
    assert len(begun) == len(stages) + 2 > 8
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert (resumed.curve, resumed.stopped_by) == (whole.curve, whole.stopped_by)


@pytest.mark.parametrize(("max_drop", "is_last"), [(100, True), (1, False)])
def test_a_kill_within_a_training_loses_only_its_epoch(trained, monkeypatch, max_drop, is_last):
    train, options = blobs(128), TRAINING | {"budget": "10%", "val": blobs(512)}
    steps = kill_at(7, monkeypatch)
    with pytest.raises(Killed):
        within(max_drop, trained, train, out="killed", **options)
    (checkpoint,) = Path("killed/checkpoints").glob("cycle*")
    resumed = within(max_drop, trained, train, out="killed", **options)
    assert steps[6:8] == [6, 4]
    whole = within(max_drop, trained, train, **options)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert checkpoint.exists() == is_last


def test_a_model_that_is_judged_in_train_mode_comes_back_in_eval_mode():
    class Deciding(torch.nn.Sequential):
        def forward(self, inputs):
            logits = super().forward(inputs)
            return logits if self.training else logits.softmax(dim=1)

    result = within(100, Deciding(*mlp(8, 32, 3)), blobs(), budget="70%", epochs=1)
    assert not any(module.training for module in result.model.modules())
