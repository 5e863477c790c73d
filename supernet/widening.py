"""Give groups more channels than the model has, so that a search can also grow layers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from supernet.layout import Layout
from supernet.recording import Ids
from supernet.tensors import named_tensors


def widen_model(
    model: nn.Module, layout: Layout, counts: Sequence[int]
) -> tuple[nn.Module, Layout]:
    """A copy with `counts` atoms in each group, whose first atoms are the model's own.

    New atoms stand behind the group's last one, wherever that occurs. Their weights are drawn
    from the values of the same tensor, so they start at that layer's scale.
    """
    first_new = next_atom = len(layout.kept([]))
    orders, followers = [], {}
    for order, count in zip(layout.orders, counts, strict=True):
        new = np.arange(next_atom, next_atom + count - len(order))
        next_atom += len(new)
        followers[int(order[-1])] = new
        orders.append(np.concatenate([order, new]))
    grown = [_grow_axis(axis, followers) for axis in layout.axes]
    wide_model = layout.resized(model, [sources for sources, _ in grown])
    wide_layout = replace(layout, orders=tuple(orders), axes=tuple(axis for _, axis in grown))

    generator = torch.Generator().manual_seed(0)
    originals, tensors = named_tensors(model), named_tensors(wide_model)
    for name, dims in layout.tensors.items():
        pool, tensor = originals[name].detach().flatten(), tensors[name].detach()
        for dim, axis in dims:
            new_positions = torch.from_numpy(np.flatnonzero(wide_layout.axes[axis] >= first_new))
            shape = (len(new_positions), *tensor.movedim(dim, 0).shape[1:])
            picks = torch.randint(len(pool), shape, generator=generator)
            tensor.movedim(dim, 0)[new_positions] = pool[picks]
    return wide_model, wide_layout


def _grow_axis(axis: Ids, followers: dict[int, Ids]) -> tuple[Ids, Ids]:
    """For each position of the grown axis: the old position that it copies, and its atom."""
    sources, atoms = np.arange(len(axis)), axis
    run_ends = np.flatnonzero(np.diff(axis, append=-1)) + 1
    run_lengths = np.diff(run_ends, prepend=0)
    # From the back, so that earlier positions stay valid.
    for run in np.flatnonzero(np.isin(axis[run_ends - 1], list(followers)))[::-1]:
        end = run_ends[run]
        new = np.repeat(followers[int(axis[end - 1])], run_lengths[run])
        sources = np.insert(sources, end, np.full(len(new), end - 1))
        atoms = np.insert(atoms, end, new)
    return sources, atoms
