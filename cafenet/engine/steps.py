"""What varies between trainings: how a batch becomes a loss."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from cafenet.tasks.batch import Batch, Model
from cafenet.tasks.task import Task

# As torch, torchvision, timm and Hugging Face name them. Eval mode would also end checkpointing.
_DROPOUT_RATES = re.compile(r"dropout|drop_prob|drop_path|layerdrop")
_DROPOUT_LAYERS = re.compile(r"Dropout|StochasticDepth")


class Step:
    """Split into the host's part and the device's, so that a graph can hold the second."""

    def prepare(self, batch: Batch, rng: np.random.Generator) -> Any:
        """Make the step's draws, from a generator that all ranks share.

        Returns tensors on the device and plain values, in any containers. Each combination of
        shapes and values needs a graph of its own.
        """
        return batch

    def __call__(self, prepared: Any) -> torch.Tensor:
        """The loss. To be captured, it reads no value, and changes only tensors, in place."""
        raise NotImplementedError

    def review(self) -> None:
        """Called once in many steps. It may read the device, and change what `prepare` gives."""

    def state(self) -> dict[str, torch.Tensor]:
        """The tensors that `review` reads. A checkpoint keeps them, and restores them in place."""
        return {}


@dataclass(frozen=True)
class PlainStep(Step):
    model: Model
    task: Task

    def __call__(self, batch: Batch) -> torch.Tensor:
        return self.task.forward(self.model, batch).loss


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Also without stochastic depth, and where a module passes its own rate to a function."""
    with ExitStack() as undo:
        for module in model.modules():
            for name, value in vars(module).items():
                if isinstance(value, float) and _is_dropout_rate(module, name):
                    undo.callback(setattr, module, name, value)
                    setattr(module, name, 0.0)
        yield


def _is_dropout_rate(module: nn.Module, name: str) -> bool:
    if name == "p":
        return any(_DROPOUT_LAYERS.search(kind.__name__) for kind in type(module).__mro__)
    return bool(_DROPOUT_RATES.search(name)) and "keep" not in name
