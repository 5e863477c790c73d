"""Saliency and metrics of a model's outputs and the labels."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from cafenet.tasks.batch import Model
from cafenet.zoo.classifier import logits_of
from supernet.tensors import map_tensors, tensors_in

_AUXILIARY_WEIGHT = 0.4

Metric = Callable[[Any, Any], Any]
"""From a model's outputs and the labels to one number. A loss has the same form."""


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


def class_dims(logits: torch.Tensor, labels: Any) -> tuple[int, ...]:
    """Where `logits` may hold a score for each class of integer `labels`.

    That is dimension 1 for classes and masks, and the last one for tokens.
    """
    if not torch.is_tensor(labels) or labels.is_floating_point() or logits.ndim < 2:
        return ()
    sizes = {dim: logits.shape[dim] for dim in sorted({1, logits.ndim - 1})}
    dims = tuple(
        dim for dim in sizes if sizes[dim] > 1 and logits.select(dim, 0).shape == labels.shape
    )
    # Images have their channels first, even where they are as many as the pixels in a row.
    return dims[:1] if logits.ndim > 3 else dims


def upcast(outputs: Any) -> Any:
    """With fp32 in place of 16-bit floats."""
    halves = (torch.bfloat16, torch.float16)
    return map_tensors(lambda each: each.float() if each.dtype in halves else each, outputs)


def guarded(metric: Metric) -> Metric:
    """A user's function gets fp32 outside autocast, and a module also follows the device."""
    own = copy.deepcopy(metric) if isinstance(metric, nn.Module) else metric

    def call(outputs: Any, labels: Any) -> Any:
        device = tensors_in(outputs)[0].device
        if isinstance(own, nn.Module):
            own.to(device)
        with torch.autocast(device.type, enabled=False):
            return own(upcast(outputs), labels)

    return call


def portable(metric: Metric) -> Metric:
    """As `guarded`. One that fails on a device, as scikit-learn's do, gets tensors on the CPU."""
    own = guarded(metric)

    def call(outputs: Any, labels: Any) -> Any:
        try:
            return own(outputs, labels)
        except (RuntimeError, TypeError):
            if tensors_in(outputs)[0].is_cpu:
                raise
            return own(*map_tensors(torch.Tensor.cpu, (outputs, labels)))

    return call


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
