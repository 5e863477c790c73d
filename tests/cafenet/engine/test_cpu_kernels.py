import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import cafenet
from cafenet.engine.hardware import Hardware
from tests.support import chain

CPU = Hardware(torch.device("cpu"), bf16=False)


def images(channels, count=16, side=32):
    """Off centre, and with columns that differ, as the parts of a folded row then do."""
    pixels = torch.randn(count, channels, side, side) + torch.arange(side) / 8
    return pixels.contiguous(memory_format=torch.channels_last)


def outcome(model, inputs, penalty=False):
    inputs = inputs.clone().requires_grad_()
    outputs = model(inputs).relu_()
    loss = (outputs - torch.arange(outputs.shape[-1]) / 8).square().mean()
    if penalty:
        loss = torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()
    return [outputs, *torch.autograd.grad(loss, [inputs, *model.parameters()]), *model.buffers()]


def assert_same(actual, exact):
    for ours, theirs in zip(actual, exact, strict=True):
        assert (ours - theirs).double().norm() <= 2e-5 * theirs.double().norm()


@pytest.mark.parametrize("penalty", [False, True])
@pytest.mark.parametrize(
    ("options", "shape", "is_folded"),
    [
        ({}, (1,), True),
        ({}, (3,), True),
        ({"momentum": 0.7, "eps": 0.1}, (12,), True),
        ({"track_running_stats": False}, (8,), True),
        ({"momentum": None}, (8,), False),
        ({"affine": False}, (8,), False),
        ({}, (8, 19, 31), False),
        ({}, (16,), False),
    ],
)
def test_batch_norm_gives_what_torch_gives_in_float64(options, shape, is_folded, penalty):
    norm, inputs = nn.BatchNorm2d(shape[0], **options), images(*shape)
    for parameter in norm.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    exact = copy.deepcopy(norm).double()
    with CPU.training(norm):
        assert_same(outcome(norm, inputs, penalty), outcome(exact, inputs.double(), penalty))
        assert ("Normalise" in norm(inputs.requires_grad_()).grad_fn.name()) == is_folded
    assert "forward" not in vars(norm)


def test_a_frozen_norm_and_a_users_own_forward_are_left_alone():
    frozen, wrapped, inputs = nn.BatchNorm2d(8).requires_grad_(False), nn.BatchNorm2d(8), images(8)
    wrapped.forward = torch.neg
    with CPU.training(nn.Sequential(frozen, wrapped)):
        torch.testing.assert_close(wrapped(frozen(inputs)), -inputs / (1 + frozen.eps) ** 0.5)
    assert wrapped.forward is torch.neg


@pytest.mark.parametrize(
    ("options", "is_product"), [({}, True), ({"stride": 2}, True), ({"groups": 2}, False)]
)
def test_a_wide_pointwise_convolution_gives_the_same_as_a_product(options, is_product):
    layer, inputs = nn.Conv2d(64, 40, 1, bias=False, **options), images(64, 2, 5)
    exact = outcome(copy.deepcopy(layer).double(), inputs.double())
    with CPU.training(CPU.place(layer)):
        assert_same(outcome(layer, inputs), exact)
        with FlopCounterMode(display=False) as counter:
            layer(inputs)
    assert (torch.ops.aten.mm in counter.get_flop_counts()["Global"]) == is_product
    assert "_conv_forward" not in vars(layer)


def test_a_supernets_slices_get_the_same_gradients():
    model, inputs = chain(3, 16, 64), images(3)
    model.insert(2, nn.Conv2d(64, 64, 1, bias=False))
    net = CPU.place(cafenet.Supernet(model, inputs[:2]))
    exact, widths = copy.deepcopy(net).double(), net.uniform(0.75)
    exact(inputs.double(), widths, 1).square().sum().backward()
    with CPU.training(net):
        net(inputs, widths, 1).square().sum().backward()
    ours, theirs = (
        [torch.cat([each.grad.flatten() for each in one.parameters()])] for one in (net, exact)
    )
    assert_same(ours, theirs)


class Attention(nn.Linear):
    def forward(self, inputs):
        own = super().forward(inputs)
        mask = torch.zeros_like(own[..., :1])
        return nn.functional.scaled_dot_product_attention(own, key=own, value=own, attn_mask=mask)


@pytest.mark.parametrize(("tokens", "is_in_fp32"), [(256, True), (257, False)])
def test_short_attention_trains_in_fp32_even_when_checkpointed(tokens, is_in_fp32):
    layer, inputs = Attention(8, 8), torch.randn(1, 1, tokens, 8)
    hardware = Hardware.choose("cpu", "bf16")
    with hardware.training(layer):
        with hardware.autocast():
            outputs = torch.utils.checkpoint.checkpoint(layer, inputs, use_reentrant=False)
        outputs.sum().backward()
    assert outputs.dtype == torch.bfloat16
    assert ("Attention" not in outputs.grad_fn.name()) == is_in_fp32
    torch.testing.assert_close(outputs.float(), layer(inputs), atol=0.02, rtol=0.02)
    assert "forward" not in vars(layer)
