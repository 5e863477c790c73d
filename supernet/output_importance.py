"""How much a trained model's outputs depend on each channel.

This is the first-order estimate of Molchanov et al., "Importance Estimation for Neural Network
Pruning" (2019), with random projections of the outputs in place of a loss, so it needs no labels.
The sizes of the weights are no substitute: on some pretrained models they rank worse than chance.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.overrides import TorchFunctionMode

from supernet.devices import plain_recurrence
from supernet.layout import Layout
from supernet.recording import target_of
from supernet.tensors import map_tensors, tensors_in


def output_importance(
    forward: Callable[[Any], Any],
    model: nn.Module,
    layout: Layout,
    batches: Iterable[Any],
    ignored: Collection[int],
) -> NDArray[np.float64]:
    """By atom number. `forward` runs `model`. The outputs at the places `ignored` do not count."""
    matrices = {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.ndim > 1 and name in layout.tensors
    }
    importance, generator = np.zeros(len(layout.kept([]))), torch.Generator().manual_seed(0)
    for batch in batches if matrices else ():
        with plain_recurrence(model.modules()):
            outputs = _differentiable(forward, batch, ignored)
        if not outputs:
            continue
        projection = torch.stack(
            [
                (tensor * torch.randn(tensor.shape, generator=generator).to(tensor.device)).sum()
                for tensor in outputs
            ]
        )
        gradients = torch.autograd.grad(
            projection.sum(), list(matrices.values()), materialize_grads=True
        )
        change = np.zeros_like(importance)
        for (name, matrix), gradient in zip(matrices.items(), gradients, strict=True):
            for dim, axis in layout.tensors[name]:
                rows = (matrix.detach() * gradient).movedim(dim, 0).flatten(1).sum(dim=1)
                np.add.at(change, layout.axes[axis], rows.cpu().double().numpy())
        importance += change**2
    return importance


def _differentiable(
    forward: Callable[[Any], Any], batch: Any, ignored: Collection[int]
) -> list[torch.Tensor]:
    def outputs() -> list[torch.Tensor]:
        # A tensor that was made in inference mode cannot enter a graph, but its clone can.
        results = tensors_in(forward(map_tensors(torch.clone, batch)))
        return [each for at, each in enumerate(results) if each.requires_grad and at not in ignored]

    if found := outputs():
        return found
    with _KeepingGraph():
        return outputs()


class _KeepingGraph(TorchFunctionMode):
    """Overrules the `detach` and `no_grad` of a model that was written for inference only."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        target = target_of(func)
        if target in ("detach", "data"):
            return args[0]
        if target in ("numpy", "array"):
            args = (args[0].detach(), *args[1:])
        with torch.enable_grad():
            return func(*args, **(kwargs or {}))
