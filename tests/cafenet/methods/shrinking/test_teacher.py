import pytest
import torch
from torch import nn

from cafenet.methods.shrinking.teacher import Teacher
from tests.support import batches_of, blobs, mlp, shrink


@pytest.fixture
def lessons(monkeypatch):
    """Grows with each pass of the original."""
    passes, taught = [], Teacher._taught

    def counted(*arguments):
        passes.append(1)
        return taught(*arguments)

    monkeypatch.setattr(Teacher, "_taught", counted)
    return passes


def test_each_feature_that_stays_follows_the_same_one_of_the_original():
    original, inputs = mlp(8, 32, 3), torch.randn(256, 8)
    # The refit and the labels have no use for these, so they go.
    original[2].weight.data[:, ::2] = 0
    train, errors = batches_of(inputs, torch.arange(256) % 3), []
    for weight in (20.0, 0.0):
        settings = {"shrink.distill": 0.5, "shrink.feature_weight": weight, "shrink.lr": 0.02}
        small = shrink(original, train, epochs=4, settings=settings).model
        errors.append((small[:2](inputs) - original[:2](inputs)[:, 1::2]).square().mean())
    assert errors[0] < 0.1 * errors[1]


def test_the_original_runs_once_for_each_example(lessons):
    shrink(mlp(8, 32, 3), blobs(128), epochs=3, settings={"shrink.distill": 0.5})
    assert len(lessons) == 4 + 1


@pytest.mark.parametrize("has_learnt", [True, False])
def test_only_an_original_that_is_well_ahead_is_asked(lessons, has_learnt):
    original, inputs = mlp(8, 64, 3), torch.randn(128, 8)
    nn.init.normal_(original[2].weight, std=30 if has_learnt else 0.01)
    train = batches_of(inputs, original(inputs).argmax(dim=1))
    shrink(original, train, budget="15%")
    assert bool(lessons) == has_learnt
