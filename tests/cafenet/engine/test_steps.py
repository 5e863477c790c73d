import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cafenet
from cafenet.engine.distributed import Ranks
from cafenet.engine.hardware import Hardware, Runtime
from cafenet.engine.muon import Muon, orthogonalised
from cafenet.engine.optimizer import Optimizer, rate_factor
from cafenet.methods.supernet_steps import MaskedStep, MinMinStep, supernet_step
from cafenet.methods.supernet_training import width_sampler
from cafenet.recipes.schema import SupernetSettings, TrainingSettings
from experiments.cut_check import randomise
from tests.support import Wired, chain, conv, image_task

RUNTIME = Runtime(Hardware(torch.device("cpu"), bf16=False))
WIDTHS = {"0.0": 24}
BINS_OF_PATTERN = [[1, 1, 1, 0], [1, 1, 0, 1], [1, 0, 1, 1]]


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def loss_of(step, batch, seed=0):
    return step(step.prepare(batch, np.random.default_rng(seed)))


def batch_and_net(seed=0):
    torch.manual_seed(seed)
    images, labels = torch.randn(8, 3, 4, 4), torch.arange(8) % 3
    return images, labels, cafenet.Supernet(chain(3, 32), images, bin_size=8)


def test_only_the_pattern_of_least_loss_gets_gradients():
    winners = set()
    for seed in range(8):
        images, labels, net = batch_and_net(seed)
        losses = [F.cross_entropy(net.extract(WIDTHS, each)(images), labels) for each in range(3)]
        winner = int(torch.stack(losses).argmin())
        step = MinMinStep(net, cross_entropy, lambda rng: WIDTHS, Ranks())
        loss = loss_of(step, (images, labels))
        loss.backward()
        torch.testing.assert_close(loss, losses[winner])
        used = net.model[0][0].weight.grad.reshape(4, -1).any(dim=1)
        assert used.tolist() == BINS_OF_PATTERN[winner]
        winners.add(winner)
    assert len(winners) > 1


@pytest.mark.parametrize("step", ["sliced", "masked"])
def test_a_random_pattern_learns_whatever_its_loss(step):
    images, labels, net = batch_and_net()
    settings, trained = SupernetSettings(pattern="random", step=step), set()
    step = supernet_step(
        net, image_task(images, labels), lambda rng: WIDTHS, WIDTHS, RUNTIME, settings
    )
    for seed in range(12):
        loss = loss_of(step, (images, labels), seed)
        (gradient,) = torch.autograd.grad(loss, net.model[0][0].weight)
        trained.add(tuple(gradient.reshape(4, -1).any(dim=1).tolist()))
    assert trained == set(map(tuple, BINS_OF_PATTERN))


@pytest.mark.parametrize("step", ["sliced", "masked"])
def test_the_patterns_compete_in_their_share_of_the_steps(step):
    images, labels, net = batch_and_net()
    settings, rng = SupernetSettings(min_min_share=0.25, step=step), np.random.default_rng(0)
    step = supernet_step(
        net, image_task(images, labels), lambda rng: WIDTHS, WIDTHS, RUNTIME, settings
    )
    draws = [step.prepare((images, labels), rng)[1] for _ in range(200)]
    patterns = [len(each if torch.is_tensor(each) else each[1]) for each in draws]
    assert set(patterns) == {1, 3}
    assert 35 < patterns.count(3) < 65


def test_in_a_sandwich_only_the_widest_network_sees_the_labels():
    images, labels, _ = batch_and_net()
    net = cafenet.Supernet(chain(3, 32), images, offset=0)
    settings = SupernetSettings(sandwich=True, label_smoothing=0)
    step = supernet_step(
        net, image_task(images, labels), lambda rng: WIDTHS, {"0.0": 8}, RUNTIME, settings
    )
    widest, drawn, narrowest = (net.extract({"0.0": width})(images) for width in (32, 24, 8))
    students = (each.log_softmax(1) for each in (narrowest, drawn, drawn))
    taught = sum(F.kl_div(each, widest.softmax(1), reduction="batchmean") for each in students)
    expected = (F.cross_entropy(widest, labels) + taught) / 4
    torch.testing.assert_close(loss_of(step, (images, labels)), expected)


