"""How a student's outputs are compared with its teacher's. The labels tell what they mean."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from cafenet.tasks.batch import upcast

# A language model's logits are its largest tensor, and the divergence makes several more.
_MOST_LOGITS = 1 << 23


def distillation_loss(
    outputs: torch.Tensor,
    targets: torch.Tensor,
    labels: object,
    temperature: float,
    dim: int | None,
) -> torch.Tensor:
    """`dim` holds the classes, if the labels are class indices."""
    outputs, targets = upcast((outputs, targets))
    if not isinstance(labels, torch.Tensor):
        return F.mse_loss(outputs, targets)
    if dim is not None and not labels.is_floating_point():
        counted = is_class(labels, outputs.shape[dim]).unsqueeze(dim)
        divergence = partial(_divergence, dim=dim, temperature=temperature)
        if (pieces := outputs.numel() // _MOST_LOGITS + 1) > 1:
            divergence = partial(checkpoint, divergence, use_reentrant=False)
        parts = (each.chunk(pieces) for each in (outputs, targets, counted))
        total = torch.stack(list(map(divergence, *parts))).sum()
        return total / counted.sum().clamp(min=1) * temperature**2
    if labels.numel() == outputs.numel() and ((labels == 0) | (labels == 1)).all():
        # Each output is a yes or a no. A softmax over a single one would always be 1.
        wanted = (targets / temperature).sigmoid()
        own, least = (
            F.binary_cross_entropy_with_logits(each / temperature, wanted)
            for each in (outputs, targets)
        )
        return (own - least) * temperature**2
    return F.mse_loss(outputs, targets)


def is_class(labels: torch.Tensor, classes: int) -> torch.Tensor:
    """Padding and void pixels have a label that is none."""
    return (labels >= 0) & (labels.long() < classes)


def _divergence(
    outputs: torch.Tensor,
    targets: torch.Tensor,
    counted: torch.Tensor,
    dim: int,
    temperature: float,
) -> torch.Tensor:
    own, wanted = F.log_softmax(outputs / temperature, dim), F.softmax(targets / temperature, dim)
    return (F.kl_div(own, wanted, reduction="none") * counted).sum()
