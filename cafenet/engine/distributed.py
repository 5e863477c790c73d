"""The processes of a torchrun job. Without torchrun there is one, and nothing is sent."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache, partial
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
    def joined(cls) -> "Ranks":
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            dist.init_process_group(_backend(), timeout=_PATIENCE)
            # Not at the end of the call: a group that starts again can meet the old one's keys.
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return cls()
        _own_group(dist.group.WORLD)  # All ranks must make it at the same time.
        return cls(dist.get_rank(), dist.get_world_size())

    def mean(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size == 1:
            return tensor
        # No backend sends from MPS.
        total = tensor.detach().to(tensor.device if tensor.is_cuda else "cpu", copy=True)
        dist.all_reduce(total, group=self._group)
        return total.div_(self.size).to(tensor.device)

    @torch.no_grad()
    def average(self, tensors: Sequence[torch.Tensor]) -> None:
        """In place, with one all-reduce for each type of number."""
        for dtype in dict.fromkeys(each.dtype for each in tensors) if self.size > 1 else ():
            alike = [each for each in tensors if each.dtype == dtype]
            flat = self.mean(torch.cat([each.flatten() for each in alike]))
            parts = flat.split([each.numel() for each in alike])
            torch._foreach_copy_(alike, list(map(torch.Tensor.view_as, parts, alike)))

    def average_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """As in a single process, a parameter that no rank has used is left without a gradient.

        DistributedDataParallel wants one `forward` for each backward pass. A step here may run
        several sub-networks and keep one, or call the model through the user's own function.
        """
        if self.size == 1:
            return
        # How many sparse dimensions each gradient has, or -1 where there is none.
        own = [-1 if each.grad is None else each.grad.sparse_dim() for each in parameters]
        kinds = map(max, *self.gathered(own))
        used = [(each, dims) for each, dims in zip(parameters, kinds, strict=True) if dims >= 0]
        gradients = [
            torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
            for each, _ in used
        ]
        self.average(gradients)
        for (parameter, dims), gradient in zip(used, gradients, strict=True):
            parameter.grad = gradient.to_sparse(dims) if dims else gradient

    def share(self, *modules: nn.Module) -> None:
        """Give all ranks the first one's weights."""
        for module in modules if self.size > 1 else ():
            state = self.from_leader(partial(_state_on_cpu, module))
            module.load_state_dict(state)

    def gathered(self, own: T) -> list[T]:
        shares = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(shares, own, self._group)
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
        dist.broadcast_object_list(outcome, 0, self._group)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    @property
    def _group(self) -> Any:
        return _own_group(dist.group.WORLD)


@lru_cache(maxsize=1)
def _own_group(world: Any) -> Any:
    """A group that the user has started may time out in minutes, or send only from a GPU."""
    backend = _backend() if "nccl" in dist.get_backend_config(world) else "gloo"
    return dist.new_group(timeout=_PATIENCE, backend=backend)


def _backend() -> str:
    """Objects go by gloo, and so wait for no GPU. NCCL refuses two ranks on one GPU."""
    has_own_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return "cpu:gloo,cuda:nccl" if has_own_gpu and dist.is_nccl_available() else "gloo"


def _state_on_cpu(module: nn.Module) -> dict[str, torch.Tensor]:
    """Else each rank would unpickle it onto the first one's GPU."""
    return map_tensors(torch.Tensor.cpu, module.state_dict())
