"""The ways to use a peer, among which `tune` chooses."""

from dataclasses import dataclass
from typing import Any

SCHEDULES = {"iterative": (1, 10), "one shot": (1, 1), "gradual": (5, 2)}
"""Rounds with training between them, and the pruning steps of each round."""


@dataclass(frozen=True)
class PeerSettings:
    lr: float = 2e-3
    importance: str = "taylor"
    ranking: str = "global"
    normalizer: str | None = "mean"
    max_pruning_ratio: float = 1.0
    hidden: bool = False
    """Also cut a transformer's embeddings, beside its heads and MLPs."""
    schedule: str = "iterative"
    gradient_batches: int = 2
    """For Taylor importance, in each step."""
    round_to: int = 8
    distill: bool = False
    """As `shrink` does."""
    features: bool = True
    """Whether that also follows the last features, of which its cut may leave too few."""
    block_weight: float = 0.0
    """Of the blocks' error in the whole loss. With it, all batches are distilled."""
    kernel_lr: float = 0.0
    """As `shrink.kernel_lr`."""
    dropout: bool = True
    """Without it, as in `shrink.epochs_without_dropout`."""
    first_share: float = 0.2
    """Where the model comes untrained: the share of the time in which it is trained whole."""
    fastnas: bool = False
    """It cuts in place of Torch-Pruning, in one shot and by magnitude."""
    width_choices: int = 8
    """That FastNAS scores for each layer."""
    scored_batches: int = 1
    """In each score of FastNAS."""

    @property
    def is_plain(self) -> bool:
        """It takes nothing from CafeNet but the kernels and the schedule."""
        return self.dropout and not (self.distill or self.kernel_lr)


CHOICES: dict[str, list[dict[str, Any]]] = {
    "first_share": [{"first_share": share} for share in (0.08, 0.2, 0.35)],
    "ranking": [
        {"ranking": "local", "normalizer": "mean", "max_pruning_ratio": 1.0},
        {"ranking": "isomorphic", "normalizer": "mean", "max_pruning_ratio": 1.0},
        {"ranking": "global", "normalizer": "mean", "max_pruning_ratio": 1.0},
        {"ranking": "global", "normalizer": "mean", "max_pruning_ratio": 0.8},
        {"ranking": "global", "normalizer": None, "max_pruning_ratio": 1.0},
    ],
    "importance": [
        {"importance": name} for name in ("taylor", "multivariable taylor", "magnitude")
    ],
    "hidden": [{"hidden": False}, {"hidden": True}],
    "schedule": [{"schedule": name} for name in SCHEDULES],
    "gradient_batches": [{"gradient_batches": 2}, {"gradient_batches": 6}],
    "round_to": [{"round_to": 8}, {"round_to": 1}],
}

FASTNAS = {"fastnas": True, "schedule": "one shot", "importance": "magnitude"}
FASTNAS_CHOICES: dict[str, list[dict[str, Any]]] = {
    "width_choices": [{"width_choices": count} for count in (4, 8, 16)],
    "scored_batches": [{"scored_batches": count} for count in (1, 3)],
    "round_to": [{"round_to": divisor} for divisor in (4, 8, 32)],
}

OUR_TRAINING: dict[str, list[dict[str, Any]]] = {
    "distill": [
        {"distill": False, "features": True},
        {"distill": True, "features": True},
        {"distill": True, "features": False},
    ],
    "block_weight": [
        {"block_weight": 0.0},
        {"block_weight": 100.0, "distill": True, "dropout": False},
    ],
    "kernel_lr": [{"kernel_lr": rate} for rate in (0.0, 0.01, 0.03)],
    "dropout": [{"dropout": True}, {"dropout": False}],
}
"""What it is offered beyond that, so that only the cut differs."""
