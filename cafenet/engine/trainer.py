"""The one training loop. It can pause for a cut, and it resumes by the epoch."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from cafenet.engine.dropout import without_dropout
from cafenet.engine.gradients import GradientAverage
from cafenet.engine.optimizer import CutState, Optimizer, rate_factor
from cafenet.engine.runtime import Runtime
from cafenet.engine.schedule import Schedule
from cafenet.engine.steps import Step
from cafenet.engine.writer import RunWriter
from cafenet.errors import TrainingDiverged, as_input_error
from cafenet.recipes.schema import TrainingSettings
from cafenet.seeding import derive_seed, seeded
from cafenet.tasks.batch import Batch
from cafenet.tasks.task import Task

# Reading a loss waits for the device, so it is done seldom.
_STEPS_BETWEEN_CHECKS = 20
_RECALIBRATION_BATCHES = 20


@dataclass
class _Epoch:
    batches: Iterator[Batch]
    rng: np.random.Generator
    losses: torch.Tensor
    started: float = field(default_factory=time.perf_counter)


class Trainer:
    """One learning-rate schedule over `model`. With a `writer`, it keeps a checkpoint as `name`."""

    def __init__(
        self,
        name: str,
        model: nn.Module,
        task: Task,
        settings: TrainingSettings,
        seed: int,
        runtime: Runtime,
        writer: RunWriter | None = None,
        new_optimizer: Callable[[nn.Module, TrainingSettings], Optimizer] = Optimizer,
        new_schedule: Callable[[int], Schedule] = Schedule,
        epochs_without_dropout: int = 0,
    ) -> None:
        self._name, self._task, self._settings, self._seed = name, task, settings, seed
        self._runtime, self._writer, self._new_optimizer = runtime, writer, new_optimizer
        self._model = runtime.hardware.place(model)
        self._optimizer = new_optimizer(model, settings)
        self._per_epoch = -(-task.batches_per_epoch(runtime.ranks.size) // settings.accumulate)
        self.schedule, self.steps_done = new_schedule(self._per_epoch * settings.epochs), 0
        self._steps_without_dropout = epochs_without_dropout * self._per_epoch
        self._restore()

    def train(self, step: Step, until: int | None = None) -> None:
        """Go on until the pace has come so far; by default, to its end."""
        pace, ranks = self.schedule, self._runtime.ranks
        until = pace.length if until is None else until
        if pace.position >= until:
            return
        bar = self._runtime.progress.task(f"Training {self._name}", pace.length, int(pace.position))
        with self._runtime.hardware.training(self._model), torch.enable_grad(), bar as advance:
            pace.start()
            while pace.position < until:
                epoch, first = divmod(self.steps_done, self._per_epoch)
                shard, status = (ranks.rank, ranks.size), ""
                if not first:
                    self._epoch = _Epoch(
                        self._task.training_batches(self._seed, epoch, shard),
                        np.random.default_rng(derive_seed(self._seed, epoch)),
                        torch.zeros(self._per_epoch, device=self._runtime.hardware.device),
                    )
                with seeded(self._seed, epoch, shard, *([first] if first else [])):
                    for index in range(first, self._per_epoch):
                        # A loader may yield more than its length says, and none of it is lost.
                        is_last = index + 1 == self._per_epoch
                        count = None if is_last else self._settings.accumulate
                        batches = list(islice(self._epoch.batches, count))
                        self._epoch.losses[index] = self.take_step(step, batches, self._epoch.rng)
                        is_pause = pace.position >= until
                        if index % _STEPS_BETWEEN_CHECKS == 0 or is_last or is_pause:
                            loss = self._checked_mean(self._epoch.losses[: index + 1], epoch)
                            status = f"epoch {epoch + 1}, loss {loss:.3f}"
                        advance(int(pace.position), status)
                        if is_pause:
                            break
                if is_last or pace.is_over:
                    self._end_epoch(epoch, loss)

    def take_step(self, step: Step, batches: Sequence[Batch], rng: np.random.Generator) -> Any:
        """One update from the mean gradient of `batches`. Returns their mean loss."""
        for module in self._model.modules():
            if hasattr(module, "set_training_progress"):
                module.set_training_progress(self.schedule.position / self.schedule.length)
        if self.steps_done % _STEPS_BETWEEN_CHECKS == 0:
            self._runtime.hardware.trim_caches()
        total: Any = 0.0
        average = GradientAverage(self._model.parameters(), self._runtime.ranks)
        is_early = self.steps_done < self._steps_without_dropout
        with without_dropout(self._model) if is_early else nullcontext():
            for number, batch in enumerate(batches, start=1):
                with self._runtime.hardware.autocast():
                    loss = step(batch, rng) / len(batches)
                if number < len(batches):
                    loss.backward()
                else:
                    average.last_backward(loss)
                total = total + loss.detach()
        average.finish()
        self._optimizer.step(
            rate_factor(self.schedule.position, self.schedule.length, self._settings)
        )
        self.schedule.advance()
        self.steps_done += 1
        return total

    def follow(self, narrow: nn.Module, cut: CutState) -> None:
        """Go on with the narrower model. What the optimizer has gathered is cut alike."""
        self._model, wide = self._runtime.hardware.place(narrow), self._optimizer
        self._optimizer = self._new_optimizer(narrow, self._settings)
        self._optimizer.take_over(wide, cut)

    def recalibrate_batch_norm(self, model: nn.Module) -> None:
        """Measure running statistics anew where they still recall the training's start."""
        with self._runtime.hardware.training(model):
            norms = [each for each in model.modules() if isinstance(each, _NormBase)]
            # A model that keeps its norms in eval mode wants their statistics as they are.
            is_wanted = all(norm.training for norm in norms)
        recalled = ((1 - (norm.momentum or 0)) ** (self.steps_done / 4) for norm in norms)
        if is_wanted and any(share > 0.01 for share in recalled):
            self._task.recalibrate(model, _RECALIBRATION_BATCHES)

    def _end_epoch(self, epoch: int, loss: float) -> None:
        model = self._model
        self._runtime.ranks.average([each for each in model.buffers() if each.is_floating_point()])
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise self._diverged("A weight", self.steps_done, epoch)
        if self._writer:
            metrics = {"loss": loss, "seconds": time.perf_counter() - self._epoch.started}
            self._writer.log_epoch(self._name, epoch + 1, metrics)
            tensors = {f"model/{key}": tensor for key, tensor in model.state_dict().items()}
            tensors |= {f"pace/{key}": each for key, each in self.schedule.state().items()}
            if not self.schedule.is_over:
                tensors |= {
                    f"optimizer/{key}": each for key, each in self._optimizer.state().items()
                }
            self._writer.save_checkpoint(self._name, tensors, epoch + 1)

    def _checked_mean(self, losses: torch.Tensor, epoch: int) -> float:
        losses = self._runtime.ranks.mean(losses).cpu()
        if len(broken := losses.isfinite().logical_not().nonzero()):
            raise self._diverged("The loss", epoch * self._per_epoch + int(broken[0]) + 1, epoch)
        return losses.mean().item()

    def _restore(self) -> None:
        tensors, epochs = self._writer.load_checkpoint(self._name) if self._writer else ({}, 0)
        parts: dict[str, dict[str, torch.Tensor]] = {"model": {}, "optimizer": {}, "pace": {}}
        for key, tensor in tensors.items():
            owner, _, rest = key.partition("/")
            parts[owner][rest] = tensor
        if epochs:
            problem = f"The checkpoint of {self._name} does not fit this model"
            with as_input_error(problem, RuntimeError):
                self._model.load_state_dict(parts["model"])
            self._optimizer.load_state(parts["optimizer"])
            self.steps_done = self._per_epoch * epochs
            self.schedule.restore(self.steps_done, parts["pace"])

    def _diverged(self, what: str, step: int, epoch: int) -> TrainingDiverged:
        kept = f"The checkpoint of epoch {epoch} is kept. " if epoch and self._writer else ""
        return TrainingDiverged(
            f"{what} became NaN or infinite at step {step} (epoch {epoch + 1}) of {self._name}. "
            f"{kept}Lower the learning rate (shrink.lr, supernet.lr, retrain.lr or trial.lr), "
            "lengthen the warm-up, or set precision=fp32."
        )
