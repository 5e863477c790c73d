import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import cafenet
from tests.support import batches_of, blobs, chain, mlp, shrink


@pytest.fixture
def steps():
    """Before each update: the first weight's shape, rate, gradient and state."""
    seen = []

    def note(optimizer, *_):
        group = optimizer.param_groups[0]
        first = group["params"][0]
        state, gradient = copy.deepcopy(optimizer.state[first]), first.grad.clone()
        seen.append({"weight": first.detach().clone(), "lr": group["lr"], "grad": gradient} | state)

    with register_optimizer_step_pre_hook(note):
        yield seen


def test_the_model_narrows_within_one_schedule_and_keeps_its_step_count(steps):
    shrink(
        mlp(8, 128, 3),
        blobs(320),
        epochs=4,
        budget="12.5%",
        settings={"shrink.decay": "linear", "shrink.lr": 2e-3, "shrink.stages": 3},
    )
    widths, rates = [len(each["weight"]) for each in steps], [each["lr"] for each in steps]
    assert widths == [64] * 3 + [32] * 3 + [16] * 34
    assert rates == pytest.approx([1e-3, 2e-3, *(2e-3 * (1 - k / 38) for k in range(38))])
    assert [int(each["step"]) for each in steps[1:]] == list(range(1, 40))


@pytest.mark.parametrize(("budget", "stages"), [("90%", 1), ("25%", 1), ("10%", 2), ("4%", 3)])
def test_a_longer_way_down_gets_more_stages(steps, budget, stages):
    shrink(mlp(8, 256, 3), blobs(320), epochs=2, budget=budget)
    assert len({len(each["weight"]) for each in steps}) == stages


def test_each_channel_keeps_its_own_momentum_through_a_cut(steps):
    def still(parameters):
        return torch.optim.SGD(parameters, lr=0.0, momentum=0.5)

    settings = {"shrink.stages": 2, "shrink.cutting_share": 0.3}
    shrink(mlp(8, 64, 3), blobs(320), optimizer=still, settings=settings)
    before, after = steps[2:4]
    rows = torch.cdist(after["weight"], before["weight"]).argmin(dim=1)
    assert rows.tolist() != list(range(32))
    momentum = 0.5 * before["momentum_buffer"] + before["grad"]
    torch.testing.assert_close(after["momentum_buffer"], momentum[rows])


@pytest.mark.parametrize("kind", ["Adafactor", "Adagrad", "NAdam"])
def test_other_optimizers_follow_the_cuts(kind):
    def optimizer(parameters):
        return getattr(torch.optim, kind)(parameters, lr=0.05)

    settings = {"shrink.stages": 3}
    result = shrink(mlp(8, 64, 3), blobs(320), optimizer=optimizer, epochs=8, settings=settings)
    assert result.small.metric > 85 > result.original.metric


@pytest.mark.parametrize("scale", [0.1, 10])
def test_small_kernels_move_by_a_share_of_their_size_in_all_directions_alike(scale):
    model, train = chain(8, 16), [(torch.randn(32, 8, 4, 4), torch.arange(32) % 3)]
    kernel = model[0][0].weight.data.mul_(scale)
    trained = shrink(model, train, budget="100%", settings={"shrink.kernel_lr": 0.03}).model
    step = trained[0][0].weight.data - kernel
    assert step.norm() / kernel.norm() == pytest.approx(0.03, rel=0.3)
    assert torch.linalg.cond(step.flatten(1)) < 4


def test_a_kernel_that_a_cut_makes_small_changes_its_optimizer():
    train, used = batches_of(torch.randn(32, 3, 2, 2), torch.arange(32) % 3, 4), []

    def note(optimizer, *_):
        used.append(sum(each.ndim == 4 for each in optimizer.param_groups[0]["params"]))

    with register_optimizer_step_pre_hook(note):
        settings = {"shrink.stages": 2, "space.freeze": ["0"]}
        shrink(chain(3, 32, 256), train, budget="45%", settings=settings)
    # In each step AdamW, and then Muon.
    assert used == [1, 1] + [0, 2] * 7


def test_accumulated_batches_train_like_one_large_one():
    model, inputs, labels = mlp(8, 32, 3), torch.randn(128, 8), torch.arange(128) % 3
    options = {"budget": "100%", "epochs": 2, "optimizer": lambda each: torch.optim.SGD(each, 0.5)}
    trained = [
        shrink(
            model,
            batches_of(inputs, labels, size),
            settings=settings | {"shrink.distill": 0.0, "precision": "fp32"},
            **options,
        )
        for size, settings in ((64, {}), (16, {"shrink.accumulate": 4}), (16, {}))
    ]
    large, accumulated, small = (each.model[0].weight for each in trained)
    torch.testing.assert_close(accumulated, large)
    assert not torch.allclose(small, large, atol=1e-3)


