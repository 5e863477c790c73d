"""The loss that training lowers, and the measures that networks are judged by."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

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

        return guarded(self.own_loss) if self.own_loss else cross_entropy


def guarded(measure: Measure) -> Measure:
    """A user's function gets fp32 outside autocast, and a module also follows the device."""
    own = copy.deepcopy(measure) if isinstance(measure, nn.Module) else measure

    def call(outputs: Any, labels: torch.Tensor) -> Any:
        if isinstance(own, nn.Module):
            own.to(labels.device)
        widened = tree_map_only(
            torch.Tensor,
            lambda each: each.float() if each.dtype == torch.bfloat16 else each,
            outputs,
        )
        with torch.autocast(labels.device.type, enabled=False):
            return own(widened, labels)

    return call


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
