"""Where a module's tensors are, and how others get there."""

import torch
from torch import nn


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """CUDA stages the copy, so it need not wait. MPS may read a source that was freed since."""
    return tensor.to(device, non_blocking=device.type == "cuda")
