"""The usual networks for 32-pixel images, as ordinary modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


def scaled(count: int, ratio: float) -> int:
    return max(1, round(count * ratio))


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class PooledClassifier(nn.Module):
    def __init__(self, features: Sequence[nn.Module], channels: int, num_classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(*features)
        self.classifier = nn.Linear(channels, num_classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.features(images).mean((2, 3)))


def resnet(
    blocks: int, num_classes: int, in_channels: int, depth: float, width: float
) -> nn.Module:
    """He et al. (2016), with 1x1 projection shortcuts."""
    from torchvision.models.resnet import BasicBlock

    channels = scaled(16, width)
    layers = [*_conv_norm(in_channels, channels, 3), nn.ReLU(inplace=True)]
    for stage in range(3):
        for block in range(scaled(blocks, depth)):
            outputs, stride = scaled(16 << stage, width), 2 if stage and not block else 1
            shortcut = nn.Sequential(*_conv_norm(channels, outputs, 1, 2)) if stride > 1 else None
            layers.append(BasicBlock(channels, outputs, stride, shortcut))
            channels = outputs
    return PooledClassifier(layers, channels, num_classes)


def vgg(
    depths: Sequence[int], num_classes: int, in_channels: int, depth: float, width: float
) -> nn.Module:
    """Simonyan and Zisserman (2015), with batch norm, global pooling and one linear layer."""
    layers: list[nn.Module] = []
    for repeats, channels in zip(depths, (64, 128, 256, 512, 512), strict=True):
        if layers:
            # Rounding up lets images under 16 pixels through.
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        for _ in range(scaled(repeats, depth)):
            layers += [*_conv_norm(in_channels, scaled(channels, width), 3), nn.ReLU(inplace=True)]
            in_channels = scaled(channels, width)
    return PooledClassifier(layers, in_channels, num_classes)


def mobilenet_v2(num_classes: int, in_channels: int, depth: float, width: float) -> nn.Module:
    """Sandler et al. (2018), without the stem's and the second stage's stride."""
    from torchvision.models import MobileNetV2

    expansion_channels_blocks_stride = [
        [1, 16, 1, 1],
        [6, 24, 2, 1],
        [6, 32, 3, 1],
        [6, 64, 4, 2],
        [6, 96, 3, 1],
        [6, 160, 3, 2],
        [6, 320, 1, 1],
    ]
    for stage in expansion_channels_blocks_stride:
        stage[2] = scaled(stage[2], depth)
    model = MobileNetV2(num_classes, width, expansion_channels_blocks_stride)
    return restem(model, in_channels, stride=1)


def restem(model: Any, in_channels: int, stride: int) -> nn.Module:
    """Give a torchvision model's first convolution other inputs and another stride."""
    stem = model.features[0]
    stem[0] = nn.Conv2d(in_channels, stem[0].out_channels, 3, stride, padding=1, bias=False)
    return model
