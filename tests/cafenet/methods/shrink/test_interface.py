import copy
import random
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cafenet
from experiments.cut_check import counted_flops
from tests.support import Wired, batches_of, blobs, conv, mlp, shrink


def test_both_models_are_measured_and_the_small_one_is_of_the_users_class():
    model = Wired(lambda m, x: x + m.a(x), a=conv(16, 16))
    images, labels = torch.randn(50, 3, 4, 4), torch.arange(50) % 5
    result = shrink(model, TensorDataset(images, labels), batches_of(images, labels, 48))
    assert type(result.model) is Wired
    assert not result.model.training
    assert all(each.is_contiguous() for each in result.model.parameters())
    for measured, network in ((result.original, model.eval()), (result.small, result.model)):
        assert measured.metric == pytest.approx(2 * (network(images).argmax(1) == labels).sum())
        assert measured.flops == counted_flops(network, images[:1])
        assert measured.params == sum(each.numel() for each in network.parameters())
        assert measured.latency_ms > 0
    assert 0.4 < result.small.flops / result.original.flops <= 0.5
    assert result.uniform is None
    assert all(word in str(result) for word in (f"{result.small.metric:.2f}%", "first.0"))


def test_all_that_the_caller_has_stays_as_it_was(capsys):
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 3))
    inputs, generator = torch.randn(64, 8), torch.Generator().manual_seed(1)
    train = DataLoader(TensorDataset(inputs, torch.arange(64) % 3), 16, True, generator=generator)
    val = blobs()

    def state():
        streams = [torch.get_rng_state(), generator.get_state(), np.random.get_state()[1]]
        modes = [model.training, torch.is_grad_enabled(), hash(random.getstate())]
        return copy.deepcopy([model.state_dict(), val, inputs, streams, modes])

    def destructive(model, batch):
        return F.cross_entropy(model(batch[0].mul_(2)), batch[1])

    with torch.inference_mode():
        before = state()
        shrink(model, train, val, batch_loss=destructive, epochs=2)
        torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert all(each.grad is None for each in model.parameters())
    assert "forward" not in vars(model)
    assert not list(Path().iterdir())
    assert capsys.readouterr() == ("", "")


def test_the_seed_decides_the_result_and_val_does_not():
    model, train = mlp(8, 32, 3), TensorDataset(*blobs(32)[0])
    first, other_val, other_seed = (
        shrink(model, train, blobs(seed=val), seed=seed).model[2].weight
        for val, seed in ((1, 0), (2, 0), (1, 1))
    )
    assert torch.equal(first, other_val)
    assert not torch.equal(first, other_seed)


Batch = namedtuple("Batch", "left right target")


