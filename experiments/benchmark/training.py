"""Training against the clock, with the kernels, precision, optimizer and schedule of `shrink`."""

from collections.abc import Iterator
from contextlib import nullcontext
from time import perf_counter
from typing import Any

import numpy as np
from torch import nn

from cafenet.engine.hardware import Hardware
from cafenet.engine.optimizer import Optimizer, rate_factor
from cafenet.engine.steps import Step, without_dropout
from cafenet.methods.presets import read_preset
from cafenet.recipes.schema import TrainingSettings
from experiments.benchmark.peer_settings import PeerSettings
from experiments.benchmark.workload import Workload, inputs_of

_WARMUP_STEPS = 5
_STEPS_BETWEEN_REVIEWS = 20
# So many steps that the schedule is smooth in time.
_FINE = 10_000
_MOST_TIMED_SECONDS = 30


class Training:
    def __init__(self, workload: Workload, settings: PeerSettings) -> None:
        self.workload, self.hardware = workload, Hardware.choose("cpu")
        self.batches, self._settings = self._endless(), settings
        preset = read_preset("transformer" if workload.loss is None else "convnet")
        self.schedule = TrainingSettings(
            optimizer="adamw",
            lr=settings.lr,
            weight_decay=0.01,
            decay=preset["shrink.decay"],
            clip_norm=preset.get("shrink.clip_norm"),
        )
        self.distillation: Step | None = None
        self._rng = np.random.default_rng(0)

    def train(self, model: nn.Module, span: tuple[float, float], until: float) -> None:
        """With a new optimizer, up to the time `until`. The schedule covers all of `span`."""
        (start, end), steps = span, 0
        optimizer = self.optimizer(model)
        dropout = nullcontext() if self._settings.dropout else without_dropout(model)
        with self.hardware.training(model), dropout:
            while (now := perf_counter()) < until:
                steps, progress = steps + 1, (now - start) / (end - start)
                self.step(model, optimizer, self.batch(progress), self.rate(progress, steps))
                if self.distillation and steps % _STEPS_BETWEEN_REVIEWS == 1:
                    self.distillation.review()

    def rate(self, progress: float, steps: int) -> float:
        """A share of the peak. A new Adam has no statistics, so it warms up after each cut too."""
        return rate_factor(progress * _FINE, _FINE, self.schedule) * min(1, steps / _WARMUP_STEPS)

    def batch(self, progress: float) -> Any:
        return next(self.batches)

    def optimizer(self, model: nn.Module) -> Optimizer:
        kernel_lr = self._settings.kernel_lr
        return Optimizer(self.hardware.place(model), self.schedule, kernel_lr=kernel_lr)

    def step(self, model: nn.Module, optimizer: Optimizer, batch: Any, factor: float = 0) -> None:
        model.zero_grad()
        with self.hardware.autocast():
            if self.distillation:
                loss = self.distillation(self.distillation.prepare(batch, self._rng))
            else:
                loss, _ = self.workload.forward(model, batch)
        loss.backward()
        optimizer.set_rate(factor)
        optimizer.step()

    def _endless(self) -> Iterator[Any]:
        while True:
            yield from self.workload.train


def seconds_per_epoch(workload: Workload, model: nn.Module) -> float:
    """Of plainly training `model`. A long epoch is timed in part, and scaled by its inputs."""
    training = Training(workload, PeerSettings())
    optimizer, seen = training.optimizer(model), 0
    with training.hardware.training(model):
        # The first step builds kernels and the optimizer's state.
        training.step(model, optimizer, next(training.batches))
        start = perf_counter()
        for batch in workload.train:
            training.step(model, optimizer, batch)
            seen += inputs_of(batch).numel()
            if (seconds := perf_counter() - start) > _MOST_TIMED_SECONDS:
                break
    return seconds * sum(inputs_of(batch).numel() for batch in workload.train) / seen
