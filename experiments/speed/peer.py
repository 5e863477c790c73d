"""NVIDIA Model Optimizer's AutoNAS, with the usual torchvision data pipeline."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import cafenet

RATIOS = (0.25, 0.5, 0.75, 1.0)


def autonas_supernet(model: str, ratios: tuple[float, ...] = RATIOS) -> nn.Module:
    """Each of its forward passes in train mode samples new widths."""
    with warnings.catch_warnings(action="ignore"):
        import modelopt.torch.nas as nas

    features = {"*": {"features_ratio": ratios, "feature_divisor": 8}}
    config = {
        "nn.Conv2d": {"*": {"channels_ratio": ratios, "channel_divisor": 8, "kernel_size": ()}},
        "nn.BatchNorm2d": features,
        "nn.Linear": features,
        "nn.Sequential": None,
    }
    return nas.convert(cafenet.create_model(model), [("autonas", config)])


def reseed(seed: int) -> None:
    from modelopt.torch.utils.random import _get_generator

    _get_generator(seed + 1)


def current_widths(supernet: nn.Module) -> dict[str, int]:
    layers = supernet.named_modules()
    return {name: layer.out_channels for name, layer in layers if isinstance(layer, nn.Conv2d)}


@torch.no_grad()
def sampled_widths(model: str, count: int) -> list[dict[str, int]]:
    """The widths of its first forward passes after `reseed(0)`, for CafeNet to run as well."""
    supernet, widths = autonas_supernet(model).train(), []
    reseed(0)
    for _ in range(count):
        supernet(torch.zeros(2, 3, 32, 32))
        widths.append(current_widths(supernet))
    return widths


class _Pictures(Dataset[Any]):
    def __init__(self, path: Path, count: int, augmented: bool) -> None:
        with np.load(path) as arrays:
            self._pixels, self._labels = arrays["x_train"][:count], arrays["y_train"][:count]
        changes = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip()]
        as_input = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
        self._transform = transforms.Compose(changes * augmented + as_input)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> Any:
        return self._transform(Image.fromarray(self._pixels[index])), self._labels[index]


def usual_loader(path: Path, count: int, training: bool, batch_size: int = 128) -> DataLoader[Any]:
    return DataLoader(_Pictures(path, count, training), batch_size, shuffle=training)
