"""Saliency and metrics of a model's outputs and the labels."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from cafenet.tasks.batch import Model, upcast
from cafenet.tasks.calls import Metric, guarded
from cafenet.zoo.classifier import logits_of

_AUXILIARY_WEIGHT = 0.4


@dataclass(frozen=True)
class Objective:
    own_loss: Metric | None = None
    own_metric: Metric | None = None

    def loss(self, label_smoothing: float = 0.0, class_dim: int = 1) -> Metric:
        def cross_entropy(outputs: Any, labels: torch.Tensor) -> torch.Tensor:
            logits, auxiliary = logits_of(outputs), getattr(outputs, "aux_logits", None)
            logits = logits.movedim(class_dim, 1)
            targets = labels if labels.is_floating_point() else labels.long()
            loss = F.cross_entropy(upcast(logits), targets, label_smoothing=label_smoothing)
            if auxiliary is None:
                return loss
            return loss + _AUXILIARY_WEIGHT * cross_entropy(auxiliary, labels)

        return guarded(self.own_loss) if self.own_loss else cross_entropy


def accuracy(outputs: Any, labels: torch.Tensor) -> torch.Tensor:
    return (logits_of(outputs).argmax(dim=1) == labels).float().mean() * 100


@torch.no_grad()
def mean_over(model: Model, batches: Iterable[tuple[Any, torch.Tensor]], metric: Metric) -> float:
    """For a metric that is a mean over the examples."""
    means, sizes = [], []
    for inputs, labels in batches:
        means.append(metric(model(inputs), labels))
        sizes.append(len(labels))
    # Read only now, so that the device never waits between batches.
    return sum(float(mean) * size for mean, size in zip(means, sizes, strict=True)) / sum(sizes)
