"""The clock of these tests moves only with the work that is done, so no real time counts."""

import re
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
from scipy.linalg.lapack import dpstrf
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from cafenet.engine.optimizer import Optimizer
from cafenet.errors import InputError
from cafenet.recipes.schema import ShrinkSettings
from tests.support import blobs, mlp, read_json, shrink

WEIGHTS = 8 * 64 + 64 * 64 + 64 * 3
TRAIN = blobs(256)
NARROW = [(inputs[:, :1], labels) for inputs, labels in TRAIN]
MASKS = [(inputs, labels[:, None].repeat(1, 2)) for inputs, labels in TRAIN]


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
    clock, step = WorkClock(), Optimizer.step

    def noted(optimizer, factor):
        if clock.killed_at and clock.now > clock.killed_at:
            clock.killed_at = None
            raise Killed
        clock.rates.append(factor)
        step(optimizer, factor)

    monkeypatch.setattr("time.perf_counter", lambda: clock.now)
    monkeypatch.setattr(Optimizer, "step", noted)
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
        return 0.0

    options = {"evaluate": slow_to_read} if slow_part == "reading" else {"val": TRAIN * 12}
    _, seconds = clock.timed(budget="20%", time_limit=350, **options)
    assert 315 < seconds < 360


@pytest.mark.parametrize("epochs", [0, 2])
def test_epochs_that_take_less_win_and_keep_their_whole_plan(clock, epochs):
    _, needed = clock.timed(epochs=epochs, out="free")
    _, seconds = clock.timed(epochs=epochs, time_limit=2 * needed, out="limited")
    assert len(clock.rates) == epochs * len(TRAIN)
    assert seconds < 1.2 * needed
    assert plan_in("limited") == plan_in("free")


def test_without_training_the_cuts_are_fitted_to_the_limit(clock):
    _, needed = clock.timed(epochs=0)
    result, seconds = clock.timed(epochs=0, time_limit=needed / 2)
    assert 0.6 < seconds / (needed / 2) < 1.03
    assert result.small.flops <= WEIGHTS / 2
    assert not clock.rates


def normed():
    return mlp(8, 64, 64, 3).insert(1, nn.BatchNorm1d(64))


def of_two_pixels():
    return normed().extend([nn.Unflatten(1, (3, 1)), nn.Upsample(2)])


def partly_frozen():
    model = normed()
    model[-1].requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("options", "refit_passes"),
    [
        ({}, 0),
        ({"time_limit": 150}, 1),
        ({"time_limit": 150, "budget": "20%"}, 0),
        ({"baseline": True}, 1),
        ({"epochs": 1}, 1),
        ({"max_drop": 100}, 1),
        ({"build": partly_frozen}, 1),
        ({"build": lambda: mlp(8, 64, 64, 3)}, 1),
        ({"build": of_two_pixels, "train": MASKS, "val": MASKS[:2]}, 1),
        ({"val": TRAIN * 12}, 1),
        ({"settings": {"shrink.accumulate": 4}}, 1),
        ({"settings": {"shrink.kernel_lr": 1e-5}}, 1),
        ({"optimizer": torch.optim.Adam}, 1),
        ({"settings": {"shrink.lr": 1e-5}}, 1),
        ({"settings": {"shrink.refit_passes": 2}}, 2),
    ],
)
def test_only_a_training_that_repairs_the_cut_gets_the_time_of_the_refit(
    clock, options, refit_passes, monkeypatch
):
    refits = []
    monkeypatch.setattr("cafenet.methods.judging.refit", lambda *arguments: refits.append(True))
    clock.timed(**{"time_limit": 280, "build": normed, "out": "run"} | options)
    assert plan_in("run")["refit_passes"] == refit_passes
    assert bool(refits) == bool(refit_passes)


@pytest.mark.parametrize(
    ("options", "is_tried"),
    [
        ({}, False),
        ({"time_limit": 60}, True),
        ({"epochs": 1000}, True),
        ({"settings": {"shrink.stages": 2}}, True),
        ({"settings": {"shrink.calibration_examples": 64}}, True),
        ({"build": lambda: mlp(1, 20_000, 3), "train": NARROW, "val": NARROW[:1]}, True),
    ],
    ids=["ample", "short", "epochs", "stages", "given examples", "slow ranking"],
)
def test_no_whole_cut_is_tried_where_training_makes_up_for_a_poor_estimate(
    clock, monkeypatch, options, is_tried
):
    def stop(descent, allocate, needs_refit, roughly):
        assert roughly != is_tried
        raise Killed

    monkeypatch.setattr("cafenet.methods.shrinking.planning.time_a_cut", stop)
    with pytest.raises(Killed):
        clock.timed(**{"time_limit": 900} | options)


