"""EfficientNet (Tan and Le, 2019) at any depth and width, from torchvision's blocks."""

from typing import NamedTuple

from torch import nn

from cafenet.zoo.cifar import restem


class Member(NamedTuple):
    depth: float
    width: float
    resolution: int
    dropout: float


MEMBERS = {
    "b0": Member(1.0, 1.0, 224, 0.2),
    "b1": Member(1.1, 1.0, 240, 0.2),
    "b2": Member(1.2, 1.1, 260, 0.3),
    "b3": Member(1.4, 1.2, 300, 0.3),
    "b4": Member(1.8, 1.4, 380, 0.4),
    "b5": Member(2.2, 1.6, 456, 0.4),
    "b6": Member(2.6, 1.8, 528, 0.5),
    "b7": Member(3.1, 2.0, 600, 0.5),
    "cifar": Member(1.0, 1.0, 32, 0.2),
}

_STEM_CHANNELS = 32
_EXPANSION_KERNEL_STRIDE_CHANNELS_BLOCKS = (
    (1, 3, 1, 16, 1),
    (6, 3, 2, 24, 2),
    (6, 5, 2, 40, 2),
    (6, 3, 2, 80, 3),
    (6, 5, 1, 112, 3),
    (6, 5, 2, 192, 4),
    (6, 3, 1, 320, 1),
)


def efficientnet(
    name: str, num_classes: int, in_channels: int, depth: float, width: float
) -> nn.Module:
    """The CIFAR variant has no stride in the stem and in the second stage."""
    from torchvision.models.efficientnet import EfficientNet, MBConvConfig

    member, is_cifar = MEMBERS[name], name == "cifar"
    stages, inputs = [], _STEM_CHANNELS
    for number, row in enumerate(_EXPANSION_KERNEL_STRIDE_CHANNELS_BLOCKS, start=1):
        expansion, kernel, stride, channels, blocks = row
        stride = 1 if is_cifar and number == 2 else stride
        scaling = {"width_mult": member.width * width, "depth_mult": member.depth * depth}
        stages.append(MBConvConfig(expansion, kernel, stride, inputs, channels, blocks, **scaling))
        inputs = channels
    model = EfficientNet(stages, member.dropout, num_classes=num_classes)
    # torchvision's weights grow as the classes get fewer: with ten, the first loss is above 6.
    model.classifier[-1].reset_parameters()
    return restem(model, in_channels, stride=1 if is_cifar else 2)
