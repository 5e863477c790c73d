"""Models in which half of the channels can go at no loss. The engine must find that half."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import batches_of, mlp, shrink


@torch.no_grad()
def regression_of(model, inputs, noise=0.1):
    outputs = model.eval()(inputs)
    return batches_of(inputs, outputs + noise * outputs.std() * torch.randn_like(outputs))


@torch.no_grad()
def error(small, model, inputs):
    return ((small(inputs) - model(inputs)).norm() / model(inputs).norm()).item()


@torch.no_grad()
def with_copies(maker, reader, reads_along=1):
    """Every second channel repeats its neighbour, and is read with other weights."""
    maker.weight[1::2], maker.bias[1::2] = 2 * maker.weight[::2], 2 * maker.bias[::2]
    # So that the size of a gradient alone would keep both copies of some, and drop others.
    reader.weight.movedim(reads_along, 0)[: reader.weight.shape[reads_along] // 2] *= 3


@pytest.mark.parametrize("noise", [0.1, 0.0], ids=["noisy labels", "exact labels"])
def test_dead_channels_go_first_though_their_weights_are_the_largest(noise):
    model, inputs = mlp(8, 32, 4), torch.randn(256, 8)
    dead = torch.randperm(32)[:16]
    model[0].weight.data[dead] *= 10
    model[2].weight.data[:, dead] = 0
    settings = {"shrink.refit_passes": 0}
    train = regression_of(model, inputs, noise)
    result = shrink(model, train, loss=F.mse_loss, epochs=0, settings=settings)
    assert result.model[0].out_features == 16
    assert error(result.model, model, torch.randn(64, 8)) < 1e-6


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 4))

    def forward(self, inputs):
        return inputs @ self.weight


READERS = {
    "linear": (lambda: nn.Linear(8, 16), lambda: nn.Linear(16, 4), (8,), 1),
    "tokens": (lambda: nn.Linear(8, 16), lambda: nn.Linear(16, 4, bias=False), (5, 8), 1),
    "matmul": (lambda: nn.Linear(8, 16), Dense, (8,), 0),
    "strided": (lambda: nn.Conv2d(3, 16, 3), lambda: nn.Conv2d(16, 4, 3, 2, 1), (3, 8, 8), 1),
    "dilated": (
        lambda: nn.Conv1d(3, 16, 3),
        lambda: nn.Conv1d(16, 4, 2, padding="same", dilation=3),
        (3, 16),
        1,
    ),
    "transposed": (
        lambda: nn.Conv2d(3, 16, 3),
        lambda: nn.ConvTranspose2d(16, 4, 3, 2),
        (3, 6, 6),
        0,
    ),
    "grouped": (lambda: nn.Conv2d(3, 16, 3), lambda: nn.Conv2d(16, 4, 3, groups=2), (3, 8, 8), 1),
    "flattened": (
        lambda: nn.Conv2d(3, 16, 3),
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(32, 4)),
        (3, 3, 4),
        1,
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", READERS)
def test_copies_go_and_the_refit_moves_their_weights_to_the_originals(kind):
    maker, reader, shape, reads_along = READERS[kind]
    model, inputs = nn.Sequential(maker(), nn.ReLU(), reader()), torch.randn(512, *shape)
    with_copies(model[0], list(model.modules())[-1], reads_along)
    train, options = regression_of(model, inputs), {"loss": F.mse_loss, "epochs": 0}
    refitted = shrink(model, train, **options).model
    only_cut = shrink(model, train, settings={"shrink.refit_passes": 0}, **options).model
    unseen = torch.randn(32, *shape)
    assert error(refitted, model, unseen) < 0.02
    assert error(only_cut, model, unseen) > 0.2


class Branches(nn.Module):
    """Two branches that matter alike. A channel of the second costs 16 times the FLOPs."""

    def __init__(self):
        super().__init__()
        self.cheap, self.dear = mlp(32, 32, 4), mlp(32, 32, 4)
        self.dear.load_state_dict(self.cheap.state_dict())

    def forward(self, inputs):
        return self.cheap(inputs) + self.dear(inputs[:, None].expand(-1, 16, -1)).mean(1)


def test_importance_counts_per_unit_of_the_cost_that_is_limited():
    model = Branches()
    # The second branch's positions are copies of one another, and so no noise.
    options = {"loss": F.mse_loss, "epochs": 0, "settings": {"shrink.gates": "examples"}}
    train = regression_of(model, torch.randn(256, 32))
    by_flops = shrink(model, train, budget="flops=55%", **options).small.widths
    by_params = shrink(model, train, budget="params=55%", **options).small.widths
    assert by_flops == {"cheap.0": 32, "dear.0": 16}
    assert by_params == {"cheap.0": 16, "dear.0": 16}


def test_a_layer_with_more_channels_than_examples_is_not_spared_for_that():
    model, inputs = mlp(8, 24, 512, 4), torch.randn(1024, 8)
    train = regression_of(model, inputs)

    def narrow_width(epochs):
        settings = {"shrink.calibration_examples": 128, "shrink.stages": 1, "space.align": 1}
        small = shrink(model, train, loss=F.mse_loss, epochs=epochs, settings=settings).model
        return small[0].out_features

    # Only training can make use of a redundancy that the examples do not show.
    assert narrow_width(epochs=0) < narrow_width(epochs=1) - 3


def test_importance_is_that_for_the_users_loss_and_not_for_all_outputs():
    model, inputs = mlp(8, 32, 2), torch.randn(256, 8)
    model[2].weight.data[0, :16] = model[2].weight.data[1, 16:] = 0
    model[2].weight.data[1] *= 100

    def first_only(outputs, labels):
        return F.mse_loss(outputs[:, 0], labels[:, 0])

    small = shrink(model, regression_of(model, inputs), loss=first_only, epochs=0).model
    assert torch.equal(small[0].weight, model[0].weight[16:])


def test_one_mislabelled_example_does_not_decide_the_cut():
    model, inputs = mlp(8, 32, 4), torch.rand(256, 8)
    # Only the first example wakes the second half of the channels, and it wakes no others.
    model[0].weight.data.abs_()[16:] *= -1
    model[0].bias.data.zero_()
    inputs[0] *= -1
    train = regression_of(model, inputs)
    train[0][1][0] += 1e4
    settings = {"shrink.refit_passes": 0, "shrink.stages": 1}
    small = shrink(model, train, loss=F.mse_loss, epochs=0, settings=settings).model
    assert (small[0].weight > 0).all(dim=1).sum() > 12


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(8, 16, 4)

    def forward(self, tokens, mask, labels):
        pooled = (self.body(tokens) * mask[..., None]).sum(dim=1)
        return {"loss": F.mse_loss(pooled, labels), "logits": pooled}


def test_what_the_padding_holds_changes_nothing():
    model, tokens, labels = Padded(), torch.randn(128, 6, 8), torch.randn(128, 4)
    mask = torch.arange(6) < torch.randint(1, 5, (128, 1))
    results = []
    for filler in (0.0, 50.0):
        padded = torch.where(mask[..., None], tokens, filler)
        results.append(
            shrink(model, [{"tokens": padded, "mask": mask, "labels": labels}], epochs=0)
        )
    torch.testing.assert_close(*(each.model.state_dict() for each in results))


def test_later_refit_passes_make_up_for_earlier_errors():
    model, inputs = mlp(16, 32, 32, 32, 32, 4), torch.randn(2048, 16)
    for layer in model[::2]:
        nn.init.kaiming_normal_(layer.weight)
    train, errors = regression_of(model, inputs), []
    for passes in (0, 1, 4):
        settings = {"shrink.refit_passes": passes, "shrink.stages": 1, "space.min_ratio": 0.5}
        small = shrink(model, train, loss=F.mse_loss, epochs=0, budget="35%", settings=settings)
        errors.append(error(small.model, model, inputs))
    assert errors[0] > 1.2 * errors[1] > 1.2 * 1.05 * errors[2]


def test_the_baseline_is_uniform_and_loses_to_a_planted_optimum():
    model, inputs = mlp(32, 32, 32, 32), torch.randn(512, 32)
    model[2].weight.data[:, 8:] = 0
    train = regression_of(model, inputs, noise=0.01)
    result = shrink(model, train, loss=F.mse_loss, epochs=0, baseline=True)
    assert result.small.widths == {"0": 8, "2": 32}
    assert result.uniform.widths == {"0": 16, "2": 16}
    assert result.uniform.flops <= result.original.flops // 2
    assert result.small.metric > 10 * result.original.metric > result.uniform.metric
    settings = {"shrink.allocation": "uniform"}
    alone = shrink(model, train, loss=F.mse_loss, epochs=0, settings=settings).small
    assert (alone.widths, alone.metric) == (result.uniform.widths, result.uniform.metric)


class TiedOutput(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.embed, self.norm = nn.Embedding(12, 32), norm

    def forward(self, tokens):
        return F.linear(self.norm(self.embed(tokens)), self.embed.weight)


@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm])
def test_the_norm_before_a_tied_output_layer_makes_up_for_its_new_length(norm):
    model, tokens = TiedOutput(norm(32)), torch.randint(12, (64, 8))
    used = model.embed.weight.data[:, :16]
    model.embed.weight.data = F.pad(used - used.mean(dim=1, keepdim=True), (0, 16))
    result = shrink(model, regression_of(model, tokens), loss=F.mse_loss, epochs=0)
    assert result.model.embed.embedding_dim == 16
    assert error(result.model, model, tokens) < 0.01