def test_a_rough_estimate_ranks_only_once_and_leaves_most_of_the_time_to_train(clock, monkeypatch):
    ranked = Mock(wraps=dpstrf)
    monkeypatch.setattr("supernet.pruning.importance.dpstrf", ranked)
    result, seconds = clock.timed(time_limit=200)
    assert ranked.call_count == len(result.small.widths)
    assert 180 < seconds < 206
    assert 3 * len(clock.rates) * result.small.flops / WEIGHTS > 0.7 * seconds


@pytest.mark.parametrize("epochs", [None, 1000])
def test_work_that_no_number_of_batches_changes_leaves_the_batches_their_share(
    clock, monkeypatch, epochs
):
    def slow(*arguments, **options):
        clock.now += 40
        return dpstrf(*arguments, **options)

    monkeypatch.setattr("supernet.pruning.importance.dpstrf", slow)
    _, seconds = clock.timed(time_limit=500, epochs=epochs, out="run")
    assert 450 < seconds < 515
    assert plan_in("run")["calibration_examples"] == 256


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"epochs": 0},
        {"max_drop": 100, "baseline": True},
        {"settings": {"shrink.stages": 6}},
    ],
    ids=str,
)
def test_too_short_a_limit_is_refused_with_one_that_does(clock, options, tmp_path):
    with pytest.raises(InputError, match="too short for any cut") as refusal:
        clock.timed(time_limit=1, out="run", **options)
    least = int(re.search(r"at least (\d+) s", str(refusal.value))[1])
    assert not clock.rates
    assert not (tmp_path / "run" / "run.json").exists()
    assert ("shrink.stages" in str(refusal.value)) == ("settings" in options)
    result, seconds = clock.timed(time_limit=least, out="run", **options)
    assert seconds < 1.1 * least
    assert result.small.flops < WEIGHTS
    with pytest.raises(InputError, match="too short"):
        clock.timed(time_limit=0.7 * least, **options)


def test_a_descent_that_had_no_time_for_a_cut_says_so(clock, monkeypatch):
    monkeypatch.setattr("cafenet.methods.shrinking.clock.Clock.reserved", lambda *_: 1e3)
    with pytest.warns(UserWarning, match="time_limit left no time for a cut"):
        clock.timed(time_limit=100, max_drop=1)


def test_a_resumed_run_keeps_its_plan_and_the_time_that_it_had_left(clock):
    options, clock.killed_at = {"baseline": True, "out": "run"}, 110
    with pytest.raises(Killed):
        clock.timed(time_limit=250, **options)
    plan = plan_in("run")
    # After a long pause, on a slower machine, where a new plan would have fewer cuts.
    clock.now, clock.slowness = 10_000, 1.5
    _, seconds = clock.timed(**options)
    assert plan_in("run") == plan
    assert plan["calibration_examples"] < 256
    assert len(read_json("run/stages.json")["stages"]) == plan["stages"]
    # What was left, and once more the set-up and the epoch that the kill has lost.
    assert 250 - 110 < seconds < 250 - 110 + 70


def test_a_baseline_cannot_join_a_run_that_has_had_all_of_the_time(clock):
    clock.timed(time_limit=100, out="limited")
    with pytest.raises(InputError, match="a baseline would get less"):
        clock.timed(baseline=True, out="limited")
    clock.timed(epochs=1, out="free")
    assert clock.timed(baseline=True, out="free")[0].uniform.flops <= WEIGHTS / 2


def plan_in(out):
    settings = read_json(f"{out}/run.json")["recipe"]["shrink"]
    return {key: settings[key] for key in ("stages", "calibration_examples", "refit_passes")}


@pytest.mark.parametrize("typed", ["90", "1.5m", "1 min 30 s", "0.025H", timedelta(seconds=90)])
def test_durations_are_read_as_people_type_them(typed):
    assert ShrinkSettings(time_limit=typed).time_limit == 90


@pytest.mark.parametrize("typed", ["", "soon", "10ms", "1h30", "-5m", 0, True, float("inf")])
def test_other_limits_are_refused(typed):
    with pytest.raises(InputError, match="time_limit"):
        shrink(mlp(8, 16, 3), TRAIN, time_limit=typed)
