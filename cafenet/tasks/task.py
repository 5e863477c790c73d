"""The user's batches, loss and metric behind the `Task` interface."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import nn

from cafenet.seeding import seeded
from cafenet.tasks.batch import Batch, Forward, Shard
from cafenet.tasks.calls import Caller, labels_of
from cafenet.tasks.distillation import distillation_loss
from cafenet.tasks.loader import Loader
from cafenet.tasks.metrics import Evaluator
from cafenet.tasks.objective import upcast
from cafenet.tasks.probing import probes_of
from supernet.pruning.importance import Probe
from supernet.statistics import recalibrate


@dataclass(frozen=True)
class Task:
    train: Loader
    is_sharded: bool
    """Whether each rank's loader already has its own share."""
    sample: list[Batch]
    """Training batches, on which channels are judged and layers refitted."""
    caller: Caller
    evaluator: Evaluator
    model: nn.Module
    """Only to be shown to `batch_loss`, which tells what it would be called with."""
    original_loss: float
    """Its mean on the training batches that it was tried on."""

    def batches_per_epoch(self, ranks: int) -> int:
        return self.train.length // (1 if self.is_sharded else ranks)

    def training_batches(self, seed: int, epoch: int, shard: Shard) -> Iterator[Batch]:
        batches, (rank, ranks) = self.train.epoch(seed, epoch), shard
        if ranks > 1:
            # All ranks must take as many steps.
            start, stride = (0, 1) if self.is_sharded else (rank, ranks)
            batches = islice(batches, start, self.batches_per_epoch(ranks) * stride, stride)
        return map(upcast, batches)

    def recalibrate(self, model: nn.Module, batches: int) -> None:
        inputs = (
            self.caller.inputs(model, each).map(torch.clone) for each in self.sample[:batches]
        )
        with seeded(0):
            recalibrate(model, inputs, self.caller.eval_mode)

    def forward(self, model: Any, batch: Batch) -> Forward:
        return self.caller.forward(model, batch)

    def evaluate(self, model: Any) -> float:
        return self.evaluator(model)

    def distillation_loss(
        self, outputs: Any, targets: Any, batch: Batch, temperature: float
    ) -> torch.Tensor:
        head = self.caller.head
        return distillation_loss(
            head.of(outputs), head.of(targets), labels_of(batch), temperature, head.class_dim
        )

    def probes(self, of_outputs: bool = False) -> list[Probe]:
        def eval_mode(model: nn.Module, batch: Batch) -> Forward:
            return self.forward(self.caller.eval_mode(model), batch)

        return probes_of(eval_mode, self.sample, self._sample_sizes, of_outputs)

    @cached_property
    def _sample_sizes(self) -> list[int]:
        return [self.caller.inputs(self.model, batch).batch_size() for batch in self.sample]
