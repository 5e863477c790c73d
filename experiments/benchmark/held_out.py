"""Two models that show whether the defaults carry over. Nothing is ever chosen by their results."""

from importlib import import_module
from pathlib import Path

import torch
from torch import nn

from experiments.benchmark.images import timm_on_cifar10
from experiments.benchmark.workload import Workload

_GROUPS = 8


def group_norm_resnet(data: Path) -> Workload:
    """A pretrained ResNet-18. Each group norm starts from its batch norm's scale and shift."""
    workload = timm_on_cifar10(data, "resnet18.a1_in1k")
    for name, layer in list(workload.original.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            norm = nn.GroupNorm(_GROUPS, layer.num_features)
            norm.weight, norm.bias = layer.weight, layer.bias
            workload.original.set_submodule(name, norm)
    return workload


def edgenext(data: Path) -> Workload:
    return timm_on_cifar10(data, "edgenext_xx_small.in1k")


def fit_in_bf16(workload: Workload, epochs: int = 5) -> None:
    @torch.autocast("cpu", torch.bfloat16)
    def batch_loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return workload.forward(model, batch)[0]

    model = workload.original.to(memory_format=torch.channels_last)
    import_module("examples.plain_training").fit_batches(model, workload.train, batch_loss, epochs)
