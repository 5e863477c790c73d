import pytest
import timm
import torch
import torchvision
from torch import nn

from cafenet.engine.steps import without_dropout


@pytest.mark.parametrize(
    "build",
    [
        lambda: torchvision.ops.StochasticDepth(0.5, "row"),
        lambda: timm.layers.DropPath(0.5),
        lambda: nn.Dropout1d(0.5),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5),
    ],
)
def test_train_mode_is_like_eval_mode_for_a_while(build):
    layer, inputs = build(), torch.randn(16, 4, 8)
    expected = layer.eval()(inputs)
    with without_dropout(layer.train()):
        torch.testing.assert_close(layer(inputs), expected)
    assert not torch.allclose(layer(inputs), expected, atol=1e-3)
