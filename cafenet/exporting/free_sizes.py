"""Which sizes of an export's inputs stay free, and calls that show whether they really do."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import torch
from torch import nn

from supernet.tensors import Inputs

_TRACED_BATCH = 2
# Neither is the traced size, so a batch size that was baked in shows.
_CHECKED_BATCHES = (1, 3)
_MOST_SEQUENCE_DIMS = 3

Axis = tuple[int, int]
"""A tensor's place among the inputs, and one of its dimensions."""


@dataclass(frozen=True)
class FreeSizes:
    traced: Inputs
    names: dict[Axis, str]
    checks: list[Inputs]

    def shapes(self) -> list[list[int | str]]:
        """Of each input, with a name in place of each free size."""
        return [
            [self.names.get((place, dim), size) for dim, size in enumerate(tensor.shape)]
            for place, tensor in enumerate(self.traced.tensors())
        ]


def free_batch(call: Inputs) -> FreeSizes:
    if call.is_listed():
        # A graph has a fixed number of inputs, so a list of examples holds one.
        one = call.with_batch_size(1)
        # Another picture shows whether what was found in this one was baked in.
        mirrored = one.map(lambda tensor: tensor.flip(-1) if tensor.ndim == 3 else tensor)
        return FreeSizes(one, {}, [one, mirrored])
    traced, checks = call.with_batch_size(_TRACED_BATCH), _batches(call)
    pairs = enumerate(zip(traced.tensors(), checks[0].tensors(), strict=True))
    names = {(place, 0): "batch" for place, (two, one) in pairs if two.shape != one.shape}
    return FreeSizes(traced, names, checks)


def free_sizes(network: nn.Module, calls: Sequence[Inputs]) -> FreeSizes:
    """The batch, all sizes that differ between `calls`, and each length that the model lets change.

    Images are not tried at other sizes: most models would run, and give worse answers.
    """
    # An exporter takes a size of 1 for fixed, so the largest call is traced.
    calls = sorted(calls, key=lambda call: -sum(each.numel() for each in call.tensors()))
    batch = free_batch(calls[0])
    others = [free_batch(call) for call in calls[1:]]
    names, checks = dict(batch.names), [call for each in (batch, *others) for call in each.checks]
    tensors, found = batch.traced.tensors(), 0
    for sizes, axes in _tied_axes([each.traced for each in (batch, *others)]).items():
        is_sequence = any(tensors[place].ndim <= _MOST_SEQUENCE_DIMS for place, _ in axes)
        is_sequence &= not batch.traced.is_listed()
        tried = _other_lengths(network, batch.traced, axes) if is_sequence else []
        free = [(axes, tried)] if tried or len(set(sizes)) > 1 else []
        if not free and is_sequence and len(dims := sorted({dim for _, dim in axes})) > 1:
            # A length may equal a number of features by chance.
            parts = [[axis for axis in axes if axis[1] == dim] for dim in dims]
            pairs = [(part, _other_lengths(network, batch.traced, part)) for part in parts]
            free = [pair for pair in pairs if pair[1]]
        for part, its_checks in free:
            found += 1
            name = ("sequence" if is_sequence else "size") + (f"_{found}" if found > 1 else "")
            names |= dict.fromkeys(part, name)
            checks += its_checks
    return FreeSizes(batch.traced, names, checks)


def _batches(call: Inputs) -> list[Inputs]:
    return [call.with_batch_size(size) for size in _CHECKED_BATCHES]


def _tied_axes(calls: Sequence[Inputs]) -> dict[tuple[int, ...], list[Axis]]:
    """By their size in each call. Those that always agree, as tokens and their mask do, are one."""
    tied: dict[tuple[int, ...], list[Axis]] = {}
    for place, alike in enumerate(zip(*(call.tensors() for call in calls), strict=True)):
        for dim in range(1, alike[0].ndim):
            if alike[0].shape[dim] > 1:
                tied.setdefault(tuple(each.shape[dim] for each in alike), []).append((place, dim))
    return tied


@torch.no_grad()
def _other_lengths(network: nn.Module, call: Inputs, axes: Sequence[Axis]) -> list[Inputs]:
    """A shorter and a longer call, where the model takes them. Strides may need a multiple."""
    size, taken = call.tensors()[axes[0][0]].shape[axes[0][1]], []
    for lengths in ((size - 1, size // 2), (size + 1, 2 * size)):
        for length in (each for each in lengths if each > 1):
            with suppress(Exception):
                changed = _with_length(call, axes, length)
                changed.map(torch.clone).feed(network)
                taken.append(changed)
                break
    return taken


def _with_length(call: Inputs, axes: Sequence[Axis], length: int) -> Inputs:
    places = count()

    def cut_or_repeated(tensor: torch.Tensor) -> torch.Tensor:
        place = next(places)
        for dim in (dim for own, dim in axes if own == place):
            tensor = tensor.index_select(dim, torch.arange(length) % tensor.shape[dim])
        return tensor

    return call.map(cut_or_repeated)
