"""Training never hands back something worse than it started from, and a collapse is named."""

import time
import warnings
from itertools import cycle

import pytest
import torch
import torch.nn.functional as F

from cafenet.engine.trainer import Trainer
from cafenet.methods.fine_tuning import ToBudget
from cafenet.methods.pruning import Pruning
from cafenet.methods.safeguards import has_collapsed, has_improved
from tests.cafenet.tasks.support import task_of
from tests.support import blobs, mlp, shrink

TRAIN = blobs(512)


def uphill(parameters):
    return torch.optim.SGD(parameters, 0.01, maximize=True)


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    model = mlp(8, 64, 3)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for inputs, labels in TRAIN * 5:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize(("stages", "schedules"), [(1, "one"), (3, "one"), (3, "each")])
def test_a_training_that_does_harm_is_discarded(trained, stages, schedules):
    settings = {"shrink.stages": stages, "shrink.cutting_share": 0.8, "shrink.distill": 0.0}
    settings |= {"shrink.schedules": schedules}
    result = shrink(trained, TRAIN, epochs=3, optimizer=uphill, settings=settings)
    assert result.small.metric > result.original.metric - 3
    assert result["training_discarded"]


def test_a_resumed_call_discards_it_too(trained, monkeypatch):
    options = {"epochs": 3, "optimizer": uphill, "settings": {"shrink.distill": 0.0}}
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "recalibrate_batch_norm", lambda *_: pytest.exit("killed"))
        with pytest.raises(pytest.exit.Exception):
            shrink(trained, TRAIN, out="run", **options)
    resumed, undisturbed = (shrink(trained, TRAIN, out=out, **options) for out in ("run", None))
    assert resumed["training_discarded"]
    torch.testing.assert_close(resumed.model.state_dict(), undisturbed.model.state_dict())


def test_a_training_that_helps_is_kept():
    result = shrink(mlp(8, 64, 3), TRAIN, epochs=3)
    assert result.small.metric > result.original.metric + 10
    assert not result["training_discarded"]


def test_a_model_that_ignores_its_inputs_is_called_collapsed(trained, monkeypatch):
    with warnings.catch_warnings(action="error"):
        assert not shrink(trained, TRAIN, epochs=0, budget="20%")["collapsed"]
    monkeypatch.setattr(
        Pruning, "repair", lambda _, wide, narrow, cut: narrow.model[0].weight.data.zero_()
    )
    with pytest.warns(UserWarning, match="collapsed"):
        result = shrink(trained, TRAIN, epochs=0)
    assert "collapsed" in repr(result)


def test_harm_between_the_cuts_is_undone_though_the_last_training_helps(trained, monkeypatch):
    train = ToBudget.train

    def ruinous(plan, net, stage):
        train(plan, net, stage)
        if plan.tuner and stage.number == 2:
            net.model[-1].weight.data.neg_()

    monkeypatch.setattr(ToBudget, "train", ruinous)
    result = shrink(trained, TRAIN, epochs=1, settings={"shrink.stages": 2, "shrink.lr": 1e-4})
    assert result.small.metric > result.original.metric - 3
    assert result["training_discarded"]


def test_a_time_limit_shortens_the_judging_of_a_slow_stream(trained):
    read = []

    class Slow:
        def __iter__(self):
            for batch in cycle(TRAIN):
                time.sleep(0.1)
                read.append(batch)
                yield batch

    task = task_of(trained, Slow(), TRAIN, seconds=0.1)
    read.clear()
    assert not has_improved(task, trained, mlp(8, 64, 3))
    assert len(read) < 5


def test_embeddings_that_are_all_alike_have_collapsed(trained):
    def contrastive(model, batch):
        first, second = (F.normalize(model(view)) for view in batch)
        return F.cross_entropy(10 * first @ second.T, torch.arange(len(first)))

    views = [(inputs, inputs + 0.01) for inputs, _ in TRAIN]
    task, constant = task_of(trained, views, batch_loss=contrastive), mlp(8, 64, 3)
    constant[0].weight.data.zero_()
    assert has_collapsed(task, trained, constant)
    assert not has_collapsed(task, trained, trained)


def test_stages_with_a_schedule_each_are_also_cut_from_the_original_without_training(
    trained, monkeypatch
):
    starts, measure = [], Pruning.measure

    def noting(self, net, stage):
        starts.append(net is self.context.net)
        measure(self, net, stage)

    monkeypatch.setattr(Pruning, "measure", noting)
    shrink(trained, TRAIN, epochs=2, settings={"shrink.stages": 2, "shrink.schedules": "each"})
    assert starts == [True, False] * 2
