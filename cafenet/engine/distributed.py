"""The processes of a torchrun job. Without torchrun there is one, and nothing is sent."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from supernet.tensors import map_tensors

T = TypeVar("T")

# Ranks wait while one measures a profile or trains a candidate. torchrun ends them if one dies.
_PATIENCE = timedelta(hours=24)


def is_leader() -> bool:
    return os.environ.get("RANK", "0") == "0"


@dataclass(frozen=True)
class Ranks:
    """By default, one process on its own."""

    rank: int = 0
    size: int = 1

    @classmethod
    def joined(cls, device: torch.device) -> "Ranks":
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            # Windows has CUDA, but no NCCL.
            has_nccl = device.type == "cuda" and dist.is_nccl_available()
            dist.init_process_group("nccl" if has_nccl else "gloo", timeout=_PATIENCE)
            # Not at the end of the call: a group that starts again can meet the old one's keys.
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        is_shared = dist.is_available() and dist.is_initialized()
        return cls(dist.get_rank(), dist.get_world_size()) if is_shared else cls()

    def mean(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.size == 1 else self.start_mean(tensor.detach().clone())()

    def start_mean(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """It may overwrite `tensor`. The function that it returns waits for the mean."""
        device, total = tensor.device, tensor.to(_carrier(tensor.device))
        work = dist.all_reduce(total, async_op=True)

        def wait() -> torch.Tensor:
            work.wait()
            return total.div_(self.size).to(device)

        return wait

    def average(self, tensors: Sequence[torch.Tensor]) -> None:
        if self.size > 1 and tensors:
            flat = self.mean(torch.cat([tensor.flatten() for tensor in tensors]))
            parts = flat.split([tensor.numel() for tensor in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.copy_(part.view(tensor.shape))

    def share(self, *modules: nn.Module) -> None:
        """Give all ranks the first one's weights."""
        for module in modules if self.size > 1 else ():
            state = self.from_leader(partial(_state_on_cpu, module))
            module.load_state_dict(state)

    def gathered(self, own: T) -> list[T]:
        shares = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(shares, own)
        return shares

    def in_turns(self, work: Callable[[Any], T], items: Sequence[Any]) -> Iterator[list[T]]:
        """Each rank takes one item of a turn, and all get that turn's results, in order."""
        for start in range(0, len(items), self.size):
            shares = self.gathered([work(item) for item in items[start + self.rank :][:1]])
            yield [result for share in shares for result in share]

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


def _carrier(device: torch.device) -> torch.device:
    """NCCL sends only from CUDA, and gloo from there or from the CPU, but not from MPS."""
    backend = dist.get_backend()
    if backend == "nccl" and device.type != "cuda":
        return torch.device("cuda")
    return torch.device("cpu") if backend == "gloo" and device.type != "cuda" else device


def _state_on_cpu(module: nn.Module) -> dict[str, torch.Tensor]:
    """Else each rank would unpickle it onto the first one's GPU."""
    return map_tensors(torch.Tensor.cpu, module.state_dict())
