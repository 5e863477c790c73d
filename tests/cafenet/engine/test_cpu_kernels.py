import pytest
import torch
from torch import nn

from cafenet.engine.hardware import Hardware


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
