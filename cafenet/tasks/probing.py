"""The losses on fixed batches, by whose gradients channels are judged."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import nn

from cafenet.seeding import seeded
from cafenet.tasks.batch import Batch, Forward
from supernet.pruning.importance import Probe
from supernet.tensors import tensors_in


class ProbedTask(Protocol):
    def probes(self, of_outputs: bool = False) -> list[Probe]:
        """Of the loss; or of a random projection of the outputs, which has a gradient anywhere."""

    def recalibrate(self, model: nn.Module, batches: int) -> None: ...


def probes_of(
    forward: Callable[[nn.Module, Batch], Forward],
    batches: Sequence[Batch],
    sizes: Sequence[int],
    of_outputs: bool,
) -> list[Probe]:
    def probed(number: int, model: nn.Module) -> torch.Tensor:
        with seeded(number):
            loss, outputs = forward(model, batches[number])
            floats = [
                each for each in tensors_in(outputs) if of_outputs and each.is_floating_point()
            ]
            return sum(((each * torch.randn_like(each)).sum() for each in floats), loss)

    return [Probe(partial(probed, number), size) for number, size in enumerate(sizes)]
