import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cafenet
from cafenet.engine.distributed import Ranks
from cafenet.engine.optimizer import Optimizer
from cafenet.engine.schedule import Countdown, TimedSchedule
from cafenet.engine.steps import PlainStep
from cafenet.engine.writer import RunWriter
from cafenet.errors import TrainingDiverged
from cafenet.runs.folder import RunFolder
from tests.cafenet.engine.trainings import Batches, trained, trainer_of
from tests.support import blobs, mlp, shrink


def timed(seconds):
    return lambda steps: TimedSchedule(steps, Countdown(seconds), lambda: 0, Ranks())


def test_an_endless_stream_keeps_its_time_and_leaves_checkpoints(tmp_path, monkeypatch):
    read, model = [], mlp(8, 3)
    task = Batches(read.append(1) or batch for batch in itertools.cycle(blobs()))
    monkeypatch.setattr("time.perf_counter", lambda: float(len(read)))
    writer = RunWriter(RunFolder(tmp_path), Ranks())
    trainer = trainer_of(model, task, writer=writer, new_schedule=timed(100))
    trainer.train(PlainStep(model, task), until=trainer.schedule.length // 2)
    assert len(read) == trainer.steps_done + 1
    resumed = trainer_of(model, task, writer=writer, new_schedule=timed(100))
    assert 35 <= resumed.steps_done <= trainer.steps_done
    resumed.train(PlainStep(model, task))
    assert resumed.steps_done == pytest.approx(100, abs=3)


def test_a_stream_of_unknown_length_is_read_for_its_epochs_or_needs_a_time_limit():
    class Stream:
        def __iter__(self):
            return iter(blobs())

    model, task = mlp(8, 3), Batches(Stream())
    trainer = trainer_of(model, task, {"epochs": 3}, new_schedule=timed(1000))
    trainer.train(PlainStep(model, task))
    assert trainer.steps_done == 3 * len(blobs())
    with pytest.raises(cafenet.InputError, match="time_limit"):
        trainer_of(model, task)


def test_a_slow_start_does_not_use_up_the_schedule(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    schedule = timed(25)(10**6)
    schedule.start()
    for step in range(200):
        now[0] += 1 if step == 3 else 0.003
        schedule.advance()
    assert schedule.position / schedule.length < 2 * now[0] / 25


def test_a_nan_is_blamed_on_the_batch_only_if_that_holds_one():
    batches = blobs()
    with pytest.raises(TrainingDiverged):
        trained(mlp(8, 8, 3), Batches(batches), settings={"lr": 1e30})
    batches[2][0][5, 1] = torch.nan
    with pytest.raises(cafenet.InputError, match="step 3 of epoch 1"):
        trained(mlp(8, 8, 3), Batches(batches))


def test_small_gradients_survive_a_forward_in_fp16():
    class Half(nn.Sequential):
        def forward(self, inputs):
            with torch.autocast("cpu", torch.float16):
                return super().forward(inputs).float()

    def faint(outputs, labels):
        return 1e-7 * F.cross_entropy(outputs, labels)

    def optimizer(parameters):
        return torch.optim.SGD(parameters, 3e6)

    options = {"loss": faint, "optimizer": optimizer, "settings": {"shrink.distill": 0.0}}
    result = shrink(Half(*mlp(8, 32, 3)), blobs(512), epochs=4, budget="90%", **options)
    assert result.small.metric > 80


def test_a_factored_state_starts_anew_after_a_cut_and_any_other_follows():
    def optimizer_of(model):
        return Optimizer(model, None, factory=lambda each: torch.optim.SGD(each, 0.1))

    wide, narrow = optimizer_of(nn.Linear(4, 6)), optimizer_of(nn.Linear(4, 2))
    states = ({"rows": torch.ones(6), "columns": torch.ones(4)}, {"mean": torch.arange(6.0)})
    wide._parts[0].state.update(zip(wide.parameters, states, strict=True))
    narrow.take_over(wide, lambda name, state: state[[1, 4]])
    weight, bias = (narrow._parts[0].state[each] for each in narrow.parameters)
    assert (weight, bias["mean"].tolist()) == ({}, [1, 4])


def test_a_schedule_free_optimizer_steps_in_train_mode_and_ends_in_eval_mode():
    events = []

    class Modal(torch.optim.SGD):
        def train(self):
            events.append("train")

        def eval(self):
            events.append("eval")

        def step(self):
            events.append("step")

    shrink(mlp(8, 32, 3), blobs(64), optimizer=lambda parameters: Modal(parameters, 0.1))
    assert events[-4:] == ["train", "step", "step", "eval"]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_a_complex_parameter_learns(optimizer):
    class Filter(nn.Module):
        def __init__(self):
            super().__init__()
            self.gains = nn.Parameter(torch.ones(2, 2, 5, dtype=torch.cfloat))

        def forward(self, inputs):
            return torch.fft.irfft(torch.fft.rfft(inputs) * self.gains.mean((0, 1)))

    state = trained(Filter(), Batches(blobs()), settings={"optimizer": optimizer})
    assert state["gains"].imag.any()


@pytest.mark.parametrize(("is_sorted", "has_learnt"), [(True, True), (True, False), (False, True)])
def test_sorted_batches_leave_learnt_statistics_alone(is_sorted, has_learnt):
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3))
    model[0].running_mean.fill_(has_learnt)
    state = trained(model, Batches(blobs(), is_sorted=is_sorted))
    assert (state["0.num_batches_tracked"] == 0) == (is_sorted and has_learnt)
