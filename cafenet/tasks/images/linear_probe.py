"""Fit a new classifier to a trained model's features, so that the model has an accuracy to keep."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from cafenet.tasks.images.sets import Batch, Data, Split
from supernet.tensors import copied

_ITERATIONS = 100
_PROBED_IMAGES = 5_000
_PROBED_IMAGES_PER_CLASS = 20


def probed_images(data: Data) -> Split:
    count = max(_PROBED_IMAGES, _PROBED_IMAGES_PER_CLASS * len(data.classes))
    order = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(0))
    return data.train.take(order[:count])


def fit_on_features(
    model: nn.Module, classifier: str, batches: Iterable[Batch], device: torch.device
) -> None:
    """By logistic regression. All other layers stay as they are."""
    features, labels = _features(copied(model).to(device).eval(), classifier, batches, device)
    layer: Any = model.get_submodule(classifier)
    centre = features.mean(dim=0) * (layer.bias is not None)
    scale = (features - centre).square().mean().sqrt().clamp(min=1e-12)
    features = (features - centre) / scale
    weight = torch.zeros(len(layer.weight), features.shape[1], requires_grad=True)
    bias = torch.zeros(len(layer.weight), requires_grad=layer.bias is not None)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        # A prior under which each logit starts with a variance of a few units.
        penalty = weight.square().sum() * features.shape[1] / (16 * len(labels))
        total = F.cross_entropy(F.linear(features, weight, bias), labels) + penalty
        total.backward()
        return total

    optimizer.step(loss)
    with torch.no_grad():
        kernel = layer.weight[0, 0].numel()
        shape = (*weight.shape, *[1] * (layer.weight.ndim - 2))
        layer.weight.copy_((weight / scale / kernel).view(shape))
        if layer.bias is not None:
            layer.bias.copy_(bias - weight @ centre / scale)


@torch.no_grad()
def _features(
    model: nn.Module, classifier: str, batches: Iterable[Batch], device: torch.device
) -> Batch:
    layer = model.get_submodule(classifier)
    features: list[torch.Tensor] = []
    labels: list[torch.Tensor] = []

    def note(_: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        # A classifier that sees several positions is followed by their mean.
        read = args[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else args[0]
        features.append(read.reshape(len(read), -1, read.shape[-1]).mean(dim=1).cpu())

    layer.register_forward_pre_hook(note)
    for inputs, its_labels in batches:
        model(inputs.to(device))
        labels.append(its_labels.cpu())
    return torch.cat(features), torch.cat(labels)
