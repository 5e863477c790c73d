"""Where each group's channels lie in a model, and the models that result from cutting them.

An *atom* is a set of positions, across all tensors, that can only be kept or dropped together.
Atoms are numbered from 1; number 0 stands for all positions that always stay.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from supernet.devices import pack_recurrence, plain_recurrence, takes_strides
from supernet.graph import FIXED, Attribute
from supernet.recording import Ids
from supernet.tensors import copied, device_of, named_tensors, sent

Selection = slice | torch.Tensor
"""The positions kept along one axis. A slice makes a view, which costs no copy."""

Site = tuple[str, Any]
"""A module's name, and a function that it calls."""


@dataclass(frozen=True)
class Reader:
    """A call that sums over the channels of an activation, with weights."""

    operand: int
    """Which of the call's tensors the activation is."""
    dim: int
    """Of its channels, from the end."""
    axis: int
    weight: str | None
    """The parameter, unless the weight is computed or has other uses."""


@dataclass(frozen=True)
class Layout:
    orders: tuple[Ids, ...]
    """For each group, its atoms: those that a narrow width takes come first."""
    axes: tuple[Ids, ...]
    """The distinct kinds of dimension, as the atom of each position."""
    tensors: Mapping[str, tuple[tuple[int, int], ...]]
    """For each parameter and buffer that can change: (dimension, index into `axes`)."""
    attributes: Mapping[Attribute, int]
    readers: Mapping[Site, tuple[Reader | None, ...]]

    def kept(self, atoms: Sequence[Ids]) -> np.ndarray:
        """A mask over atom numbers."""
        mask = np.zeros(1 + max((order.max() for order in self.orders), default=FIXED), bool)
        mask[np.concatenate([[FIXED], *atoms])] = True
        return mask

    def positions(self, atoms: Sequence[Ids]) -> list[Ids]:
        """For each axis, the positions that remain when each group keeps `atoms`."""
        kept = self.kept(atoms)
        return [np.flatnonzero(kept[axis]) for axis in self.axes]

    def narrowed(self, atoms: Sequence[Ids]) -> "Layout":
        """The layout of `resized(model, positions(atoms))`, whose groups are ordered as `atoms`."""
        axes = [axis[kept] for axis, kept in zip(self.axes, self.positions(atoms), strict=True)]
        return replace(self, orders=tuple(atoms), axes=tuple(axes))

    def resized(self, model: nn.Module, positions: Sequence[Ids]) -> nn.Module:
        """An independent copy of `model` with only `positions` along each axis."""
        tensors, selections = named_tensors(model), _selections(positions, device_of(model))
        replacements = {}
        for name, dims in self.tensors.items():
            tensor = tensors[name]
            cut = _select(tensor.detach(), dims, selections)
            # A gathered matrix is a copy already. A gathered kernel may be channels-last.
            is_view = all(isinstance(selections[axis], slice) for _, axis in dims)
            cut = (
                cut.clone(memory_format=torch.contiguous_format) if is_view or cut.ndim > 2 else cut
            )
            is_parameter = isinstance(tensor, nn.Parameter)
            replacements[id(tensor)] = (
                nn.Parameter(cut, tensor.requires_grad) if is_parameter else cut
            )
        resized = copied(model, replacements)
        for attribute, axis in self.attributes.items():
            module = resized.get_submodule(attribute.module)
            setattr(module, attribute.name, _with_size(module, attribute, len(positions[axis])))
        pack_recurrence(resized)
        return resized


@dataclass(frozen=True)
class Cut:
    """What a narrowing kept: for each axis of the wider `layout`, its remaining `positions`."""

    layout: Layout
    positions: Sequence[Ids]

    def select(self, name: str, tensor: torch.Tensor, whole: int | None = None) -> torch.Tensor:
        """Cut `tensor` as the parameter `name` was, but for dimension `whole` and those of 1."""
        for dim, axis in self.layout.tensors.get(name, ()):
            if dim != whole and tensor.shape[dim] > 1:
                kept = torch.from_numpy(self.positions[axis]).to(tensor.device)
                tensor = tensor.index_select(dim, kept)
        return tensor


@dataclass(frozen=True)
class Slot:
    """A place in a module whose tensor a sub-network replaces."""

    module: nn.Module
    key: str
    dims: tuple[tuple[int, int], ...]
    is_statistic: bool

    @property
    def store(self) -> Any:
        return self.module._buffers if self.key in self.module._buffers else self.module._parameters


def tensor_slots(layout: Layout, model: nn.Module) -> list[Slot]:
    modules, slots = dict(model.named_modules()), []
    for name in named_tensors(model):
        owner, _, key = name.rpartition(".")
        if owner in modules:
            module, dims = modules[owner], layout.tensors.get(name, ())
            is_statistic = key in module._buffers and hasattr(module, "running_mean")
            if dims or is_statistic:
                slots.append(Slot(module, key, dims, is_statistic))
    return slots


