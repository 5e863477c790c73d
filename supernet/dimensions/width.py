"""Width: how many channels each group keeps, and which ones."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from supernet.dimensions import Widths
from supernet.groups import Variable
from supernet.layout import Layout, Slicer
from supernet.patterns import pattern_channels, pattern_count
from supernet.recording import Ids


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
        return self.layout.resized(model, self.layout.positions(self.atoms(widths, pattern)))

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
            most = max(width for width in group.legal_widths() if width <= ceiling)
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