@pytest.mark.parametrize(("epochs", "rates"), [(1, [0, 0, 0.5, 0.5]), (0, [0.5] * 4)])
def test_dropout_begins_after_the_epochs_without_it(epochs, rates):
    labels, settings = (8, 5), {"shrink.epochs_without_dropout": epochs}
    seen = []

    class Noted(nn.Dropout):
        def forward(self, inputs):
            outputs = super().forward(inputs)
            if self.training and outputs.requires_grad:
                outputs.register_hook(lambda _, rate=self.p: seen.append(rate))
            return outputs

    def loss(outputs, labels):
        return F.cross_entropy(outputs.movedim(-1, 1), labels)

    model = nn.Sequential(nn.Linear(4, 64), Noted(), nn.ReLU(), nn.Linear(64, 3))
    train = [(torch.randn(*labels, 4), torch.randint(3, labels)) for _ in range(2)]
    small = shrink(model, train, loss=loss, epochs=2, settings=settings).model
    assert seen[-4:] == rates
    assert small[1].p == 0.5


def test_gradients_are_clipped(steps):
    for settings in ({"shrink.clip_norm": None}, {"shrink.clip_norm": 1e-3}):
        shrink(mlp(8, 32, 3), blobs(32), settings=settings)
    free, clipped = (each["grad"].norm() for each in steps)
    assert clipped <= 1e-3 < free


def test_a_frozen_layer_is_cut_but_neither_its_weights_nor_its_statistics_train():
    model, images = chain(3, 32, 32), torch.randn(64, 3, 4, 4)
    model[0].requires_grad_(False)[1].running_var.fill_(4)
    train = batches_of(images, torch.arange(64) % 3, 16)
    small = shrink(model, train, budget="50%", epochs=2, settings={"space.freeze": ["1"]}).model
    kernels, own = small[0][0].weight.flatten(1), model[0][0].weight.flatten(1)
    assert len(kernels) < 32
    assert (kernels[:, None] == own).all(dim=2).any(dim=1).all()
    assert not kernels.requires_grad
    assert small[0][1].running_var.unique().tolist() == [4]
    assert not torch.equal(small[-1].weight, model[-1].weight)


def test_distillation_keeps_the_student_near_a_teacher_who_knows_better():
    teacher, inputs = mlp(8, 32, 3), torch.randn(256, 8)
    teacher[2].weight.data *= 4
    train, distances = batches_of(inputs, teacher(inputs).argmax(dim=1)), []
    for share in (1.0, 0.0):
        # With a rate this high, the labels alone soon make the student overconfident.
        options = {"epochs": 6, "settings": {"shrink.distill": share, "shrink.lr": 0.02}}
        small = shrink(teacher, train, **options).model
        distances.append((small(inputs).softmax(1) - teacher(inputs).softmax(1)).abs().mean())
    assert distances[0] < 0.5 * distances[1]


def test_an_untrained_original_does_not_hold_its_student_back():
    inputs = torch.randn(256, 8)
    train = batches_of(inputs, 3 * inputs[:, :1])
    result = shrink(mlp(8, 64, 1), train, loss=F.mse_loss, epochs=10, settings={"shrink.lr": 0.02})
    assert -result.small.metric < 0.05 * -result.original.metric


def test_a_loss_that_blows_up_is_named():
    with pytest.raises(cafenet.TrainingDiverged, match=r"shrink\.lr"):
        shrink(mlp(8, 32, 3), blobs(320), optimizer=lambda each: torch.optim.SGD(each, 1e30))


def test_after_a_short_training_the_statistics_are_those_of_the_final_weights(monkeypatch):
    monkeypatch.setattr("cafenet.methods.fine_tuning.has_improved", lambda *_: True)
    model, train = mlp(8, 32, 3).insert(1, torch.nn.BatchNorm1d(32)), blobs()
    first, norm, *_ = shrink(model, train).model
    features = first(torch.cat([inputs for inputs, _ in train]))
    torch.testing.assert_close(norm.running_mean, features.mean(dim=0))


def test_a_block_weight_without_distillation_is_refused():
    with pytest.raises(cafenet.InputError, match=r"with shrink\.distill=0"):
        shrink(mlp(8, 32, 3), blobs(), settings={"shrink": {"distill": 0.0, "block_weight": 9.0}})
