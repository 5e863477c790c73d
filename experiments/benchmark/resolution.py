"""Score a model for smaller images on a workload's own."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import nn


def at_resolution(model: nn.Module, widths: Mapping[str, int]) -> nn.Module:
    height = widths.get("resolution")
    return _AtResolution(model, height) if height else model


class _AtResolution(nn.Module):
    """A model for smaller images, which takes the workload's and is scored on its masks."""

    def __init__(self, model: nn.Module, height: int) -> None:
        super().__init__()
        self.model, self.height = model, height

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        height, width = images.shape[2:]
        sides = (self.height, round(width * self.height / height))
        logits = self.model(F.interpolate(images, sides, mode="bilinear", antialias=True))
        is_map = logits.ndim == 4
        return F.interpolate(logits, (height, width), mode="bilinear") if is_map else logits
