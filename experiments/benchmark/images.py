"""The image workloads. Their originals are still to be trained."""

from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassJaccardIndex
from torchvision.io import decode_image

from cafenet.engine.hardware import Hardware
from experiments.benchmark.workload import Batches, Workload

_SIDE = 64
_CAMVID_CLASSES = 11
_VOID = 11
_GROUPS = 8


def timm_on_cifar10(data: Path, name: str) -> Workload:
    torch.manual_seed(0)
    model = timm.create_model(name, pretrained=True, num_classes=10)
    train = DataLoader(_cifar(data / "data_batch_1.bin", 5_000), batch_size=64, shuffle=True)
    validation, test = (
        DataLoader(_cifar(data / file, 10_000), batch_size=100)
        for file in ("data_batch_2.bin", "test_batch.bin")
    )
    return Workload(model, train, validation, {"test": test}, accuracy, F.cross_entropy)


def group_norm_resnet(data: Path) -> Workload:
    """A pretrained ResNet-18. Each group norm starts from its batch norm's scale and shift."""
    workload = timm_on_cifar10(data, "resnet18.a1_in1k")
    for name, layer in list(workload.original.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            norm = nn.GroupNorm(_GROUPS, layer.num_features)
            norm.weight, norm.bias = layer.weight, layer.bias
            workload.original.set_submodule(name, norm)
    return workload


def unet_on_camvid(data: Path) -> Workload:
    torch.manual_seed(0)
    model = import_module("examples.unet").UNet(_CAMVID_CLASSES)
    train, validation, test = (
        DataLoader(_camvid(data / split), batch_size=8, shuffle=split == "train")
        for split in ("train", "val", "test")
    )
    loss = nn.CrossEntropyLoss(ignore_index=_VOID)
    return Workload(model, train, validation, {"test": test}, mean_iou, loss)


def fit(workload: Workload, epochs: int = 5) -> None:
    hardware, plain = Hardware.choose("cpu", "fp32"), import_module("examples.plain_training")
    with hardware.training(hardware.place(workload.original)):
        plain.fit(workload.original, workload.train, workload.loss, epochs)


def accuracy(model: nn.Module, batches: Batches) -> float:
    hits = torch.cat([model(images).argmax(dim=1) == labels for images, labels in batches])
    return 100 * hits.double().mean().item()


def mean_iou(model: nn.Module, batches: Batches) -> float:
    metric = MulticlassJaccardIndex(_CAMVID_CLASSES, ignore_index=_VOID)
    for images, masks in batches:
        metric.update(model(images), masks)
    return 100 * metric.compute().item()


def cifar_records(file: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """The pixels, channels first, and the labels."""
    records = torch.from_numpy(np.fromfile(file, np.uint8)).view(-1, 3073)
    return records[:, 1:].view(-1, 3, 32, 32), records[:, 0].long()


@cache
def _cifar(file: Path, count: int) -> TensorDataset:
    pixels, labels = (each[:count] for each in cifar_records(file))
    return TensorDataset(F.interpolate(pixels / 255 * 4 - 2, _SIDE, mode="bilinear"), labels)


def _camvid(folder: Path) -> TensorDataset:
    files = (sorted((folder / kind).iterdir()) for kind in ("images", "masks"))
    images, masks = (torch.stack([decode_image(str(file)) for file in each]) for each in files)
    return TensorDataset(images / 128 - 1, masks[:, 0].long())
