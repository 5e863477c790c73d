"""What a whole network costs, found without computing anything."""

from collections.abc import Sequence

import torch
from torch import nn

from supernet.tensors import Inputs
from supernet.tracing.counting import dispatched_flops

# Each weight comes with a gradient and a momentum.
_COPIES_OF_A_WEIGHT = 3


def footprint(model: nn.Module, shape: Sequence[int], batch_size: int) -> dict[str, int]:
    """FLOPs an example, parameters, and the bytes that an fp32 training step holds.

    It leaves `model` without values.
    """
    model, kept = model.to("meta"), {}
    params = sum(parameter.numel() for parameter in model.parameters())

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        whole = tensor if tensor._base is None else tensor._base
        if not isinstance(whole, nn.Parameter):
            kept[id(whole)] = whole
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.train()(torch.empty(batch_size, *shape, device="meta"))
    activations = sum(tensor.numel() * tensor.element_size() for tensor in kept.values())
    return {
        "flops": dispatched_flops(model, Inputs.of(torch.empty(1, *shape, device="meta"))),
        "params": params,
        "memory": activations + _COPIES_OF_A_WEIGHT * 4 * params,
    }