def test_muon_evens_out_the_singular_values_of_each_matrix():
    shapes = [(4, 10, 3), (30, 2, 2), (4, 10, 3), (5, 10, 2, 2)]
    kernels = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    for power, kernel in enumerate(kernels):
        kernel.grad = torch.randn_like(kernel) * 10**power
    Muon(kernels, lr=1).step()
    for kernel in kernels:
        matrix, result = kernel.grad.flatten(1), -kernel.detach().flatten(1)
        left, _, right = torch.linalg.svd(matrix, full_matrices=False)
        values = left.T @ result @ right.T
        torch.testing.assert_close(values, values.diag().diag(), atol=1e-4, rtol=0)
        assert 0.6 < values.diag().min() <= values.diag().max() < 1.25


@pytest.mark.parametrize("rank", [1, 8])
def test_muon_maps_each_singular_value_by_the_quintic_three_times(rank):
    matrix = torch.randn(8, rank) @ torch.randn(rank, 72)
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    expected = (left * values @ right).float()
    torch.testing.assert_close(orthogonalised(matrix[None])[0], expected, atol=1e-4, rtol=0)


def gated_concatenation():
    parts = {"a": conv(16, 32, 3, groups=16), "b": conv(32, 16)}
    return Wired(lambda m, x: torch.cat([x * m.b(m.a(x)).sigmoid(), x], 1), 32, **parts)


@pytest.mark.parametrize(
    "build", [lambda: cafenet.create_model("resnet20@0.5"), gated_concatenation]
)
@pytest.mark.parametrize("offset", [0, 1])
def test_the_masked_step_equals_the_sliced_one(build, offset):
    images, labels = torch.randn(8, 3, 8, 8), torch.arange(8) % 3
    net = randomise(cafenet.Supernet(build(), images, offset))
    statistics = [buffer.clone() for buffer in net.buffers()]
    for seed in range(3):
        outcomes = []
        for kind in (MinMinStep, MaskedStep):
            step = kind(net, cross_entropy, net.sample, Ranks())
            loss = loss_of(step, (images.double(), labels), seed)
            outcomes.append((loss, torch.autograd.grad(loss, list(net.parameters()))))
        torch.testing.assert_close(*outcomes)
    torch.testing.assert_close(list(net.buffers()), statistics)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
@pytest.mark.parametrize("decay_unused", [False, True])
def test_unused_channels_decay_only_on_request(optimizer, decay_unused):
    images, labels, net = batch_and_net()
    weight = net.model[0][0].weight
    before = weight.detach().clone()
    F.cross_entropy(net(images, WIDTHS), labels).backward()
    Optimizer(net, TrainingSettings(optimizer=optimizer), decay_unused).step()
    assert not torch.equal(weight[:24], before[:24])
    assert (weight[24:].norm() < before[24:].norm()) == decay_unused


def test_the_rate_warms_up_and_decays():
    linear, cosine = (TrainingSettings(warmup=0.2, decay=decay) for decay in ("linear", "cosine"))
    steps = (0, 1, 2, 4, 6)
    assert [rate_factor(step, 10, linear) for step in steps] == [0.5, 1, 1, 0.75, 0.5]
    assert rate_factor(4, 10, cosine) == pytest.approx(0.8536, abs=1e-4)


def test_a_layer_may_get_its_first_gradient_late():
    layers = torch.nn.ModuleList([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)])
    optimizer = Optimizer(layers, TrainingSettings(weight_decay=0.0), decay_unused=True)
    start = layers[1].weight.detach().clone()
    for used in (layers[:1], layers):
        sum(layer(torch.ones(2)).sum() for layer in used).backward()
        optimizer.step()
    # Nesterov's first step on a gradient of 1, at a rate of 0.1 and a momentum of 0.9.
    torch.testing.assert_close(layers[1].weight, start - 0.19)


@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_a_share_of_the_draws_lands_on_the_budget(share):
    net = cafenet.Supernet(chain(3, *[64] * 6), torch.zeros(2, 3, 4, 4), align=2)
    constraints, rng = net._constraints("80%"), np.random.default_rng(0)
    draw = width_sampler(net.space(0.1), constraints, share)
    loads = np.array([net.flops(draw(rng)) / constraints.limits["flops"] for _ in range(200)])
    assert np.mean((loads > 0.9) & (loads <= 1)) == pytest.approx(share, abs=0.08)
