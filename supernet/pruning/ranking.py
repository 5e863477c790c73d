"""The order of a group's channels: each counts only for what those before it do not predict."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg.lapack import dpstrf
from torch import nn

from supernet.devices import in_float64
from supernet.layout import Layout, Reader
from supernet.pruning.hooks import rows_for, sampled_rows
from supernet.recording import Ids

MOST_GRAM_ENTRIES = 1 << 26
"""Of all the Gram matrices that are held at once, unless one alone has more."""
UNKNOWN = 1e100
"""The loss of what no gradient reaches, which is therefore the last to go."""

# Of one group, unless a weight has more. In a wider one, only nearby channels are compared.
_GRAM_ENTRIES = 4096**2
# Of a channel's loss. With it, few rows give about the cut that plenty of rows give.
_LEAST_UNPREDICTED = 0.25
_PANEL = 256

Floats = NDArray[np.float64]


class Ranking(NamedTuple):
    order: Ids
    """A group's atoms. Those to keep come first."""
    gains: Floats
    """By how much each of them lowers the loss, once all before it are kept."""
    unmeasured: Floats
    """The part of each gain that counts only because too few rows show what the others predict."""


class Correlations:
    """The Gram matrices of the groups' channels, as they are read in about so many `batches`."""

    def __init__(self, model: nn.Module, layout: Layout, batches: int) -> None:
        self._layout, self._batches = layout, batches
        self._generator = torch.Generator().manual_seed(0)
        self._members = [_members(axis, layout.orders) for axis in layout.axes]
        self._most_entries = max([_GRAM_ENTRIES, *(each.numel() for each in model.parameters())])
        self._grams: dict[int, list[torch.Tensor]] = {}
        self._rows = [0] * len(layout.orders)

    def waves(self) -> list[list[int]]:
        """Groups whose matrices fit in memory together, in the order of their last readers."""
        readers = (each for own in self._layout.readers.values() for each in own if each)
        ends = {group: at for at, each in enumerate(readers) for group in self._members[each.axis]}
        waves: list[list[int]] = [[]]
        entries = 0
        for group in sorted(range(len(self._rows)), key=lambda each: -ends.get(each, 0)):
            own = min(len(self._layout.orders[group]) ** 2, self._most_entries)
            if entries and entries + own > MOST_GRAM_ENTRIES:
                waves.insert(0, [])
                entries = 0
            waves[0].append(group)
            entries += own
        return waves

    def reads(self, reader: Reader, groups: Iterable[int]) -> bool:
        return not self._members[reader.axis].keys().isdisjoint(groups)

    def add(
        self,
        reader: Reader,
        activation: torch.Tensor,
        counted: torch.Tensor,
        groups: Collection[int],
    ) -> None:
        """`activation` has its channels last."""
        if not self.reads(reader, groups):
            return
        wanted = rows_for(activation.shape[-1])
        rows = activation[sampled_rows(counted, wanted, self._batches, self._generator)].float()
        for group, positions in self._members[reader.axis].items():
            if group in groups:
                samples = rows[:, positions].mT.flatten(0, 1)
                samples *= samples.square().sum().clamp(min=1e-30).rsqrt()
                parts = samples.split(max(1, self._most_entries // len(positions)), dim=1)
                if group not in self._grams:
                    self._grams[group] = [each.new_zeros(2 * each.shape[1:]) for each in parts]
                for gram, part in zip(self._grams[group], parts, strict=True):
                    gram.addmm_(part.T, part)
                self._rows[group] += len(samples)

    def ranking(self, group: int, saliency: Floats) -> Ranking:
        """It frees the group's matrices."""
        atoms, rows = np.sort(self._layout.orders[group]), self._rows[group]
        if not (own := self._grams.pop(group, None)):
            return Ranking(atoms, np.full(len(atoms), UNKNOWN), np.zeros(len(atoms)))
        parts = zip(np.split(atoms, range(len(own[0]), len(atoms), len(own[0]))), own, strict=True)
        ranked = [_ranked(part, saliency[part], gram, rows) for part, gram in parts]
        # Each part keeps its order, in which a gain may exceed the one before it.
        merits = [np.maximum.accumulate(each.gains[::-1])[::-1] for each in ranked]
        merged = np.argsort(-np.concatenate(merits), kind="stable")
        return Ranking(*(np.concatenate(column)[merged] for column in zip(*ranked, strict=True)))


def _members(axis: Ids, orders: Sequence[Ids]) -> dict[int, torch.Tensor]:
    """For each group on an axis, a row of positions for each of its atoms, by atom number."""
    by_atom, members = np.argsort(axis, kind="stable"), {}
    for group, order in enumerate(orders):
        if order[0] in axis:
            positions = by_atom[np.isin(axis[by_atom], order)]
            members[group] = torch.from_numpy(positions.reshape(len(order), -1))
    return members


def _ranked(atoms: Ids, saliency: Floats, gram: torch.Tensor, rows: int) -> Ranking:
    """Cholesky's pivots pick, one by one, the channel with the most that is still unexplained."""
    matrix = in_float64(gram)
    own = torch.from_numpy(saliency).to(matrix.device)
    # With few rows for each channel, any channel would seem to follow from the others.
    doubt = min(1, 1e-5 + (len(atoms) / max(1, rows)) ** 2)
    scales = (own * (1 - doubt) / matrix.diagonal().clamp(min=1e-30)).sqrt()
    matrix.mul_(scales).mul_(scales[:, None]).diagonal().copy_(own)
    order, gains = (_pivots_by_lapack if matrix.is_cpu else pivots_on_device)(matrix)
    alone = saliency[order]
    return Ranking(atoms[order], gains, (gains - _LEAST_UNPREDICTED * alone).clip(0, doubt * alone))


def _pivots_by_lapack(matrix: torch.Tensor) -> tuple[Ids, Floats]:
    """The order, and the squared length of each one's column of the factor."""
    factor, pivots, rank, _ = dpstrf(matrix.numpy().T, tol=0.0, lower=True, overwrite_a=True)
    gains = np.zeros(len(matrix))
    # Column by column, since a copy of the triangle takes a quarter as long as the factorisation.
    gains[:rank] = [factor[at:, at] @ factor[at:, at] for at in range(rank)]
    return pivots.astype(np.int64) - 1, gains


def pivots_on_device(matrix: torch.Tensor) -> tuple[Ids, Floats]:
    """The same without a wait for the device. torch has no pivoted Cholesky of its own."""
    left, is_free = matrix.diagonal().clone(), torch.ones_like(matrix[0])
    pivots, gains = [], []
    for start in range(0, len(matrix), _PANEL):
        panel = matrix.new_zeros(min(_PANEL, len(matrix) - start), len(matrix))
        for column in panel:
            most, pivot = left.where(is_free > 0, -torch.inf).max(dim=0, keepdim=True)
            rest = matrix.index_select(0, pivot) - panel.index_select(1, pivot).T @ panel
            column.copy_(rest[0] * is_free * most.rsqrt().where(most > 0, 0))
            left -= column.square()
            is_free.index_fill_(0, pivot, 0)
            pivots.append(pivot)
        gains.append(panel.square().sum(dim=1))
        matrix.addmm_(panel.T, panel, alpha=-1)
    return torch.cat(pivots).cpu().numpy(), torch.cat(gains).cpu().numpy()
