"""The clock of these tests moves only with the work that is done, so no real time counts."""

import re
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from cafenet.engine.optimizer import Optimizer
from cafenet.errors import InputError
from cafenet.methods.pruning import Pruning
from cafenet.recipes.schema import ShrinkSettings
from tests.support import blobs, mlp, read_json, shrink

WEIGHTS = 8 * 64 + 64 * 64 + 64 * 3
TRAIN = blobs(256)


class Killed(BaseException):
    pass


class WorkClock:
    """The original takes a second for a batch, and three with its gradient."""

    def __init__(self):
        self.now, self.rates, self.slowness, self.killed_at = 0.0, [], 1, None

    def count(self, layer, inputs, outputs):
        if isinstance(layer, nn.Linear):
            share = len(outputs) / 32 * layer.weight.numel() / WEIGHTS
            self.now += self.slowness * share * (3 if outputs.requires_grad else 1)

    def timed(self, train=TRAIN, val=TRAIN[:2], build=lambda: mlp(8, 64, 64, 3), **options):
        """The result of a call, and its seconds."""
        started = self.now
        self.rates.clear()
        torch.manual_seed(0)
        result = shrink(build(), train, val, **{"epochs": None} | options)
        return result, self.now - started


@pytest.fixture
def clock(monkeypatch):
    clock, step = WorkClock(), Optimizer.set_rate

    def noted(optimizer, factor):
        if clock.killed_at and clock.now > clock.killed_at:
            clock.killed_at = None
            raise Killed
        clock.rates.append(factor)
        step(optimizer, factor)

    monkeypatch.setattr("time.perf_counter", lambda: clock.now)
    monkeypatch.setattr(Optimizer, "set_rate", noted)
    monkeypatch.setattr("cafenet.api.draw_report", lambda writer: None)
    with register_module_forward_hook(clock.count):
        yield clock


@pytest.mark.parametrize(
    ("limit", "options"),
    [
        (100, {}),
        (200, {"baseline": True}),
        (100, {"epochs": 1000}),
        (200, {"max_drop": 100}),
        (200, {"max_drop": 0, "budget": None}),
    ],
    ids=str,
)
def test_the_call_ends_near_its_limit(clock, limit, options):
    result, seconds = clock.timed(time_limit=limit, **options)
    assert 0.9 * limit < seconds < 1.03 * limit
    if "max_drop" in options:
        assert result.small.metric >= result.original.metric - options["max_drop"]
    else:
        assert result.small.flops <= WEIGHTS / 2


def test_the_safeguards_of_a_mild_cut_fit_within_a_short_limit(clock):
    assert clock.timed(budget="90%", time_limit=100)[1] <= 100


def test_the_schedule_runs_to_its_end_though_the_machine_slows_down(clock):
    class Slowing(list):
        def __iter__(self):
            clock.slowness = 3 if clock.now > 150 else 1
            return super().__iter__()

    _, seconds = clock.timed(Slowing(TRAIN), time_limit=300, settings={"shrink.decay": "cosine"})
    assert clock.slowness == 3
    assert 270 < seconds < 315
    assert max(clock.rates) > 0.95
    assert clock.rates[-1] < 0.05


@pytest.mark.parametrize("slow_part", ["model", "reading"])
def test_a_long_evaluation_is_allowed_for(clock, slow_part):
    def slow_to_read(model, batches):
        clock.now += 90
        return float(model(TRAIN[0][0]).mean())

    options = {"evaluate": slow_to_read} if slow_part == "reading" else {"val": TRAIN * 12}
    _, seconds = clock.timed(budget="20%", time_limit=350, **options)
    assert 315 < seconds < 360


def test_without_training_the_cuts_are_fitted_to_the_limit(clock):
    _, needed = clock.timed(epochs=0)
    result, seconds = clock.timed(epochs=0, time_limit=needed / 2)
    assert 0.6 < seconds / (needed / 2) < 1.03
    assert result.small.flops <= WEIGHTS / 2
    assert not clock.rates


def test_epochs_that_take_less_end_the_call(clock):
    _, needed = clock.timed(epochs=2)
    _, seconds = clock.timed(epochs=2, time_limit=5 * needed)
    assert len(clock.rates) == 2 * len(TRAIN)
    assert seconds < 1.1 * needed


