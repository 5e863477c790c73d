"""Judge a trained model's channels, and repair its layers after a cut."""

from typing import Protocol

from torch import nn

from supernet.dimensions.depth import Depth
from supernet.dimensions.resolution import Resolution
from supernet.dimensions.width import Width
from supernet.tracing.variables import Variables


class Prunable(Protocol):
    """What pruning needs of a `Supernet`, which in turn sorts its channels by their importance."""

    model: nn.Module
    found: Variables
    width: Width
    depth: Depth
    resolution: Resolution

    @property
    def widest(self) -> dict[str, int]: ...
