"""Training against the clock, with the kernels, precision, optimizer and schedule of `shrink`."""

from collections.abc import Iterator
from contextlib import nullcontext
from time import perf_counter
from typing import Any

from torch import nn

from cafenet.engine.hardware import Hardware
from cafenet.engine.optimizer import Optimizer, rate_factor
from cafenet.engine.steps import without_dropout
from cafenet.methods.presets import training_settings
from cafenet.recipes.reading import validate_as
from cafenet.recipes.schema import ShrinkRecipe
from experiments.benchmark.peer_settings import PeerSettings
from experiments.benchmark.peer_teacher import PeerTeacher
from experiments.benchmark.workload import Workload, inputs_of

_WARMUP_STEPS = 5
# So many steps that the schedule is smooth in time.
_FINE = 10_000
_MOST_TIMED_SECONDS = 30


class Training:
    def __init__(self, workload: Workload, settings: PeerSettings) -> None:
        self.workload, self.hardware = workload, Hardware.choose("cpu")
        self.batches, self._settings = self._endless(), settings
        own = {"shrink.lr": settings.lr}
        self.schedule = training_settings(
            validate_as(ShrinkRecipe, own).shrink, workload.original, 1
        )
        self.teacher: PeerTeacher | None = None
        if settings.distill:
            self.teacher = PeerTeacher(workload, self.hardware, settings)

    def train(self, model: nn.Module, span: tuple[float, float], until: float) -> None:
        """With a new optimizer, up to the time `until`. The schedule covers all of `span`."""
        (start, end), steps = span, 0
        optimizer = self.optimizer(model)
        dropout = nullcontext() if self._settings.dropout else without_dropout(model)
        with self.hardware.training(model), dropout:
            while (now := perf_counter()) < until:
                steps, progress = steps + 1, (now - start) / (end - start)
                self.step(model, optimizer, self.batch(progress), self.rate(progress, steps))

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
            if self.teacher:
                loss = self.teacher.loss(model, batch)
            else:
                loss, _ = self.workload.forward(model, batch)
        loss.backward()
        optimizer.step(factor)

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
