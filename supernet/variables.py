"""The variables of a search, and their bounds. Recipes read this, so it imports no model."""

from dataclasses import dataclass, field
from typing import Literal, get_args

DimensionName = Literal["width", "heads", "depth", "resolution"]
DIMENSIONS = get_args(DimensionName)
MAX_OFFSET = 6
MAX_WIDEN = 8.0


@dataclass(frozen=True)
class Variable:
    """Channels that change together. All numbers count output channels of the first layer.

    A block is a group too, of width 1 or 0, and so is the height of the images.
    """

    name: str
    layers: tuple[str, ...]
    width: int
    """In the user's model."""
    max_width: int
    step: int
    bin: int
    sensitivity: float = 0.0
    """The FLOPs that one channel costs in the full supernet."""
    unit: int = field(default=1, repr=False)
    mixed: bool = field(default=False, repr=False)
    dimension: DimensionName = "width"
    """With "heads", the width falls by whole attention heads."""
    pinned: bool = field(default=False, repr=False)
    """Searches leave it whole."""
    block: str | None = field(default=None, repr=False)
    """The variable of the block that holds all its layers."""
    values: tuple[int, ...] = field(default=(), repr=False)
    """All legal ones, ascending, where they are no numbers of channels."""
    floor: float = field(default=0, repr=False)
    """Searches go no lower."""

    @classmethod
    def listed(
        cls,
        name: str,
        dimension: DimensionName,
        values: tuple[int, ...],
        layers: tuple[str, ...] = (),
    ) -> "Variable":
        own = values[-1]
        return cls(name, layers, own, own, 1, 1, dimension=dimension, values=values)

    @property
    def whole(self) -> int:
        return min(self.width, self.max_width)

    def allows(self, width: int) -> bool:
        if self.values:
            return width in self.values and width <= self.max_width
        return 0 < width <= self.max_width and (width % self.step == 0 or width == self.width)

    def legal_widths(self, min_ratio: float = 0.0) -> list[int]:
        """Ascending: the multiples of the step and the model's own width, from `min_ratio` up."""
        if self.pinned:
            return [self.whole]
        if self.values:
            return list(filter(self.allows, self.values))
        widths = {*range(self.step, self.max_width + 1, self.step), self.whole}
        least = min(max(min_ratio * self.width, self.floor), self.max_width)
        return sorted(width for width in widths if width >= least)

    def binned_widths(self, min_ratio: float = 0.0) -> list[int]:
        """Whole numbers of bins. Both ends and the model's own width stay reachable."""
        legal = self.legal_widths(min_ratio)
        landmarks = (legal[0], legal[-1], self.width)
        return [width for width in legal if width % self.bin == 0 or width in landmarks]

    def nearest(self, width: float) -> int:
        return min(self.legal_widths(), key=lambda legal: (abs(legal - width), -legal))
