"""A trainer on a list of batches, with no set-up around it."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from cafenet.engine.distributed import Ranks
from cafenet.engine.hardware import Hardware, Runtime
from cafenet.engine.steps import PlainStep
from cafenet.engine.trainer import Trainer
from cafenet.progress import Progress
from cafenet.recipes.schema import TrainingSettings
from cafenet.tasks.batch import Forward


@dataclass
class Batches:
    batches: Any
    loss: Any = F.cross_entropy
    is_sorted: bool = False

    def batches_per_epoch(self, ranks):
        return len(self.batches) if hasattr(self.batches, "__len__") else None

    def training_batches(self, seed, epoch, shard):
        return iter(self.batches)

    def forward(self, model, batch):
        outputs = model(batch[0])
        return Forward(self.loss(outputs, batch[1]), outputs)


def trainer_of(model, task, settings=None, hardware=None, ranks=None, **options):
    settings = TrainingSettings(**{"epochs": 3, "lr": 0.01} | (settings or {}))
    hardware = Hardware(torch.device("cpu"), False, **hardware or {})
    runtime = Runtime(hardware, ranks or Ranks(), Progress())
    return Trainer("it", model, task, settings, 0, runtime, **options)


def trained(model, task, **options):
    """The state of a copy, after its training."""
    model = copy.deepcopy(model)
    trainer_of(model, task, **options).train(PlainStep(model, task))
    return model.state_dict()
