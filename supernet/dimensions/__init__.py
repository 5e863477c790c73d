"""The ways in which a model can shrink. Each is a `Dimension`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from torch import nn

from supernet.variables import Variable

Widths = Mapping[str, int]
"""A candidate: the value of each variable, by its name."""


class Dimension(Protocol):
    variables: list[Variable]
    """With their legal values, and the FLOPs that one unit of each costs."""

    def applied(
        self, widths: Widths, pattern: int, keep_statistics: bool
    ) -> AbstractContextManager[None]:
        """Make the supernet's model run as this candidate, with gradients to its weights."""

    def extracted(self, model: nn.Module, widths: Widths, pattern: int) -> nn.Module:
        """`model` as this candidate. Width comes first and copies it; the rest change the copy."""