def test_calibration_leaves_most_of_the_time_to_train_unless_its_size_is_given(clock):
    train = blobs(2048)
    result, seconds = clock.timed(train, time_limit=150, settings={"shrink.stages": 1})
    assert 3 * len(clock.rates) * result.small.flops / WEIGHTS > 0.4 * seconds
    clock.timed(train, time_limit=150, settings={"shrink.calibration_examples": 2048})
    assert len(clock.rates) < 3


def test_stages_that_would_outlast_the_limit_are_left_out(clock):
    result, seconds = clock.timed(time_limit=60, out="run", settings={"shrink.stages": 30})
    assert len(read_json("run/stages.json")["stages"]) < 30
    assert result.small.flops <= WEIGHTS / 2
    assert seconds < 66


def test_too_short_a_limit_is_refused_with_what_the_set_up_takes(clock, tmp_path):
    with pytest.raises(InputError, match="too short for any cut") as refusal:
        clock.timed(time_limit=1, out="run")
    assert not (tmp_path / "run" / "run.json").exists()
    limit = 3 * int(re.search(r"take (\d+) s", str(refusal.value))[1])
    result, seconds = clock.timed(time_limit=limit, out="run")
    assert seconds < 1.1 * limit
    assert result.small.flops < WEIGHTS


def test_a_descent_that_had_no_time_for_a_cut_says_so(clock):
    with pytest.warns(UserWarning, match="time_limit left no time for a cut"):
        clock.timed(val=TRAIN * 8, time_limit=100, max_drop=1)


def test_a_resumed_run_keeps_the_time_that_it_had_left(clock):
    options, clock.killed_at = {"baseline": True, "out": "run"}, 110
    with pytest.raises(Killed):
        clock.timed(time_limit=250, **options)
    clock.now = 10_000
    _, seconds = clock.timed(**options)
    # What was left, and once more the set-up and the epoch that the kill has lost.
    assert 250 - 110 < seconds < 250 - 110 + 50


def test_a_baseline_cannot_join_a_run_that_has_had_all_of_the_time(clock):
    clock.timed(time_limit=100, out="limited")
    with pytest.raises(InputError, match="a baseline would get less"):
        clock.timed(baseline=True, out="limited")
    clock.timed(epochs=1, out="free")
    assert clock.timed(baseline=True, out="free")[0].uniform.flops <= WEIGHTS / 2


@pytest.mark.parametrize("typed", ["90", "1.5m", "1 min 30 s", "0.025H", timedelta(seconds=90)])
def test_durations_are_read_as_people_type_them(typed):
    assert ShrinkSettings(time_limit=typed).time_limit == 90


@pytest.mark.parametrize("typed", ["", "soon", "10ms", "1h30", "-5m", 0, True, float("inf")])
def test_other_limits_are_refused(typed):
    with pytest.raises(InputError, match="time_limit"):
        shrink(mlp(8, 16, 3), TRAIN, time_limit=typed)


@pytest.mark.parametrize(("limit", "schedules"), [(100, 1), (400, 2)])
def test_with_ample_time_each_stage_of_a_deep_budget_trains_to_its_own_end(clock, limit, schedules):
    result, seconds = clock.timed(budget="10%", time_limit=limit, out="run")
    assert len(list(Path("run/checkpoints").glob("*-cut.safetensors"))) == schedules
    assert 0.85 * limit < seconds < 1.03 * limit
    assert result.sizes == [result.small]
    assert result.small.flops <= WEIGHTS / 10
    assert len(result["stages"]) == 2


def test_few_epochs_keep_one_schedule_however_much_time_there_is(clock):
    clock.timed(budget="10%", time_limit=400, epochs=2, out="run")
    assert len(list(Path("run/checkpoints").glob("*-cut.safetensors"))) == 1


def test_a_resumed_run_keeps_its_schedules_though_the_time_no_longer_seems_ample(
    clock, monkeypatch
):
    clock.killed_at = 150
    with pytest.raises(Killed):
        clock.timed(budget="10%", time_limit=400, out="run")
    assert not Path("run/checkpoints/shrink.safetensors").exists()
    monkeypatch.setattr("cafenet.methods.descent._PASSES_FOR_A_SCHEDULE_EACH", 1e9)
    cuts, measure = [], Pruning.measure
    monkeypatch.setattr(Pruning, "measure", lambda *call: cuts.append(call[2]) or measure(*call))
    clock.timed(budget="10%", out="run")
    assert [stage.number for stage in cuts] == [2]
