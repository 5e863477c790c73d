"""What all methods get alike: a trained model, its data, its loss and its metric."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

Batches = Iterable[Any]
"""Of pairs `(images, labels)`, or of mappings for a Hugging Face model."""


@dataclass(frozen=True)
class Workload:
    original: nn.Module
    train: Batches
    """Shuffled by torch's generator. Its first batch always has the same shape."""
    validation: Batches
    tests: Mapping[str, Batches]
    metric: Callable[[nn.Module, Batches], float]
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None
    """None where the model returns its own."""
    exempt_flops: int = 0
    """Of the original's FLOPs, those that a budget in percent does not apply to."""

    def forward(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss and the logits."""
        if self.loss is None:
            outputs = model(**batch)
            return outputs.loss, outputs.logits
        logits = model(batch[0])
        return self.loss(logits, batch[1]), logits

    def example(self) -> torch.Tensor:
        with torch.random.fork_rng(devices=[]):
            batch = next(iter(self.train))
        return inputs_of(batch)[:1]

    @torch.no_grad()
    def flops(self, model: nn.Module) -> int:
        """Multiply-adds for one example, by torch's counter. It leaves `model` in eval mode."""
        example = self.example()
        # The counter cannot see into the CPU's fused attention.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            model.eval()(example)
        return counter.get_total_flops() // 2

    def budget(self, percent: float) -> int:
        scaled = self.flops(self.original) - self.exempt_flops
        return self.exempt_flops + int(scaled * percent / 100)

    @torch.no_grad()
    def scores(self, model: nn.Module, part: str) -> dict[str, float]:
        splits = {"validation": self.validation} if part == "validation" else self.tests
        return {name: self.metric(model.eval(), batches) for name, batches in splits.items()}


def inputs_of(batch: Any) -> torch.Tensor:
    return next(iter(batch.values())) if isinstance(batch, Mapping) else batch[0]
