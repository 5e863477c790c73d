import pytest
import torch
from torch import nn

from cafenet.errors import InputError
from cafenet.methods.distillation import Teacher
from tests.support import batches_of, blobs, mlp, shrink


@pytest.fixture
def lessons(monkeypatch):
    """Grows with each pass of the original. The first is a trial, before any training."""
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
        alike = torch.cosine_similarity(small[:2](inputs), original[:2](inputs)[:, 1::2])
        errors.append(1 - alike.mean())
    assert errors[0] < 0.1 * errors[1]


def test_the_original_runs_once_for_each_example(lessons):
    shrink(mlp(8, 32, 3), blobs(128), epochs=3, settings={"shrink.distill": 0.5})
    assert len(lessons) == 1 + 4 + 1


@pytest.mark.parametrize("has_learnt", [True, False])
def test_only_an_original_that_is_well_ahead_is_asked(lessons, has_learnt):
    original, inputs = mlp(8, 64, 3), torch.randn(128, 8)
    nn.init.normal_(original[2].weight, std=30 if has_learnt else 0.01)
    train = batches_of(inputs, original(inputs).argmax(dim=1))
    shrink(original, train, budget="15%")
    assert (len(lessons) > 1) == has_learnt


class Residual(nn.Sequential):
    def forward(self, inputs):
        return inputs + super().forward(inputs)


def residual_classifier(*norms):
    blocks = [Residual(*mlp(16, 32, 16)) for _ in range(2)]
    return nn.Sequential(nn.Linear(8, 16), *blocks, *norms, nn.Linear(16, 3)).eval()


def labelled_by(model, shift=0):
    inputs = torch.randn(128, 8)
    return batches_of(inputs, (model(inputs).argmax(dim=1) + shift) % 3)


def test_each_block_that_stays_follows_the_same_channels_of_the_original():
    original, inputs, errors = residual_classifier(), torch.randn(256, 8), []
    # Nothing reads these channels of the stream, so they go.
    for reader in (original[1][0], original[2][0], original[3]):
        reader.weight.data[:, ::2] = 0
    train = batches_of(inputs, torch.arange(256) % 3)
    for weight in (100.0, 0.0):
        settings = {"shrink.block_weight": weight, "shrink.distill_on": "all", "shrink.lr": 0.02}
        settings |= {"space.dimensions": ["width"], "space.freeze": ["1.0", "2.0"]}
        small = shrink(original, train, epochs=4, settings=settings).model
        errors.append((small[:2](inputs) - original[:2](inputs)[:, 1::2]).square().mean())
    assert errors[0] < 0.1 * errors[1]


def test_a_weight_for_blocks_is_refused_where_there_are_none():
    with pytest.raises(InputError, match="no residual block"):
        shrink(mlp(8, 32, 3), blobs(), settings={"shrink.block_weight": 1.0})


def test_a_dropped_block_is_not_followed(monkeypatch):
    original, followed = residual_classifier(), []
    for parameter in original[1][2].parameters():
        parameter.data *= 1e-4
    monkeypatch.setattr(
        "cafenet.methods.distillation.block_loss",
        lambda own, *_: followed.append(list(own)) or 0.0,
    )
    assert shrink(original, labelled_by(original), budget="55%").small.widths["1"] == 0
    assert followed[-1] == ["2"]
