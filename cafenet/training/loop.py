"""The training loop of the supernet, of retraining and of every study. It resumes by the epoch."""

import time
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from cafenet.data.batches import Batcher, shrunk, steps_per_epoch
from cafenet.data.sets import Batch, Part
from cafenet.errors import TrainingDiverged, as_input_error
from cafenet.progress import Progress
from cafenet.recipes.schema import AugmentSettings, Recipe, TrainingSettings
from cafenet.seeding import derive_seed, seeded
from cafenet.training.hardware import Hardware
from cafenet.training.optimizer import Optimizer, rate_factor
from cafenet.training.ranks import Ranks
from cafenet.training.steps import Step
from supernet.statistics import measure_statistics

# Reading a loss waits for the device, so it is done seldom.
_STEPS_BETWEEN_CHECKS = 20
_SETTLING_BATCHES = 20

Tensors = dict[str, torch.Tensor]


class Journal(Protocol):
    """Where a training keeps its checkpoint and its metrics."""

    def load_checkpoint(self, name: str) -> tuple[Tensors, int] | None: ...

    def save_checkpoint(self, name: str, tensors: Tensors, epochs: int) -> None: ...

    def log_epoch(self, name: str, epoch: int, metrics: dict[str, float]) -> None: ...


class NoJournal:
    """For a training so short that it is repeated, not resumed."""

    def load_checkpoint(self, name: str) -> None:
        return None

    def save_checkpoint(self, name: str, tensors: Tensors, epochs: int) -> None:
        """Nothing is kept."""

    def log_epoch(self, name: str, epoch: int, metrics: dict[str, float]) -> None:
        """Nothing is kept."""


@dataclass(frozen=True)
class Trainer:
    hardware: Hardware
    batcher: Batcher
    augment: AugmentSettings
    ranks: Ranks
    progress: Progress
    journal: Journal

    @classmethod
    def of(
        cls, recipe: Recipe, hardware: Hardware, ranks: Ranks, progress: Progress, journal: Journal
    ) -> "Trainer":
        mean, std = recipe.images.mean or [], recipe.images.std or []
        batcher = Batcher(mean, std, hardware.device, hardware.memory_format)
        return cls(hardware, batcher, recipe.augment, ranks, progress, journal)

    def train(
        self,
        name: str,
        model: nn.Module,
        step: Step,
        part: Part,
        settings: TrainingSettings,
        seed: int,
        decay_unused: bool = True,
    ) -> None:
        optimizer = Optimizer(model, settings, decay_unused)
        done = self._restore(name, model, optimizer)
        if done == settings.epochs:
            return
        per_epoch = steps_per_epoch(part, settings.batch_size)
        total, share = per_epoch * settings.epochs, (self.ranks.rank, self.ranks.size)
        scheduled: list[Any] = [
            each for each in model.modules() if hasattr(each, "set_training_progress")
        ]
        task = self.progress.task(f"Training {name}", total, done * per_epoch)
        with self.hardware.training(model), task as advance:
            for epoch in range(done, settings.epochs):
                started, rng = time.perf_counter(), np.random.default_rng(derive_seed(seed, epoch))
                losses, status = torch.zeros(per_epoch, device=self.hardware.device), ""
                batches = self.batcher.epoch(
                    part, settings.batch_size, self.augment, seed, epoch, share
                )
                with seeded(seed, epoch, share):
                    for index, (inputs, labels) in enumerate(batches):
                        number = epoch * per_epoch + index
                        if number < settings.small_images * total:
                            inputs = shrunk(inputs)
                        for module in scheduled:
                            module.set_training_progress(number / total)
                        rate = rate_factor(number, total, settings)
                        losses[index] = self.take_step(
                            model, step, optimizer, (inputs, labels), rng, rate
                        )
                        if index % _STEPS_BETWEEN_CHECKS == 0 or index == per_epoch - 1:
                            mean_loss = self._checked_mean(
                                losses[: index + 1], name, epoch, per_epoch
                            )
                            status = f"epoch {epoch + 1}/{settings.epochs}, loss {mean_loss:.3f}"
                        advance(number + 1, status)
                self.ranks.average(
                    [buffer for buffer in model.buffers() if buffer.is_floating_point()]
                )
                if not all(parameter.isfinite().all() for parameter in model.parameters()):
                    raise _diverged("A weight", name, number + 1, epoch)
                metrics = {"loss": mean_loss, "seconds": time.perf_counter() - started}
                self.journal.log_epoch(name, epoch + 1, metrics)
                self._save(
                    name, model, optimizer if epoch + 1 < settings.epochs else None, epoch + 1
                )

    def settle_statistics(self, model: nn.Module, part: Part, settings: TrainingSettings) -> None:
        """Measure running statistics anew where they still recall the early part of a training."""
        late_steps = steps_per_epoch(part, settings.batch_size) * settings.epochs / 4
        norms = [each for each in model.train().modules() if isinstance(each, _NormBase)]
        lags = any((1 - (norm.momentum or 0)) ** late_steps > 0.01 for norm in norms)
        # A model that keeps its norms in eval mode wants their statistics as they are.
        if lags and all(norm.training for norm in norms):
            batches = self.batcher.plain(
                part.drawn(_SETTLING_BATCHES * settings.batch_size), settings.batch_size
            )
            measure_statistics(model, (inputs for inputs, _ in batches))

    def take_step(
        self,
        model: nn.Module,
        step: Step,
        optimizer: Optimizer,
        batch: Batch,
        rng: np.random.Generator,
        rate: float,
    ) -> torch.Tensor:
        with self.hardware.autocast():
            loss = step(*batch, rng)
        loss.backward()
        self.ranks.average_gradients(model.parameters())
        optimizer.step(rate)
        return loss.detach()

    def _checked_mean(self, losses: torch.Tensor, name: str, epoch: int, per_epoch: int) -> float:
        losses = self.ranks.mean(losses).cpu()
        if len(broken := losses.isfinite().logical_not().nonzero()):
            raise _diverged("The loss", name, epoch * per_epoch + int(broken[0]) + 1, epoch)
        return losses.mean().item()

    def _save(self, name: str, model: nn.Module, optimizer: Optimizer | None, epochs: int) -> None:
        tensors = {f"model/{key}": tensor for key, tensor in model.state_dict().items()}
        if optimizer:
            tensors |= {f"optimizer/{key}": tensor for key, tensor in optimizer.state().items()}
        self.journal.save_checkpoint(name, tensors, epochs)

    def _restore(self, name: str, model: nn.Module, optimizer: Optimizer) -> int:
        checkpoint = self.journal.load_checkpoint(name)
        if checkpoint is None:
            return 0
        tensors, epochs = checkpoint
        parts: dict[str, Tensors] = {"model": {}, "optimizer": {}}
        for key, tensor in tensors.items():
            owner, _, rest = key.partition("/")
            parts[owner][rest] = tensor
        with as_input_error(f"The checkpoint of {name} does not fit this model", RuntimeError):
            model.load_state_dict(parts["model"])
        optimizer.load_state(parts["optimizer"])
        return epochs


def _diverged(what: str, name: str, step: int, epoch: int) -> TrainingDiverged:
    kept = f"The checkpoint of epoch {epoch} is kept. " if epoch else ""
    return TrainingDiverged(
        f"{what} became NaN or infinite at step {step} (epoch {epoch + 1}) of {name}. {kept}"
        "Lower the learning rate (supernet.lr, retrain.lr or trial.lr), lengthen the warm-up, "
        "or set precision=fp32."
    )