@contextmanager
def swapping() -> Iterator[Callable[[Any, str, Any], None]]:
    """Yields a function that sets an entry of a dict until the block ends."""
    originals: list[tuple[Any, str, Any]] = []

    def swap(store: Any, key: str, value: Any) -> None:
        originals.append((store, key, store[key]))
        store[key] = value

    try:
        yield swap
    finally:
        for store, key, value in reversed(originals):
            store[key] = value


class Slicer:
    """Makes one model act as any of its sub-networks, with gradients flowing to its weights."""

    def __init__(self, layout: Layout, model: nn.Module) -> None:
        self._model, self._slots = model, tensor_slots(layout, model)
        self._attributes = [
            (model.get_submodule(attribute.module), attribute, axis)
            for attribute, axis in layout.attributes.items()
        ]

    @contextmanager
    def sliced(self, positions: Sequence[Ids], keep_statistics: bool = False) -> Iterator[None]:
        """Norm layers work on copies of their statistics, unless `keep_statistics`."""
        selections, statistics = _selections(positions, device_of(self._model)), []
        with swapping() as swap, plain_recurrence(slot.module for slot in self._slots):
            for slot in self._slots:
                full = slot.store[slot.key]
                cut = _select(full, slot.dims, selections)
                if slot.is_statistic:
                    cut = cut.clone()
                    statistics.append(
                        (full, selections[slot.dims[0][1]] if slot.dims else ..., cut)
                    )
                swap(slot.store, slot.key, cut)
            for module, attribute, axis in self._attributes:
                swap(
                    vars(module),
                    attribute.name,
                    _with_size(module, attribute, len(positions[axis])),
                )
            yield
        if keep_statistics:
            for full, selection, cut in statistics:
                full[selection] = cut


def feature_taps(module: nn.Module) -> list[dict[str, Any]]:
    """The entries of timm's `feature_info`: a `module`, and the `num_chs` of its maps."""
    info = vars(module).get("feature_info")
    taps = getattr(info, "info", info)
    is_timms = isinstance(taps, list) and all(
        isinstance(tap, dict) and tap.keys() >= {"module", "num_chs"} for tap in taps
    )
    return taps if isinstance(taps, list) and is_timms else []


def _with_size(module: nn.Module, attribute: Attribute, size: int) -> Any:
    if attribute.index is None:
        return size
    if attribute.name == "feature_info":
        info = copy.deepcopy(vars(module)[attribute.name])
        getattr(info, "info", info)[attribute.index]["num_chs"] = size
        return info
    shape = list(getattr(module, attribute.name))
    shape[attribute.index] = size
    return tuple(shape)


def _selections(positions: Sequence[Ids], device: torch.device) -> list[Selection]:
    return [
        slice(int(kept[0]), int(kept[-1]) + 1)
        if len(kept) and (np.diff(kept) == 1).all()
        else sent(torch.from_numpy(kept), device)
        for kept in positions
    ]


def _select(
    tensor: torch.Tensor, dims: Sequence[tuple[int, int]], selections: Sequence[Selection]
) -> torch.Tensor:
    shape, start, gathers = list(tensor.shape), 0, []
    for dim, axis in dims:
        if isinstance(selection := selections[axis], slice):
            shape[dim] = selection.stop - selection.start
            start += selection.start * tensor.stride(dim)
        else:
            gathers.append((dim, selection))
    if shape != list(tensor.shape):
        # Unlike `narrow`, this fills one gradient for all dimensions, in the weight's own layout.
        tensor = tensor.as_strided(shape, tensor.stride(), int(tensor.storage_offset()) + start)
    for dim, selection in gathers:
        if tensor.ndim == 4 and tensor.stride(1) == 1 < tensor.stride(2):
            # Gathering in memory order keeps a channels-last weight channels-last.
            gathered = tensor.permute(0, 2, 3, 1).index_select((0, 3, 1, 2)[dim], selection)
            tensor = gathered.permute(0, 3, 1, 2)
        else:
            tensor = tensor.index_select(dim, selection)
    return tensor if takes_strides(tensor.device) else tensor.contiguous()


class Masker:
    """Sub-networks at full width, with the dropped channels' weights zeroed: all shapes are static.

    Equal to slicing, unless a layer normalises or reduces across the channels of a group.
    """

    def __init__(self, layout: Layout, model: nn.Module) -> None:
        self._slots = tensor_slots(layout, model)
        self._axes = [torch.tensor(axis, device=device_of(model)) for axis in layout.axes]

    @contextmanager
    def masked(self, kept: torch.Tensor) -> Iterator[None]:
        """`kept` is a mask over atom numbers, on the model's device."""
        masks = [kept[axis] for axis in self._axes]
        with swapping() as swap, plain_recurrence(slot.module for slot in self._slots):
            for slot in self._slots:
                tensor = slot.store[slot.key]
                if slot.is_statistic:
                    tensor = tensor.clone()
                # Vectors act on single channels, and no matrix reads a dropped channel any more.
                for dim, axis in slot.dims if tensor.ndim > 1 else ():
                    tensor = tensor * masks[axis].view(-1, *[1] * (tensor.ndim - dim - 1))
                swap(slot.store, slot.key, tensor)
            yield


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