class Detector(nn.Module):
    """Two inputs, and like a detector it returns its losses only in train mode."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, left, right, target=None):
        outputs = self.body(left - right)
        return {"box": F.mse_loss(outputs, target)} if self.training else [outputs]


@pytest.mark.parametrize("epochs", [0, 1])
def test_any_batch_goes_whole_to_batch_loss_and_evaluate(epochs):
    train = [Batch(*torch.randn(2, size, 8), torch.randn(size, 1)) for size in (9, 30, 17)]

    def evaluate(model, batches):
        assert batches is train
        assert not model.training
        return sum(model(each.left, each.right)[0].sum() for each in batches)

    def batch_loss(model, batch):
        return model(batch.left, batch.right, target=batch.target)["box"]

    model = Detector()
    options = {"epochs": epochs, "settings": {"device": "cpu"}}
    result = shrink(model, train, batch_loss=batch_loss, evaluate=evaluate, **options)
    assert result.small.metric == pytest.approx(evaluate(result.model, train).item())
    assert result.small.flops == 16 * 9
    assert (result.model.body[1].running_var == 1).all() == (not epochs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_model_comes_back_in_its_own_precision(dtype):
    train = [(inputs.to(dtype), labels) for inputs, labels in blobs()]
    result = shrink(mlp(8, 32, 3).to(dtype), train, epochs=8, settings={"shrink.lr": 0.03})
    assert result.model(train[0][0]).dtype == dtype
    assert result.small.metric > 80


def test_a_loss_that_views_its_outputs_gets_them_channels_first():
    model = nn.Sequential(conv(3, 32), nn.Conv2d(32, 2, 1))
    train = batches_of(torch.randn(8, 3, 4, 4), torch.randn(8, 32))
    result = shrink(model, train, loss=lambda outputs, y: F.mse_loss(outputs.view(-1, 32), y))
    assert result.small.widths == {"0.0": 16}


class Unsized:
    def __iter__(self):
        yield from blobs()


@pytest.mark.parametrize(
    ("epochs", "make"), [(2, Unsized), (1, lambda: iter(blobs())), (0, lambda: iter(blobs()))]
)
def test_a_loader_without_a_length_gives_what_a_list_does(epochs, make):
    model = mlp(8, 32, 3)
    own, listed = (shrink(model, each(), each(), epochs=epochs) for each in (make, blobs))
    torch.testing.assert_close(own.model.state_dict(), listed.model.state_dict())


def test_a_latency_is_met_when_timed_also_where_the_profile_is_too_hopeful(monkeypatch):
    def time_in_turn(networks, target, seconds):
        base, own = (sum(each.numel() for each in network.parameters()) for network in networks)
        return base, own * (1.3 if seconds >= 1 else 1)

    monkeypatch.setattr("cafenet.engine.latency.prepare", lambda network, *_: network)
    monkeypatch.setattr("cafenet.engine.latency.time_in_turn", time_in_turn)
    with pytest.warns(UserWarning, match="limit on latency"):  # The real clock disagrees.
        result = shrink(
            mlp(8, 256, 3), blobs(), budget="latency=20%", settings={"latency.samples": 20}
        )
    assert 0.15 < 1.3 * result.small.params / result.original.params <= 0.2


def failing_later():
    return [*blobs(), (torch.randn(4, 5), torch.zeros(4).long())]


class ReadOnce:
    def __init__(self):
        self.batches = iter(blobs())

    def __iter__(self):
        return self.batches


MISTAKES = {
    "`train` yields no batch": lambda: {"train": []},
    "`val` yields no batch": lambda: {"val": DataLoader([])},
    "read only once": lambda: {"train": ReadOnce()},
    "not a str": lambda: {"train": "pictures"},
    "these are examples": lambda: {"train": list(zip(*blobs()[0], strict=True))},
    "has 3 parts": lambda: {"train": [(*each, 1.0) for each in blobs()]},
    r"shapes \[\(4, 5\)": lambda: {"train": failing_later()[-1:]},
    "fails on a batch of `train`": lambda: {"train": failing_later()},
    "metric on `val` fails": lambda: {"val": failing_later()},
    "fails in train mode": lambda: {"train": blobs(33)},
    "drop_last=True": lambda: {
        "train": DataLoader(
            TensorDataset(*map(torch.cat, zip(*blobs(1025), strict=True))), 32, True
        )
    },
    "No loss is known": lambda: {"train": [(x, x[:, :3]) for x, _ in blobs()]},
    r"scalar tensor, but is a tensor of shape \(32,\)": lambda: {
        "loss": nn.CrossEntropyLoss(reduction="none")
    },
    "scalar tensor, but is a float": lambda: {"loss": lambda *both: F.cross_entropy(*both).item()},
    "no gradient": lambda: {"loss": lambda outputs, y: (outputs.argmax(1) != y).float().mean()},
    "is infinite": lambda: {"loss": lambda outputs, y: outputs.square().sum() / 0},
    "metric on `val` is NaN": lambda: {"metric": lambda *both: float("nan")},
    "must give one number": lambda: {"evaluate": lambda *both: {"accuracy": 1}},
    "must call the `model`": lambda: {"batch_loss": lambda model, batch: model[0](batch[0]).sum()},
    "either `loss` or `batch_loss`": lambda: {"loss": F.cross_entropy, "batch_loss": print},
    "`metric` must be a function": lambda: {"metric": "accuracy"},
    "must be a function": lambda: {"optimizer": torch.optim.SGD(mlp(2, 2).parameters())},
    "not the original's": lambda: {"optimizer": lambda _: torch.optim.SGD(mlp(2, 2).parameters())},
    "closure": lambda: {"optimizer": torch.optim.LBFGS},
    r"shrink\.lr would go unused": lambda: {
        "optimizer": torch.optim.Adam,
        "settings": {"shrink.lr": 0.1},
    },
    r"batch_size would go unused": lambda: {"settings": {"shrink.batch_size": 8}},
    r"Only `run`.* mean 'shrink\.lr'": lambda: {"settings": {"retrain.lr": 0.1}},
    "epochs should be greater than or equal to 0": lambda: {"epochs": -1},
    "below the narrowest": lambda: {"budget": "1%"},
    "nothing to search": lambda: {"model": nn.Linear(8, 3)},
    "nothing can train": lambda: {"model": mlp(8, 32, 3).requires_grad_(False)},
    "must be an nn.Module": lambda: {"model": "resnet20"},
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named_before_anything_is_trained_or_written(cause, monkeypatch):
    monkeypatch.delattr("cafenet.engine.trainer.Trainer.train")
    usual = {"model": mlp(8, 32, 3).insert(1, nn.BatchNorm1d(32)), "train": blobs(), "val": blobs()}
    with pytest.raises(cafenet.InputError, match=cause):
        shrink(**usual | MISTAKES[cause](), out="run")
    assert not Path("run").exists()
