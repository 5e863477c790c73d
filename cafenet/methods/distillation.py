"""Distillation from the original: of its outputs, its last features and its blocks' outputs.

On examples that the original has learnt by heart, its outputs say little more than the labels.
What lies within it still does, and the student's channels are some of its own, so they need no
projection.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from cafenet.engine.steps import PlainStep, Step
from cafenet.recipes.schema import ShrinkSettings
from cafenet.seeding import seeded
from cafenet.tasks.batch import Batch, Forward, labels_of
from cafenet.tasks.distillation import block_loss, distillation_loss, feature_loss
from cafenet.tasks.example_cache import ExampleCache, Results
from cafenet.tasks.task import Task
from supernet.network import Supernet
from supernet.pruning.features import last_features
from supernet.tensors import device_of
from supernet.tracing.block_outputs import noted_outputs


def is_behind(loss: torch.Tensor, original_loss: float, ratio: float = 3) -> bool:
    return bool(loss > original_loss + (ratio - 1) * abs(original_loss))


def distilled(
    loss: torch.Tensor,
    own: Results,
    wanted: Results,
    labels: Any,
    class_dim: int | None,
    settings: ShrinkSettings,
) -> torch.Tensor:
    """`own` and `wanted` are the outputs, and then perhaps the features in the same channels."""
    imitation = distillation_loss(own[0], wanted[0], labels, settings.temperature, class_dim)
    for features, targets in zip(own[1:], wanted[1:], strict=False):
        # At another resolution, maps of features have other sizes.
        if class_dim is not None and features.shape == targets.shape:
            error = feature_loss(features, targets, labels, own[0].shape[class_dim])
            imitation = imitation + settings.feature_weight * error
    return loss.lerp(imitation.to(loss.dtype), settings.distill or 0)


@dataclass(frozen=True)
class _Distilling(Step):
    loss: Callable[[Batch], torch.Tensor]

    def __call__(self, batch: Batch) -> torch.Tensor:
        return self.loss(batch)


class Teacher:
    def __init__(
        self, model: nn.Module, task: Task, settings: Any, net: Supernet | None = None
    ) -> None:
        if net is None:
            fields = {"distill": settings.distill, "temperature": settings.temperature}
            settings = ShrinkSettings(distill_on="all", feature_weight=0, block_weight=0, **fields)
        self._model, self._task, self._settings = task.eval_mode(model), task, settings
        self._cache, self._head = ExampleCache(), task.outputs
        is_wanted = settings.feature_weight and self._head.class_dim is not None
        self._features = last_features(net, task.probes()[0]) if net and is_wanted else None
        self._blocks = net.found.block_outputs if net and settings.block_weight else []

    def step(self, student: nn.Module, net: Supernet | None = None) -> Step:
        if not self._settings.distill or self._head.kind == "none":
            return PlainStep(student, self._task)
        layout: Any = net and net.width.layout
        dropped = [each.name for each in net.depth.dropped(net.widest)] if net else []
        device = device_of(student)
        kept = self._features.kept_by(layout) if self._features else torch.arange(0)
        of_blocks = {
            each.block: each.kept_by(layout).to(device)
            for each in self._blocks
            if each.block not in dropped
        }
        return _Distilling(partial(self._loss, student, kept.to(device), of_blocks))

    def _loss(
        self,
        student: nn.Module,
        kept: torch.Tensor,
        of_blocks: Mapping[str, torch.Tensor],
        batch: Batch,
    ) -> torch.Tensor:
        # A loss that draws noise must draw the same for both.
        seed = int(torch.randint(1 << 31, (), device="cpu"))
        blocks = [each for each in self._blocks if each.block in of_blocks]
        with noted_outputs(student, blocks) as own_states:
            (loss, outputs), features = self._forward(student, batch, seed)
        if (
            self._settings.distill < 1
            and self._settings.distill_on == "behind"
            and not is_behind(loss, self._task.original_loss, self._settings.behind_ratio)
        ):
            return loss
        if blocks:
            # They would fill the cache within a few batches.
            with noted_outputs(self._model, blocks) as states:
                targets, *taught = self._taught(batch, seed)
            error = block_loss(own_states, states, of_blocks)
        else:
            with seeded(seed):
                inputs = self._task.inputs(self._model, batch)
            targets, *taught = self._cache.results(inputs, partial(self._taught, batch, seed))
        own, wanted = (
            (self._head.prediction(outputs), *features),
            (targets, *(f[..., kept] for f in taught)),
        )
        loss = distilled(loss, own, wanted, labels_of(batch), self._head.class_dim, self._settings)
        return (
            loss + self._settings.distill * self._settings.block_weight * error if blocks else loss
        )

    @torch.no_grad()
    def _taught(self, batch: Batch, seed: int) -> list[torch.Tensor]:
        (_, outputs), features = self._forward(self._model, batch, seed)
        return [self._head.prediction(outputs), *features]

    def _forward(
        self, model: nn.Module, batch: Batch, seed: int
    ) -> tuple[Forward, list[torch.Tensor]]:
        with seeded(seed):
            if not self._features:
                return self._task.forward(model, batch), []
            with self._features.noted(model) as seen:
                return self._task.forward(model, batch), seen[:1]
