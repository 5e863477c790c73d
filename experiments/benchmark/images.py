"""The image workloads. Their originals are still to be trained."""

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassJaccardIndex
from torchvision.io import decode_image
from transformers import AutoModel

from experiments.benchmark.workload import Batches, Workload

_CAMVID_CLASSES = 11
_VOID = 11


def timm_on_cifar10(data: Path, name: str) -> Workload:
    torch.manual_seed(0)
    model = timm.create_model(name, pretrained=True, num_classes=10)
    train = DataLoader(_cifar(data / "data_batch_1.bin", 5_000), batch_size=64, shuffle=True)
    validation, test = (
        DataLoader(_cifar(data / file, 10_000), batch_size=100)
        for file in ("data_batch_2.bin", "test_batch.bin")
    )
    return Workload(model, train, validation, {"test": test}, accuracy, F.cross_entropy)


def dinov2_on_cifar10(data: Path) -> Workload:
    """With a linear head, which is fitted to the frozen features of the training images."""
    torch.manual_seed(0)
    model = _Classifier(AutoModel.from_pretrained("facebook/dinov2-small").eval())
    train, validation, test = (
        DataLoader(_cifar(data / file, 1_024, side=112), batch_size=32)
        for file in ("data_batch_1.bin", "data_batch_2.bin", "test_batch.bin")
    )
    with torch.no_grad():
        pairs = [(model.backbone(images).pooler_output, labels) for images, labels in train]
    features, labels = map(torch.cat, zip(*pairs, strict=True))
    optimizer = torch.optim.AdamW(model.head.parameters())
    for _ in range(200):
        optimizer.zero_grad()
        F.cross_entropy(model.head(features), labels).backward()
        optimizer.step()
    return Workload(model, train, validation, {"test": test}, accuracy, F.cross_entropy)


class _Classifier(nn.Module):
    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(backbone.config.hidden_size, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.backbone(images).pooler_output)


def unet_on_camvid(data: Path) -> Workload:
    torch.manual_seed(0)
    model = import_module("examples.unet").UNet(_CAMVID_CLASSES)
    train, validation, test = (
        DataLoader(_camvid(data / split), batch_size=8, shuffle=split == "train")
        for split in ("train", "val", "test")
    )
    loss = nn.CrossEntropyLoss(ignore_index=_VOID)
    return Workload(model, train, validation, {"test": test}, mean_iou, loss)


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


def _cifar(file: Path, count: int, side: int = 64) -> TensorDataset:
    pixels, labels = (each[:count] for each in cifar_records(file))
    return TensorDataset(F.interpolate(pixels / 255 * 4 - 2, side, mode="bilinear"), labels)


def _camvid(folder: Path) -> TensorDataset:
    files = (sorted((folder / kind).iterdir()) for kind in ("images", "masks"))
    images, masks = (torch.stack([decode_image(str(file)) for file in each]) for each in files)
    return TensorDataset(images / 128 - 1, masks[:, 0].long())
