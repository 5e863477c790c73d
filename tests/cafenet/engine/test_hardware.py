import copy

import pytest
import torch
from torch import nn

from cafenet.engine.hardware import Hardware
from supernet.tensors import Inputs
from tests.support import blobs, chain, mlp, shrink

CPU = Hardware(torch.device("cpu"), bf16=False)


@pytest.mark.parametrize("channels", [2, 4, 12])
@pytest.mark.parametrize("side", [7, 8])
def test_narrow_strided_shortcuts_get_right_gradients_channels_last(channels, side):
    layer, images = nn.Conv2d(channels, 8, 1, stride=2), torch.randn(64, channels, side, side)
    exact = copy.deepcopy(layer).double()
    exact(images.double()).square().sum().backward()
    with CPU.training(CPU.place(layer)):
        layer(images.contiguous(memory_format=torch.channels_last)).square().sum().backward()
    torch.testing.assert_close(layer.weight.grad, exact.weight.grad.float(), rtol=1e-3, atol=1e-2)
    assert layer.stride == (2, 2)
    assert layer(images).shape == (64, 8, 4, 4)


class Viewing(nn.Conv2d):
    def forward(self, images):
        return super().forward(images).view(len(images), -1)


def test_a_model_that_views_its_features_trains_channels_first():
    images = Inputs.of(torch.randn(2, 3, 4, 4))
    assert CPU.suited_to(chain(3, 8), images).memory_format == torch.channels_last
    assert CPU.suited_to(Viewing(3, 8, 3), images).memory_format == torch.contiguous_format


@pytest.mark.parametrize(("stride", "is_exact"), [(2, True), (1, False)])
def test_only_slow_depthwise_layers_leave_bf16(stride, is_exact):
    hardware, layer = Hardware(torch.device("cpu"), bf16=True), nn.Conv2d(8, 8, 3, stride, groups=8)
    images = torch.randn(2, 8, 8, 8).bfloat16()
    with hardware.training(layer), hardware.autocast():
        outputs = layer(images)
    assert torch.equal(outputs, layer(images.float()).bfloat16()) == is_exact
    assert "_conv_forward" not in vars(layer)


def test_a_norm_keeps_its_statistics_only_if_all_of_it_is_frozen():
    model = chain(3, 8, 8)
    model[0][1].requires_grad_(False)
    model[1][1].weight.requires_grad_(False)
    with CPU.training(model):
        assert [model[0][1].training, model[1][1].training] == [False, True]


@pytest.mark.parametrize("bf16", [False, True])
def test_products_round_only_with_bf16_and_only_within_the_block(bf16):
    products = torch.backends.mkldnn.matmul
    before = products.fp32_precision
    with pytest.raises(KeyError), Hardware(torch.device("cpu"), bf16).bf16_matmul():
        raise KeyError(within := products.fp32_precision)
    assert within == ("bf16" if bf16 else before)
    assert products.fp32_precision == before != "bf16"


@pytest.mark.parametrize(("tokens", "is_fused"), [(16, False), (256, True)])
def test_quick_products_unfuse_only_short_attention(tokens, is_fused):
    query = torch.randn(1, 2, tokens, 8, requires_grad=True)
    with Hardware(torch.device("cpu"), bf16=True).bf16_matmul():
        quick = nn.functional.scaled_dot_product_attention(query, key=query, value=query)
    assert ("Flash" in quick.grad_fn.name()) == is_fused
    exact = (query @ query.mT / 8**0.5).softmax(-1) @ query
    torch.testing.assert_close(quick, exact, rtol=0.05, atol=0.05)


def test_rounded_products_leave_the_precision_flags_readable_and_inherited(monkeypatch):
    products = (torch.backends.mkldnn.matmul, torch.backends.cuda.matmul)
    with Hardware(torch.device("cpu"), bf16=True).bf16_matmul():
        assert torch.get_float32_matmul_precision() == "medium"
    assert torch.get_float32_matmul_precision() == "highest"
    with monkeypatch.context() as flags:
        flags.setattr(torch.backends, "fp32_precision", "tf32")
        shrink(mlp(8, 16, 3), blobs(32), epochs=0, settings={"precision": "bf16"})
        assert [each.fp32_precision for each in products] == ["tf32", "tf32"]
    assert [each.fp32_precision for each in products] == ["none", "none"]


@pytest.mark.parametrize(
    ("input_shift", "output_shift", "is_free", "bf16"),
    [(0, 0, True, True), (2000, 0, True, False), (0, 2000, True, False), (2000, 0, False, True)],
)
def test_auto_leaves_bf16_where_three_digits_are_too_few(input_shift, output_shift, is_free, bf16):
    layer, inputs = nn.Linear(4, 1), torch.randn(64, 4)
    nn.init.constant_(layer.bias, output_shift)
    inputs[:, 0] += input_shift
    targets = layer(inputs).detach() + 0.1 * torch.randn(64, 1)

    def loss(model):
        return nn.functional.mse_loss(model(inputs).float(), targets)

    hardware = Hardware(torch.device("cpu"), bf16=True, is_precision_free=is_free)
    # The inputs must tell by themselves, since an untrained model's loss would not.
    suited = hardware.suited_to(layer, Inputs.of(inputs), None if input_shift else loss)
    assert suited.bf16 == bf16
