"""The processes of a torchrun job. Without torchrun there is one, and nothing is sent."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

T = TypeVar("T")


def is_leader() -> bool:
    return os.environ.get("RANK", "0") == "0"


class Ranks:
    def __init__(self, device: torch.device) -> None:
        self._started = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
        if self._started:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)

    def close(self) -> None:
        if self._started:
            dist.destroy_process_group()

    def mean(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size == 1:
            return tensor
        total = tensor.detach().clone()
        dist.all_reduce(total)
        return total / self.size

    def average_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """One all-reduce a step. DDP's buckets would gain little: each step uses other slices."""
        if self.size == 1:
            return
        gradients = []
        for parameter in parameters:
            if parameter.requires_grad:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(parameter.grad)
        self.average(gradients)

    def average(self, tensors: Sequence[torch.Tensor]) -> None:
        if self.size > 1 and tensors:
            flat = self.mean(torch.cat([tensor.flatten() for tensor in tensors]))
            parts = flat.split([tensor.numel() for tensor in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part.view(tensor.shape))

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def from_leader(self, action: Callable[[], T]) -> T:
        """Only the first rank acts. All get its result or its error, so none needs its disk."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]
