"""A batch, and what a model makes of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Batch = Any
Model = Callable[..., Any]
Shard = tuple[int, int]
"""This rank, and the number of ranks."""


class Forward(NamedTuple):
    loss: torch.Tensor
    outputs: Any
