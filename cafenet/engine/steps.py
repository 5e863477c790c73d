"""What varies between trainings: how a batch becomes a loss."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from cafenet.seeding import same_streams
from cafenet.tasks.batch import Batch, Model
from cafenet.tasks.task import Task

Step = Callable[[Batch, np.random.Generator], torch.Tensor]
"""From a batch and a generator that all ranks share, to the loss to back-propagate."""


@dataclass(frozen=True)
class PlainStep:
    model: Model
    task: Task

    def __call__(self, batch: Batch, rng: np.random.Generator) -> torch.Tensor:
        return self.task.forward(self.model, batch).loss


@dataclass(frozen=True)
class DistillingStep(PlainStep):
    teacher: Model
    share: float
    temperature: float

    def __call__(self, batch: Batch, rng: np.random.Generator) -> torch.Tensor:
        # A loss that draws noise must draw the same for both.
        with torch.no_grad(), same_streams():
            taught = self.task.forward(self.teacher, batch)
        loss, outputs = self.task.forward(self.model, batch)
        imitation = self.task.distillation_loss(outputs, taught.outputs, batch, self.temperature)
        return self.share * imitation + (1 - self.share) * loss
