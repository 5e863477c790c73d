"""What varies between trainings: how a batch becomes a loss."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from cafenet.training.objective import Measure
from cafenet.zoo.classifier import logits_of
from supernet.network import Widths

Step = Callable[[torch.Tensor, torch.Tensor, np.random.Generator], torch.Tensor]
"""From inputs, labels and a generator that all ranks share, to the loss to back-propagate."""

DrawWidths = Callable[[np.random.Generator], Widths]


@dataclass(frozen=True)
class PlainStep:
    model: nn.Module
    loss: Measure

    def __call__(
        self, inputs: torch.Tensor, labels: torch.Tensor, rng: np.random.Generator
    ) -> torch.Tensor:
        return self.loss(self.model(inputs), labels)


@dataclass(frozen=True)
class DistillingStep(PlainStep):
    teacher: nn.Module
    share: float
    temperature: float

    def __call__(
        self, inputs: torch.Tensor, labels: torch.Tensor, rng: np.random.Generator
    ) -> torch.Tensor:
        with torch.no_grad():
            target = F.softmax(logits_of(self.teacher(inputs)).float() / self.temperature, dim=1)
        outputs = self.model(inputs)
        own = F.log_softmax(logits_of(outputs).float() / self.temperature, dim=1)
        imitation = F.kl_div(own, target, reduction="batchmean") * self.temperature**2
        return self.share * imitation + (1 - self.share) * self.loss(outputs, labels)
