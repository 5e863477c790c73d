"""The one training loop. It can pause for a cut, and it resumes by the epoch."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from cafenet.engine.capture import Captured, Function
from cafenet.engine.hardware import Hardware, Runtime
from cafenet.engine.optimizer import CutState, Optimizer, rate_factor
from cafenet.engine.schedule import ENDLESS, Schedule
from cafenet.engine.steps import Step, without_dropout
from cafenet.engine.writer import RunWriter
from cafenet.errors import InputError, TrainingDiverged, as_input_error
from cafenet.progress import Advance
from cafenet.recipes.schema import TrainingSettings
from cafenet.seeding import derive_seed, seeded
from cafenet.tasks.batch import Batch
from cafenet.tasks.task import Task
from supernet.tensors import tensors_in

# Reading a loss waits for the device, so it is done seldom.
_STEPS_BETWEEN_REVIEWS = 20
_RECALIBRATION_BATCHES = 20
# Of the schedule, where an epoch may never end.
_SHARE_BETWEEN_CHECKPOINTS = 0.1


@dataclass
class _Epoch:
    number: int
    """From 0."""
    batches: Iterator[Batch]
    rng: np.random.Generator
    upcoming: list[Batch] = field(default_factory=list)
    """The next step's batches. They are fetched while the device works on this one's."""
    losses: list[float] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)


@dataclass(frozen=True)
class _Passes:
    """What a graph holds: the forward and backward passes of one step, and perhaps its update."""

    step: Function
    optimizer: Optimizer
    hardware: Hardware
    scaler: torch.amp.GradScaler | None
    updates: bool = False

    def __call__(self, batches: list[Any]) -> tuple[torch.Tensor, list[Any] | None]:
        """The mean loss, and unless it `updates`, the gradients."""
        self.optimizer.clear_gradients()
        losses = []
        for prepared in batches:
            with self.hardware.autocast():
                loss = self.step(prepared) / len(batches)
            (self.scaler.scale(loss) if self.scaler else loss).backward()
            losses.append(loss.detach())
        total = sum(losses[1:], losses[0])
        if not self.updates:
            return total, [each.grad for each in self.optimizer.parameters]
        self.optimizer.step()
        return total, None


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
        self._epochs_without_dropout = epochs_without_dropout
        self._shard = (runtime.ranks.rank, runtime.ranks.size)
        hardware = runtime.hardware
        self._scaler = torch.amp.GradScaler(hardware.device.type) if hardware.scales_loss else None
        self._passes: Function | None = None
        self._adopt(model)
        batches = task.batches_per_epoch(runtime.ranks.size)
        self._per_epoch = None if batches is None else -(-batches // settings.accumulate)
        self.schedule = new_schedule(
            ENDLESS if self._per_epoch is None else self._per_epoch * settings.epochs
        )
        self.steps_done = self._epochs_done = 0
        self._epoch: _Epoch | None = None
        self._restore()
        self._saved_at = self.schedule.position

    def train(self, step: Step, until: int | None = None) -> None:
        """Go on until the schedule has come so far; by default, to its end."""
        if self._stored_step:
            for key, tensor in step.state().items():
                tensor.copy_(self._stored_step.pop(key, tensor))
            step.review()
        schedule = self.schedule
        until = schedule.length if until is None else until
        if schedule.position >= until:
            return
        title = f"Training {self._name}"
        bar = self._runtime.progress.task(title, schedule.length, int(schedule.position))
        with self._training(self._model), torch.enable_grad(), bar as advance:
            schedule.start()
            was_early = None
            while schedule.position < until:
                epoch = self._epoch = self._epoch or self._new_epoch()
                if (is_early := epoch.number < self._epochs_without_dropout) != was_early:
                    self._passes, was_early = self._captured(step, until), is_early
                elif isinstance(self._passes, Captured):
                    self._passes.audit()  # A loader or a loss may have been told of the epoch.
                is_open = self._per_epoch is None
                due = self._saved_at + _SHARE_BETWEEN_CHECKPOINTS * schedule.length
                self._take_steps(step, epoch, min(until, due) if is_open else until, advance)
                if not epoch.upcoming or schedule.is_over:
                    self._end_epoch(step, epoch)
                elif is_open and schedule.position >= due:
                    self._save(step, epoch)
        self._passes = None

    def take_step(self, step: Step, batches: Sequence[Batch], rng: np.random.Generator) -> Any:
        """One update from the mean gradient of `batches`. Returns their mean loss."""
        schedule, optimizer = self.schedule, self._optimizer
        for module in self._follow_progress:
            module.set_training_progress(schedule.position / schedule.length)
        optimizer.set_rate(rate_factor(schedule.position, schedule.length, self._settings))
        passes = self._passes or _Passes(step, optimizer, self._runtime.hardware, self._scaler)
        loss, gradients = passes([step.prepare(batch, rng) for batch in batches])
        if gradients is not None:
            for parameter, gradient in zip(optimizer.parameters, gradients, strict=True):
                parameter.grad = gradient
            self._runtime.ranks.average_gradients(optimizer.parameters)
            optimizer.step(self._scaler)
        schedule.advance()
        self.steps_done += 1
        return loss

    def follow(self, narrow: nn.Module, cut: CutState) -> None:
        """Go on with the narrower model. What the optimizer has gathered is cut alike."""
        wide = self._optimizer
        self._adopt(narrow)
        self._optimizer.take_over(wide, cut)

    def recalibrate_batch_norm(self, model: nn.Module) -> None:
        """Measure running statistics anew where they still recall the training's start."""
        with self._training(model):
            norms = [each for each in model.modules() if isinstance(each, _NormBase)]
            # A model that keeps its norms in eval mode wants their statistics as they are.
            is_wanted = all(norm.training for norm in norms)
        recalled = ((1 - (norm.momentum or 0)) ** (self.steps_done / 4) for norm in norms)
        if is_wanted and any(share > 0.01 for share in recalled):
            self._task.recalibrate(model, self._task.calibration[:_RECALIBRATION_BATCHES])

    @contextmanager
    def _training(self, model: nn.Module) -> Iterator[None]:
        """A sorted batch is no fair sample, so norms that have learnt statistics keep them."""
        with self._runtime.hardware.training(model):
            for norm in model.modules() if self._task.is_sorted else ():
                if isinstance(norm, _NormBase) and norm.running_mean is not None:
                    norm.train(norm.training and not norm.running_mean.any())
            yield

    def _adopt(self, model: nn.Module) -> None:
        self._model = self._runtime.hardware.place(model)
        self._optimizer = self._new_optimizer(model, self._settings)
        self._follow_progress: list[Any] = [
            each for each in model.modules() if hasattr(each, "set_training_progress")
        ]

    def _captured(self, step: Step, until: int) -> Function:
        """Other ranks, a user's optimizer and a scaler need the host before the update."""
        runtime, optimizer = self._runtime, self._optimizer
        updates = runtime.ranks.size == 1 and optimizer.is_own and not self._scaler
        passes, compiled = _Passes(step, optimizer, runtime.hardware, self._scaler, updates), None
        if runtime.hardware.captures and self.schedule.is_long(until):
            # With torch's own draws, so that it can be checked against the plain step.
            fast = torch.compile(step.__call__, dynamic=False, options={"fallback_random": True})
            compiled = replace(passes, step=fast)
        return runtime.captured(passes, f"The step of {self._name}", compiled)

    def _new_epoch(self) -> _Epoch:
        number = self._epochs_done
        batches = self._task.training_batches(self._seed, number, self._shard)
        return _Epoch(number, batches, np.random.default_rng(derive_seed(self._seed, number)))

    def _take_steps(self, step: Step, epoch: _Epoch, until: float, advance: Advance) -> None:
        """Until the schedule has come so far, or the epoch ends."""
        schedule, first, unread, status = self.schedule, len(epoch.losses), [], ""
        is_early = epoch.number < self._epochs_without_dropout
        with (
            seeded(self._seed, epoch.number, self._shard, *([first] if first else [])),
            without_dropout(self._model) if is_early else nullcontext(),
            self._optimizer.training(),
        ):
            epoch.upcoming = epoch.upcoming or self._fetched(epoch)
            if not epoch.upcoming:
                raise InputError(f"A rank gets no batch of `train` in epoch {epoch.number + 1}.")
            while epoch.upcoming and schedule.position < until:
                sums = [
                    each.sum() for each in tensors_in(epoch.upcoming) if each.is_floating_point()
                ]
                unread.append((self.take_step(step, epoch.upcoming, epoch.rng), sums))
                epoch.upcoming = [] if schedule.is_over else self._fetched(epoch)
                is_last = not epoch.upcoming or schedule.position >= until
                if is_last or not status or len(unread) == _STEPS_BETWEEN_REVIEWS:
                    status = self._review(step, epoch, unread)
                    unread = []
                advance(int(schedule.position), status)

    def _fetched(self, epoch: _Epoch) -> list[Batch]:
        batches = list(islice(epoch.batches, self._settings.accumulate))
        # All ranks must take as many steps, though their streams may differ in length.
        return batches[: min(self._runtime.ranks.gathered(len(batches)))]

    def _review(self, step: Step, epoch: _Epoch, unread: list[tuple[Any, list[Any]]]) -> str:
        """Read the steps' losses. Each comes with its batch's sums, which tell of a NaN there."""
        ranks = self._runtime.ranks
        losses = ranks.mean(torch.stack([loss for loss, _ in unread])).flatten().tolist()
        for index, (loss, (_, sums)) in enumerate(zip(losses, unread, strict=True)):
            epoch.losses.append(loss)
            if math.isfinite(loss):
                continue
            if not all(ranks.gathered(all(each.isfinite() for each in sums))):
                raise InputError(
                    f"`train` holds a NaN or an infinite value in step {len(epoch.losses)} of "
                    f"epoch {epoch.number + 1}, and so does that step's loss. Mend or drop it."
                )
            raise self._diverged("The loss", self.steps_done - len(losses) + index + 1, epoch)
        step.review()
        self._runtime.hardware.trim_caches()
        return f"epoch {epoch.number + 1}, loss {fmean(epoch.losses[-1000:]):.3f}"

    def _end_epoch(self, step: Step, epoch: _Epoch) -> None:
        self._epoch, self._epochs_done = None, epoch.number + 1
        if self._per_epoch is None:
            self.schedule.allow(len(epoch.losses) * (self._settings.epochs - self._epochs_done))
        self._save(step, epoch)

    def _save(self, step: Step, epoch: _Epoch) -> None:
        """A training that resumes from within an epoch begins the next one."""
        model, self._saved_at = self._model, self.schedule.position
        floats = [each for each in model.buffers() if each.is_floating_point()]
        self._runtime.ranks.average([each for each in floats if each.layout == torch.strided])
        if not torch.stack([each.isfinite().all() for each in model.parameters()]).all():
            raise self._diverged("A weight", self.steps_done, epoch)
        if self._writer:
            metrics = {"loss": fmean(epoch.losses), "seconds": time.perf_counter() - epoch.started}
            self._writer.log_epoch(self._name, epoch.number + 1, metrics)
            parts = {
                "model": model.state_dict(),
                "pace": self.schedule.state() | {"steps": torch.tensor(self.steps_done)},
                "step": step.state(),
                "optimizer": {} if self.schedule.is_over else self._optimizer.state(),
            }
            tensors = {f"{part}/{key}": parts[part][key] for part in parts for key in parts[part]}
            self._writer.save_checkpoint(self._name, tensors, epoch.number + 1)

    def _restore(self) -> None:
        tensors, epochs = self._writer.load_checkpoint(self._name) if self._writer else ({}, 0)
        parts: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, tensor in tensors.items():
            owner, _, rest = key.partition("/")
            parts[owner][rest] = tensor
        self._stored_step = parts["step"]
        if epochs:
            problem = f"The checkpoint of {self._name} does not fit this model"
            with as_input_error(problem, RuntimeError):
                self._model.load_state_dict(parts["model"])
            self._optimizer.load_state(parts["optimizer"])
            self._epochs_done = epochs
            self.steps_done = int(parts["pace"].get("steps", (self._per_epoch or 0) * epochs))
            self.schedule.restore(self.steps_done, parts["pace"])

    def _diverged(self, what: str, step: int, epoch: _Epoch) -> TrainingDiverged:
        is_kept = epoch.number and self._writer
        kept = f"The checkpoint of epoch {epoch.number} is kept. " if is_kept else ""
        return TrainingDiverged(
            f"{what} became NaN or infinite at step {step} (epoch {epoch.number + 1}) of "
            f"{self._name}. {kept}Lower the learning rate (shrink.lr, supernet.lr, retrain.lr or "
            "trial.lr), lengthen the warm-up, or set precision=fp32."
        )
