"""Width: how many channels each group keeps, and which ones under locally free sharing."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from itertools import combinations
from math import comb

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from supernet.dimensions import Widths
from supernet.huggingface.adapters import forget_checkpoint
from supernet.huggingface.modeling_pruned import make_saveable
from supernet.layout import Layout, Slicer
from supernet.recording import Ids
from supernet.tensors import aliased
from supernet.variables import Variable
from supernet.widened import Widened, as_stored


class Width:
    """Takes legal widths and patterns only."""

    def __init__(
        self, model: nn.Module, layout: Layout, variables: Sequence[Variable], offset: int
    ) -> None:
        self.layout, self.variables, self.offset = layout, list(variables), offset
        self._slicer = Slicer(layout, model)

    def applied(
        self, widths: Widths, pattern: int, keep_statistics: bool
    ) -> AbstractContextManager[None]:
        positions = self.layout.positions(self.atoms(widths, pattern))
        return self._slicer.sliced(positions, keep_statistics)

    def extracted(self, model: nn.Module, widths: Widths, pattern: int) -> nn.Module:
        small = self.layout.resized(model, self.layout.positions(self.atoms(widths, pattern)))
        if any(isinstance(each, Widened) for each in small.parameters()):
            small = aliased(small, lambda matrix: as_stored(matrix).float())
        return released(small)

    def reorder(self, orders: Sequence[Ids]) -> None:
        """Narrow widths then keep the first atoms of `orders`. No tensor moves."""
        self.layout = replace(self.layout, orders=tuple(orders))

    def atoms(self, widths: Widths, pattern: int) -> list[Ids]:
        atoms = []
        for group, order in zip(self.variables, self.layout.orders, strict=True):
            count, per_bin = widths[group.name] // group.unit, group.bin // group.unit
            atoms.append(order[pattern_channels(count, len(order), per_bin, self.offset, pattern)])
        return atoms

    def atoms_around(self, widths: Widths, pattern: int, spare_bins: int) -> list[Ids]:
        """The sub-network's own atoms first, and then those of the next `spare_bins`."""
        kept, chosen = [], self.atoms(widths, pattern)
        for group, order, own in zip(self.variables, self.layout.orders, chosen, strict=True):
            ceiling = widths[group.name] + spare_bins * group.bin
            most = max(
                width for width in replace(group, floor=0).legal_widths() if width <= ceiling
            )
            kept.append(np.r_[own, order[~np.isin(order, own)]][: most // group.unit])
        return kept

    def distinct_patterns(self, widths: Widths) -> list[int]:
        """The patterns that differ from all earlier ones. At the layers' ends, some do not."""
        first: dict[bytes, int] = {}
        for pattern in range(pattern_count(self.offset)):
            first.setdefault(
                b"".join(map(np.ndarray.tobytes, self.atoms(widths, pattern))), pattern
            )
        return list(first.values())

    def pattern_masks(self, widths: Widths) -> torch.Tensor:
        """For each pattern, a mask over atom numbers."""
        patterns = range(pattern_count(self.offset))
        masks = [self.layout.kept(self.atoms(widths, each)) for each in patterns]
        return torch.from_numpy(np.stack(masks))


def released(small: nn.Module) -> nn.Module:
    """Ready for its own library's ways of saving."""
    make_saveable(small)
    forget_checkpoint(small)
    return small


def pattern_count(offset: int) -> int:
    return comb(2 * offset + 1, offset + 1)


def pattern_channels(
    width: int, max_width: int, bin_width: int, offset: int, pattern: int
) -> NDArray[np.int64]:
    """The `width` channels of one pattern: a fixed prefix, then blocks chosen from the free zone.

    Pattern 0 is the plain prefix. The index wraps where the layer's ends clip the zone.
    """
    below = min(offset + 1, width // bin_width)
    above = min(offset, (max_width - width) // bin_width)
    options = _block_choices(below + above, below)
    prefix = width - below * bin_width
    blocks = prefix + options[pattern % len(options)][:, None] * bin_width + np.arange(bin_width)
    return np.concatenate([np.arange(prefix), blocks.ravel()])


def sharing_degree(channels: NDArray[np.int64], other: NDArray[np.int64]) -> float:
    """The share of the narrower set of channels that the wider one uses too."""
    return len(np.intersect1d(channels, other)) / min(len(channels), len(other))


@cache
def _block_choices(zone: int, chosen: int) -> NDArray[np.int64]:
    return np.array(list(combinations(range(zone), chosen)), dtype=np.int64)
