"""The loss that training lowers, and the measures that networks are judged by."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from cafenet.data.sets import Batch
from cafenet.zoo.classifier import logits_of

_AUXILIARY_WEIGHT = 0.4

Measure = Callable[[Any, torch.Tensor], Any]
"""From a model's outputs and the labels to a mean over the batch."""


@dataclass(frozen=True)
class Objective:
    own_loss: Measure | None = None
    own_metric: Measure | None = None

    def loss(self, label_smoothing: float) -> Measure:
        def cross_entropy(outputs: Any, labels: torch.Tensor) -> torch.Tensor:
            loss = F.cross_entropy(
                logits_of(outputs).float(), labels, label_smoothing=label_smoothing
            )
            auxiliary = getattr(outputs, "aux_logits", None)
            return (
                loss
                if auxiliary is None
                else loss + _AUXILIARY_WEIGHT * cross_entropy(auxiliary, labels)
            )

        return self.own_loss or cross_entropy


def accuracy(outputs: Any, labels: torch.Tensor) -> torch.Tensor:
    return (logits_of(outputs).argmax(dim=1) == labels).float().mean() * 100


@torch.no_grad()
def mean_over(model: Callable[[Any], Any], batches: Iterable[Batch], measure: Measure) -> float:
    means, sizes = [], []
    for inputs, labels in batches:
        means.append(measure(model(inputs), labels))
        sizes.append(len(labels))
    # Read only now, so that the device never waits between batches.
    return sum(float(mean) * size for mean, size in zip(means, sizes, strict=True)) / sum(sizes)
