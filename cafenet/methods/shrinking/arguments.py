"""From the arguments of `shrink` to loaders and copies. What cannot be right is refused."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from cafenet.engine.optimizer import OptimizerFactory
from cafenet.errors import InputError
from cafenet.recipes.reading import Flat
from cafenet.recipes.schema import ShrinkSettings
from cafenet.tasks.calls import BatchLoss, Metric
from cafenet.tasks.loader import Loader
from cafenet.tasks.metrics import Evaluate
from cafenet.tasks.sources import is_dataset

_KEYS_OF_OUR_OPTIMIZER = ("shrink.lr", "shrink.kernel_lr", "shrink.weight_decay")


@dataclass(frozen=True)
class Arguments:
    model: nn.Module
    train: Any
    val: Any
    loss: Metric | None
    metric: Any
    batch_loss: BatchLoss | None
    evaluate: Evaluate | None
    optimizer: OptimizerFactory | None
    settings: Flat
    reading: dict[str, Any] = field(default_factory=dict)
    """Where CafeNet made the loaders, what it needs to make them again."""
    seconds_spent: float = 0
    """On the model so far. They count towards a time limit."""

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise InputError(f"The model must be an nn.Module, not a {type(self.model).__name__}.")
        if any(map(nn.parameter.is_lazy, self.model.parameters())):
            raise InputError("The model has lazy layers without a size. Run it once on an example.")
        if all(self.settings.get(key) is None for key in ("budget", "shrink.max_drop")):
            raise InputError('Give a budget, such as budget="50%", or a max_drop, such as 1.0.')
        if self.optimizer is not None and (unused := self.settings.keys() & _KEYS_OF_OUR_OPTIMIZER):
            raise InputError(f"With `optimizer`, {min(unused)} would go unused. Set it there.")
        if "shrink.batch_size" in self.settings and not any(
            map(is_dataset, (self.train, self.val))
        ):
            raise InputError("Loaders are used as they are, so shrink.batch_size would go unused.")

    def loaders(self, settings: ShrinkSettings, device: torch.device) -> tuple[Loader, Loader]:
        train, val = (
            Loader(getattr(self, name), name, device, settings.batch_size)
            for name in ("train", "val")
        )
        return train, val
