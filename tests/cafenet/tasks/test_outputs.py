"""What a model's outputs mean is found out from its loss and its labels, or else refused."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cafenet
from tests.support import batches_of, mlp, shrink


class Wrapped(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.body, self.head = wiring, mlp(8, 32, 32), nn.Linear(32, 3)

    def forward(self, inputs, labels=None):
        return self.wiring(self, inputs, labels)


def own_labels(model, inputs):
    """Those on which the model is always right."""
    return model.head(model.body(inputs)).argmax(dim=-1)


def test_the_accuracy_is_of_the_output_that_the_loss_reads():
    model = Wrapped(lambda m, x, _: (features := m.body(x), m.head(features)))
    inputs = torch.randn(64, 8)
    train = batches_of(inputs, own_labels(model, inputs))
    result = shrink(model, train, loss=lambda outputs, y: F.cross_entropy(outputs[1], y))
    assert result.original.metric == 100


def test_noise_in_batch_loss_does_not_reach_the_metric():
    model, inputs = Wrapped(lambda m, x, _: m.head(m.body(x))), 9 * torch.randn(64, 8)

    def noisy(model, batch):
        return F.cross_entropy(model(batch[0] + 9 * torch.randn_like(batch[0])), batch[1])

    with pytest.warns(UserWarning, match="at random"):
        result = shrink(model, batches_of(inputs, own_labels(model, inputs)), batch_loss=noisy)
    assert result.original.metric == 100


@pytest.mark.parametrize("dtype", [torch.uint8, torch.long])
def test_examples_that_the_loss_ignores_do_not_count_as_wrong(dtype):
    model, inputs = Wrapped(lambda m, x, _: m.head(m.body(x))), torch.randn(64, 8)
    labels = own_labels(model, inputs).where(torch.arange(64) % 2 == 0, 156).to(dtype)

    def loss(outputs, labels):
        return F.cross_entropy(outputs, labels.long(), ignore_index=156)

    assert shrink(model, batches_of(inputs, labels), loss=loss).original.metric == 100


def test_a_sequence_as_long_as_there_are_classes_is_told_from_others_or_refused():
    model = Wrapped(lambda m, x, _: m.head(m.body(x)))
    square, other = (
        (x, own_labels(model, x)) for x in (torch.randn(9, 3, 8), torch.randn(9, 5, 8))
    )
    expected = -F.cross_entropy(model(square[0]).mT, square[1]).item()
    assert shrink(model, [square, other], [square]).original.metric == pytest.approx(expected)
    with pytest.raises(cafenet.InputError, match="which dimension"):
        shrink(model, [square])


def mappings(labels):
    return [{"inputs": torch.randn(len(each), 8), "labels": each} for each in labels]


def test_several_losses_without_their_sum_are_refused():
    model = Wrapped(
        lambda m, x, _: {"loss_a": m.body(x).mean(), "loss_b": m.head(m.body(x)).mean()}
    )
    with pytest.raises(cafenet.InputError, match="batch_loss="):
        shrink(model, mappings([torch.zeros(8)]))


def test_a_torch_loss_gets_the_logits_and_a_batch_without_labels_costs_nothing():
    model = Wrapped(lambda m, x, _: {"features": m.body(x), "logits": m.head(m.body(x))})
    train = mappings([torch.arange(9) % 3, torch.full((9,), -100)])
    result = shrink(model, train, loss=nn.CrossEntropyLoss(), budget="80%")
    assert all(each.isfinite().all() for each in result.model.parameters())


@pytest.mark.parametrize("stop", [lambda f, x: torch.no_grad()(f)(x), lambda f, x: f(x).detach()])
def test_a_backbone_without_gradients_is_judged_like_any_other(stop):
    plain = Wrapped(lambda m, x, _: m.head(m.body(x)))
    stopped, inputs = copy.deepcopy(plain), torch.randn(128, 8)
    stopped.wiring = lambda m, x, _: m.head(stop(m.body, x))
    train = batches_of(inputs, torch.arange(128) % 3)
    torch.testing.assert_close(
        *(shrink(each, train, epochs=0).model.state_dict() for each in (plain, stopped))
    )


def test_a_forward_that_changes_its_weights_leaves_the_callers_alone():
    model = nn.Sequential(nn.Embedding(8, 8, max_norm=0.1, sparse=True), mlp(8, 32, 3))
    before = model[0].weight.detach().clone()
    shrink(model, batches_of(torch.arange(64) % 8, torch.arange(64) % 3))
    assert torch.equal(model[0].weight, before)


def test_persistent_workers_are_not_kept_and_do_not_hide_other_data():
    def loader(shift):
        data = TensorDataset(torch.eye(8).repeat(4, 1) + shift, torch.arange(32) % 3)
        return DataLoader(data, 16, True, num_workers=1, persistent_workers=True)

    model, train = mlp(8, 32, 3), loader(0)
    val = batches_of(torch.randn(8, 8), torch.arange(8) % 3)
    first, again = (shrink(model, train, val, out="a") for _ in range(2))
    assert str(again) == str(first)
    assert train._iterator is None
    with pytest.raises(cafenet.InputError, match="the data"):
        shrink(model, loader(1), val, out="a")


def test_a_metric_that_fails_only_on_the_small_model_does_not_lose_it():
    def evaluate(model, batches):
        return 1.0 if model[0].out_features == 32 else float("nan")

    with pytest.warns(UserWarning, match="is nan"):
        result = shrink(
            mlp(8, 32, 3), batches_of(torch.randn(8, 8), torch.arange(8) % 3), evaluate=evaluate
        )
    assert result.model[0].out_features == 16
