"""Average the ranks' gradients in buckets, each sent while the backward pass fills the next.

DistributedDataParallel does this for one module's `forward`. A step here may run several
sub-networks and keep one, or call the model through the user's own function.
"""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from cafenet.engine.distributed import Ranks
from cafenet.engine.folded_norm import Normalise
from supernet.tensors import sent
from supernet.tracing.block_outputs import Fork

_FIRST_BUCKET_BYTES = 1 << 20
_BUCKET_BYTES = 25 << 20
_OUR_FUNCTIONS = (Normalise._backward_cls, Fork._backward_cls)

Bucket = list[nn.Parameter]


class GradientAverage:
    """Of one step. All ranks send the same buckets in one order, whenever each has them ready."""

    def __init__(self, parameters: Iterable[nn.Parameter], ranks: Ranks) -> None:
        self._ranks = ranks
        self._unsent = deque(_buckets(parameters) if ranks.size > 1 else ())
        self._sent: list[tuple[Bucket, Callable[[], torch.Tensor]]] = []

    def last_backward(self, loss: torch.Tensor) -> None:
        """Gradients of earlier passes are in the parameters, and go out with this one's."""
        awaited = _reached_leaves(loss) if self._unsent else None
        if awaited is None:
            loss.backward()
            return

        def send_ready(parameter: torch.Tensor) -> None:
            awaited.remove(id(parameter))
            while self._unsent and awaited.isdisjoint(map(id, self._unsent[0])):
                self._send_next()

        with ExitStack() as hooks:
            for parameter in (each for bucket in self._unsent for each in bucket):
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(send_ready))
            loss.backward()

    def finish(self) -> None:
        """As in a single process, a parameter that no rank has used is left without a gradient."""
        while self._unsent:
            self._send_next()
        for bucket, mean in self._sent:
            *parts, usage = mean().split([*(each.numel() for each in bucket), len(bucket)])
            # To read it is to wait for the device, so only a rank that lacks a gradient does.
            lacks_one = any(each.grad is None for each in bucket)
            are_used = usage.bool().tolist() if lacks_one else [True] * len(bucket)
            for parameter, part, is_used in zip(bucket, parts, are_used, strict=True):
                if is_used:
                    _store(parameter, part.view(parameter.shape))

    def _send_next(self) -> None:
        bucket = self._unsent.popleft()
        parts = [
            each.new_zeros(each.numel()) if each.grad is None else each.grad.to_dense().flatten()
            for each in bucket
        ]
        usage = torch.tensor([each.grad is not None for each in bucket], dtype=parts[0].dtype)
        flat = torch.cat([*parts, sent(usage, parts[0].device)])
        self._sent.append((bucket, self._ranks.start_mean(flat)))


def _buckets(parameters: Iterable[nn.Parameter]) -> list[Bucket]:
    """From the last layer to the first, which is about the order of their gradients."""
    buckets: list[Bucket] = []
    room = 0
    for parameter in reversed([each for each in parameters if each.requires_grad]):
        if room <= 0:
            room = _BUCKET_BYTES if buckets else _FIRST_BUCKET_BYTES
            buckets.append([])
        buckets[-1].append(parameter)
        room -= parameter.nbytes
    return buckets


def _reached_leaves(loss: torch.Tensor) -> set[int] | None:
    """The ids of the tensors that will get a gradient, so that no bucket waits for any other.

    None behind another's Function written in Python, which may run a backward pass of its own,
    as gradient checkpointing does.
    """
    pending: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen, leaves = set(pending), set()
    while pending:
        node = pending.pop()
        if isinstance(node, BackwardCFunction) and not isinstance(node, _OUR_FUNCTIONS):
            return None
        if hasattr(node, "variable"):
            leaves.add(id(node.variable))
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return leaves


def _store(parameter: nn.Parameter, gradient: torch.Tensor) -> None:
    if parameter.grad is None:
        # Fused optimizers assume that a gradient has its parameter's memory layout.
        parameter.grad = torch.empty_like(parameter).copy_(gradient)
    elif parameter.grad.is_sparse:
        parameter.grad = gradient.to_sparse(parameter.grad.sparse_dim())
    else:
        parameter.grad.copy_(gradient)
