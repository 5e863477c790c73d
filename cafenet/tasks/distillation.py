"""How a student's outputs are compared with its teacher's. The labels tell what they mean."""

from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from cafenet.tasks.batch import upcast

# A language model's logits are its largest tensor, and the divergence makes several more.
_MOST_LOGITS = 1 << 23
# The gradient of a direction has no bound as its vector fades, so no vector counts as shorter
# than this share of the targets' mean length.
_FAINT = 0.01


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


def feature_loss(
    features: torch.Tensor, targets: torch.Tensor, labels: torch.Tensor, classes: int
) -> torch.Tensor:
    """The mean squared distance between directions. Channels are last.

    A few examples can have far stronger features than the rest, and would drown a plain error.
    """
    features, targets = upcast((features, targets))
    is_aligned = labels.shape == targets.shape[:-1]
    counted = is_class(labels, classes) if is_aligned else torch.ones_like(targets[..., 0])
    shares = counted / counted.sum().clamp(min=1)
    shortest = (_FAINT * (targets.norm(dim=-1) * shares).sum()).clamp(min=1e-12)
    own, wanted = (
        each / each.norm(dim=-1, keepdim=True).clamp(min=shortest) for each in (features, targets)
    )
    return ((own - wanted).square().sum(dim=-1) * shares).sum()


def block_loss(
    outputs: Mapping[str, torch.Tensor],
    targets: Mapping[str, torch.Tensor],
    kept: Mapping[str, torch.Tensor],
) -> torch.Tensor | float:
    """The mean over the blocks of the squared error over the targets' variance. Channels are last,
    and the `outputs` have only those that are `kept`."""
    errors = []
    # LayerDrop skips a block, and at another resolution maps have other sizes.
    for block in (each for each in outputs if each in targets):
        own, wanted = upcast((outputs[block], targets[block][..., kept[block]]))
        if own.shape[:-1] == wanted.shape[:-1]:
            errors.append(F.mse_loss(own, wanted) / wanted.var(correction=0).clamp(min=1e-12))
    return torch.stack(errors).mean() if errors else 0.0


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
