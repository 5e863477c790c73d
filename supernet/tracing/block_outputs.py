"""The outputs of a model's residual blocks, such as a transformer's hidden states."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from supernet.devices import plain_encoders
from supernet.graph import FIXED
from supernet.layout import Layout
from supernet.recording import Ids
from supernet.routes import routed


@dataclass(frozen=True)
class BlockOutput:
    block: str
    dim: int
    """That of its channels."""
    atoms: Ids
    """Of each channel, in the whole model."""

    def kept_by(self, narrow: Layout) -> torch.Tensor:
        """The positions of the channels that a narrower model still has."""
        kept = np.concatenate([[FIXED], *narrow.orders])
        return torch.from_numpy(np.flatnonzero(np.isin(self.atoms, kept)))


@contextmanager
def noted_outputs(
    model: nn.Module, outputs: Iterable[BlockOutput]
) -> Iterator[dict[str, torch.Tensor]]:
    """Yields a dict that gets a copy of each, by block and with the channels last.

    A copy passes on a gradient only at positions that get one from the rest of the model. So no
    loss on it can make the model spend itself on padding.
    """
    seen: dict[str, torch.Tensor] = {}

    def note(output: BlockOutput, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        is_bare = torch.is_tensor(result)
        onward, copy = Fork.apply(result if is_bare else result[0], output.dim)
        seen[output.block] = copy.movedim(output.dim, -1)
        return onward if is_bare else type(result)([onward, *result[1:]])

    with ExitStack() as routes:
        for output in outputs:
            routes.enter_context(plain_encoders())
            routes.enter_context(routed(model.get_submodule(output.block), partial(note, output)))
        yield seen


class Fork(torch.autograd.Function):
    """It saves no tensor, which a checkpointed block would miss when it runs again."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.dim = dim
        return tensor.clone(), tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        onward, of_copy = gradients
        return onward + of_copy * onward.any(dim=ctx.dim, keepdim=True), None
