"""The steps of a supernet: min-min on slices of its weights, or on masks at full width."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from cafenet.engine.distributed import Ranks
from cafenet.engine.hardware import Runtime
from cafenet.engine.steps import Step
from cafenet.methods.distillation import output_error
from cafenet.recipes.schema import SupernetSettings
from cafenet.seeding import seeded
from cafenet.tasks.batch import Batch
from cafenet.tasks.task import Task
from supernet.dimensions import Widths
from supernet.layout import Masker
from supernet.network import Supernet
from supernet.statistics import own_statistics
from supernet.tensors import device_of, map_tensors, sent, tensors_in

DrawWidths = Callable[[np.random.Generator], Widths]
Loss = Callable[[nn.Module, Batch], torch.Tensor]

_PATTERNS_PER_READ = 3
# cuDNN keeps only 10 bits of an fp32 input.
_ROUNDING = 0.02


def supernet_step(
    net: Supernet,
    task: Task,
    draw: DrawWidths,
    narrowest: Widths,
    runtime: Runtime,
    settings: SupernetSettings,
) -> Step:
    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        return task.forward(model, batch).loss

    def imitation(model: nn.Module, taught: tuple[Batch, Any]) -> torch.Tensor:
        batch, targets = taught
        loss, result = task.forward(model, batch)
        return output_error(result, targets, loss, batch, task.outputs, 1.0)

    # Ranks must compare their losses within a step, which a graph here cannot hold.
    has_graph = runtime.hardware.captures and runtime.ranks.size == 1
    is_worth_masking = settings.step == "auto" and has_graph and not settings.whole
    is_masked = settings.step == "masked" or (is_worth_masking and can_be_masked(net, task))
    kind = MaskedStep if is_masked else MinMinStep
    options = runtime.ranks, settings.pattern == "random", settings.min_min_share
    if settings.sandwich:
        draws = [lambda rng: narrowest, draw, draw]
        students = [kind(net, imitation, each, *options) for each in draws]
        return SandwichStep(net, task, students)
    return kind(net, loss, (lambda rng: net.widest) if settings.whole else draw, *options)


@torch.no_grad()
def can_be_masked(net: Supernet, task: Task) -> bool:
    """Whether masks at full width give what slices give. One narrow network tries it."""
    if any(group.mixed or group.values for group in net.groups):
        return False
    widths, batch, answers = net.uniform(0.5), task.calibration[0], []
    mask = net.width.pattern_masks(widths)[0].to(device_of(net))
    for narrowed in (net.subnet(widths, 0), Masker(net.width.layout, net.model).masked(mask)):
        with narrowed, own_statistics(net.model, task.eval_mode), seeded(0):
            answers.append(tensors_in(task.forward(net.model, batch)))
    return all(
        sliced.shape == masked.shape and (sliced - masked).norm() <= _ROUNDING * sliced.norm()
        for sliced, masked in zip(*answers, strict=True)
        if sliced.is_floating_point()
    )


@dataclass(frozen=True)
class MinMinStep(Step):
    """Draw widths, run their patterns, and keep only the graph of the one with the least loss."""

    net: Supernet
    loss: Loss
    draw: DrawWidths
    ranks: Ranks
    at_random: bool = False
    """Run only one pattern, whichever."""
    min_min_share: float = 1.0
    """Of the steps. The others run only the prefix."""

    def prepare(self, batch: Batch, rng: np.random.Generator) -> tuple[Batch, Any]:
        widths = self.draw(rng)
        return batch, (widths, self._drawn_pattern(rng) or self.net.width.distinct_patterns(widths))

    def _drawn_pattern(self, rng: np.random.Generator) -> list[int] | None:
        """None if the patterns are to compete."""
        if self.at_random:
            return [int(rng.integers(self.net.patterns))]
        return None if rng.random() < self.min_min_share else [0]

    def __call__(self, prepared: tuple[Batch, Any]) -> torch.Tensor:
        batch, (widths, patterns) = prepared
        losses = (self._sliced_loss(batch, widths, pattern) for pattern in patterns)
        # To read a loss is to wait for the GPU, so several graphs are held for one reading there.
        held = [next(losses)]
        per_read = 1 if held[0].is_cpu else _PATTERNS_PER_READ - 1
        for _ in range(1, len(patterns), per_read):
            held += islice(losses, per_read)
            held = [held[int(self._least(held))]]
        return held[0]

    def _sliced_loss(self, batch: Batch, widths: Widths, pattern: int) -> torch.Tensor:
        with self.net.subnet(widths, pattern) as model:
            return self.loss(model, batch)

    def _least(self, losses: list[torch.Tensor]) -> torch.Tensor:
        # All ranks must back-propagate the same pattern, so they compare their mean loss.
        return self.ranks.mean(torch.stack(losses).detach()).argmin()


class MaskedStep(MinMinStep):
    """Min-min with static shapes and no wait for the device, so that one graph serves all widths.

    A captured backward pass cannot pick among patterns, so the best one is run a second time.
    """

    def prepare(self, batch: Batch, rng: np.random.Generator) -> tuple[Batch, torch.Tensor]:
        masks = self.net.width.pattern_masks(self.draw(rng))
        return batch, sent(masks[self._drawn_pattern(rng) or slice(None)], device_of(self.net))

    def __call__(self, prepared: tuple[Batch, torch.Tensor]) -> torch.Tensor:
        batch, masks = prepared
        if len(masks) > 1:
            with torch.no_grad():
                losses = [self._masked_loss(batch, mask) for mask in masks]
            masks = masks.index_select(0, self._least(losses)[None])
        return self._masked_loss(batch, masks[0])

    def _masked_loss(self, batch: Batch, mask: torch.Tensor) -> torch.Tensor:
        with self._masker.masked(mask):
            return self.loss(self.net.model, batch)

    @cached_property
    def _masker(self) -> Masker:
        return Masker(self.net.width.layout, self.net.model)


@dataclass(frozen=True)
class SandwichStep(Step):
    """The sandwich rule with in-place distillation (Yu and Huang, 2019)."""

    net: Supernet
    task: Task
    students: Sequence[MinMinStep]
    """Their batch is a pair: the task's, and the widest network's outputs."""

    def prepare(self, batch: Batch, rng: np.random.Generator) -> tuple[Batch, list[Any]]:
        return batch, [student.prepare(batch, rng)[1] for student in self.students]

    def __call__(self, prepared: tuple[Batch, list[Any]]) -> torch.Tensor:
        batch, draws = prepared
        with self.net.subnet(self.net.widest, 0) as model:
            loss, outputs = self.task.forward(model, batch)
        taught = (batch, map_tensors(torch.Tensor.detach, outputs))
        pairs = zip(self.students, draws, strict=True)
        return torch.stack([loss, *(student((taught, drawn)) for student, drawn in pairs)]).mean()
