"""The steps of a supernet: min-min on slices of its weights, or on masks at full width."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from cafenet.engine.distributed import Ranks
from cafenet.engine.steps import Step
from cafenet.recipes.schema import SupernetSettings
from cafenet.tasks.batch import Batch, Model
from cafenet.tasks.images.task import ImageTask
from supernet.dimensions import Widths
from supernet.layout import Masker
from supernet.network import Supernet
from supernet.tensors import device_of, sent

DrawWidths = Callable[[np.random.Generator], Widths]
Loss = Callable[[Model, Batch], torch.Tensor]

_PATTERNS_PER_READ = 3
_WARM_UP_STEPS = 3
_TIMED_STEPS = 10


def supernet_step(
    net: Supernet,
    task: ImageTask,
    draw: DrawWidths,
    narrowest: Widths,
    ranks: Ranks,
    settings: SupernetSettings,
) -> Step:
    def loss(model: Model, batch: Batch) -> torch.Tensor:
        return task.forward(model, batch).loss

    at_random = settings.pattern == "random"
    if settings.sandwich:
        return SandwichStep(net, task, [lambda rng: narrowest, draw, draw], ranks, at_random)
    draw = (lambda rng: net.widest) if settings.whole else draw
    sliced = MinMinStep(net, loss, draw, ranks, at_random)
    if settings.step == "sliced":
        return sliced
    masked = MaskedStep(net, loss, draw, ranks, at_random)
    return masked if settings.step == "masked" else FastestStep([sliced, masked], net, ranks)


@dataclass(frozen=True)
class MinMinStep:
    """Draw widths, run their patterns, and keep only the graph of the one with the least loss."""

    net: Supernet
    loss: Loss
    draw: DrawWidths
    ranks: Ranks
    at_random: bool = False
    """Run only one pattern, whichever."""

    def __call__(self, batch: Batch, rng: np.random.Generator) -> torch.Tensor:
        widths = self.draw(rng)
        patterns = (
            [int(rng.integers(self.net.patterns))]
            if self.at_random
            else self.net.width.distinct_patterns(widths)
        )
        losses = (
            self.loss(partial(self.net, widths=widths, pattern=pattern), batch)
            for pattern in patterns
        )
        # To read a loss is to wait for the GPU, so several graphs are held for one reading there.
        held = [next(losses)]
        per_read = 1 if held[0].is_cpu else _PATTERNS_PER_READ - 1
        for _ in range(1, len(patterns), per_read):
            held += islice(losses, per_read)
            # All ranks must back-propagate the same pattern, so they compare their mean loss.
            held = [held[int(self.ranks.mean(torch.stack(held).detach()).argmin())]]
        return held[0]


@dataclass(frozen=True)
class SandwichStep:
    """The sandwich rule with in-place distillation (Yu and Huang, 2019)."""

    net: Supernet
    task: ImageTask
    students: Sequence[DrawWidths]
    ranks: Ranks
    at_random: bool

    def __call__(self, batch: Batch, rng: np.random.Generator) -> torch.Tensor:
        loss, outputs = self.task.forward(partial(self.net, widths=self.net.widest), batch)
        taught = partial(self.task.soft_label_loss, targets=outputs)
        steps = (
            MinMinStep(self.net, taught, draw, self.ranks, self.at_random) for draw in self.students
        )
        return torch.stack([loss, *(step(batch, rng) for step in steps)]).mean()


class MaskedStep:
    """Min-min with static shapes and no wait for the device, captured as CUDA graphs on CUDA.

    A captured backward pass cannot pick among graphs, so the best pattern is run a second time.
    """

    def __init__(
        self, net: Supernet, loss: Loss, draw: DrawWidths, ranks: Ranks, at_random: bool = False
    ) -> None:
        self._net, self._loss, self._draw, self._ranks = net, loss, draw, ranks
        self._at_random = at_random
        self._passes: dict[tuple[torch.Size, bool], nn.Module] = {}

    def __call__(self, batch: Batch, rng: np.random.Generator) -> torch.Tensor:
        for parameter in self._net.parameters():
            if parameter.grad is not None:
                # It may still be the graph's own buffer, which the replay overwrites.
                parameter.grad = parameter.grad.clone()
        masks = sent(self._net.width.pattern_masks(self._draw(rng)), batch[0].device)
        if self._at_random:
            masks = masks[int(rng.integers(len(masks)))][None]
        if len(masks) > 1:
            losses = self._run(*batch, masks, learns=False).detach()
            masks = masks.index_select(0, self._ranks.mean(losses).argmin(0, keepdim=True))
        return self._run(*batch, masks, learns=True)[0]

    def _run(self, *tensors: torch.Tensor, learns: bool) -> torch.Tensor:
        key = (tensors[0].shape, learns)
        if any(shape != key[0] for shape, _ in self._passes):
            # The old graphs tie the gradients to their own stream, and only cycles hold them.
            self._passes.clear()
            gc.collect()
        if key not in self._passes:
            passes: Any = _MaskedLosses(self._net, self._loss, learns)
            if tensors[0].is_cuda:
                static = tuple(tensor.clone() for tensor in tensors)
                passes = torch.cuda.make_graphed_callables(passes, static, allow_unused_input=True)
            self._passes[key] = passes
        return self._passes[key](*tensors)


class _MaskedLosses(nn.Module):
    def __init__(self, net: Supernet, loss: Loss, learns: bool) -> None:
        super().__init__()
        self.model = net.model
        self._masker = Masker(net.width.layout, net.model)
        self._loss = loss
        self._learns = learns

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        (*batch, masks), losses = tensors, []
        with torch.set_grad_enabled(self._learns):
            for mask in masks:
                with self._masker.masked(mask):
                    losses.append(self._loss(self.model, batch))
            return torch.stack(losses)


class FastestStep:
    """Times `steps` on its first batch, over the same widths, and is the fastest from then on."""

    def __init__(self, steps: list[Step], model: nn.Module, ranks: Ranks) -> None:
        self.steps, self._model, self._ranks = steps, model, ranks

    def __call__(self, batch: Batch, rng: np.random.Generator) -> torch.Tensor:
        if len(self.steps) > 1:
            seconds = [self._seconds(step, batch) for step in self.steps]
            self.steps = [
                self.steps[
                    int(
                        self._ranks.mean(
                            torch.tensor(seconds, device=device_of(self._model))
                        ).argmin()
                    )
                ]
            ]
        return self.steps[0](batch, rng)

    def _seconds(self, step: Step, batch: Batch) -> float:
        rng = np.random.default_rng(0)
        for count in (_WARM_UP_STEPS, _TIMED_STEPS):
            started = time.perf_counter()
            for _ in range(count):
                step(batch, rng).backward()
                self._model.zero_grad()
            if device_of(self._model).type != "cpu":
                torch.accelerator.synchronize()
        return time.perf_counter() - started
