"""The paper's pipeline over blocks and the resolution too."""

import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

import cafenet
from experiments.cut_check import counted_flops
from tests.support import TINY, chain, conv


def build():
    blocks = [BasicBlock(8, 8) for _ in range(2)]
    return nn.Sequential(conv(3, 8), *blocks, *chain(8, 8))


def test_a_budget_that_no_widths_reach_is_met_by_depth_and_resolution(stripes):
    settings = {"space.min_ratio": 1.0, "retrain.inherit": True}
    options = {"model": build, "data": stripes, "budget": "20%", "settings": settings}
    with pytest.raises(cafenet.InputError, match="below the narrowest"):
        cafenet.run(TINY, out="widths", quiet=True, **options)
    dimensions = ["width", "depth", "resolution"]
    result = cafenet.run(TINY, out="run", dimensions=dimensions, quiet=True, **options)
    found, small = result["searched"], cafenet.load("run", build)
    assert found["input_shape"] == [3, *[found["widths"]["resolution"]] * 2]
    assert found["flops"] == counted_flops(small, torch.ones(1, *found["input_shape"]))
    assert found["flops"] <= 0.2 * result["base"]["flops"]
    assert found["params"] == sum(map(torch.numel, small.parameters()))
