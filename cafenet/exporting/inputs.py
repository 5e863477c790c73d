"""An export's inputs and outputs: their names, the sizes that stay free, and calls to check it."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from math import inf
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from cafenet.engine.deployment import plain, plain_outputs
from cafenet.errors import InputError
from cafenet.runs.card import Limits
from supernet.tensors import Inputs, tensors_in

BATCH = "batch"

_TRACED_BATCH = 2
# Neither is the traced size, so a batch size that was baked in shows.
_CHECKED_BATCHES = (1, 3)
_MOST_SEQUENCE_DIMS = 3
# What the check on a large batch may take: about a second of a CPU.
LARGEST_BATCH = 1025
_MOST_FLOPS = 5e10
_MOST_VALUES = 1 << 23

Names = Any
"""Lists and dicts like a plain tree's, with a name in place of each tensor."""

Axis = tuple[int, int]
"""A tensor's place among the inputs, and one of its dimensions."""


def signature(network: nn.Module, call: Inputs, outputs: Any) -> dict[str, Names]:
    """The names are those of `forward` and of the outputs; a lone tensor is `input` or `output`."""
    declared = [
        each.name
        for each in inspect.signature(network.forward).parameters.values()
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    order = {"by_place": declared[: len(call.args)], "by_name": declared[len(call.args) :]}
    if len(call.tensors()) == 1 and call.args and torch.is_tensor(call.args[0]):
        declared = ["input"]
    declared += [f"input_{place}" for place in range(len(declared), len(call.args))]
    pairs = zip(call.args, declared, strict=False)
    args = [_names(plain(value), name) for value, name in pairs if tensors_in(value)]
    kwargs = _names(plain(call.kwargs), "")
    outputs = plain_outputs(outputs)
    named = _names(outputs, "" if isinstance(outputs, dict) else "output")
    if set(leaves(named)) & set(leaves([args, kwargs])):
        named = _names(outputs, "output")
    return {"args": args, "kwargs": kwargs, "outputs": named, **order}


def as_traced(names: dict[str, Names], call: Inputs) -> Inputs:
    """Each argument by place or by name, as the file takes it. The model took either."""
    by_place, by_name = names.get("by_place", []), names.get("by_name", [])
    if len(call.args) > len(by_place) + len(by_name):
        return call
    given = dict(zip(by_place + by_name, call.args, strict=False)) | call.kwargs
    return Inputs(tuple(given.pop(name) for name in by_place if name in given), given)


def _names(tree: Any, path: str) -> Names:
    if torch.is_tensor(tree):
        return path
    if isinstance(tree, dict):
        return {key: _names(child, f"{path}_{key}" if path else key) for key, child in tree.items()}
    return [_names(child, f"{path}_{place}") for place, child in enumerate(tree)]


def leaves(names: Names) -> list[str]:
    if isinstance(names, str):
        return [names]
    children = names.values() if isinstance(names, dict) else names
    return [name for child in children for name in leaves(child)]


def picked(names: Names, tree: Any) -> Any:
    """The part of a plain `tree` that has names, and in their order. Labels are left over."""
    if isinstance(names, str) and torch.is_tensor(tree):
        return tree
    if isinstance(names, dict) and isinstance(tree, dict) and names.keys() <= tree.keys():
        return {key: picked(child, tree[key]) for key, child in names.items()}
    if isinstance(names, list) and isinstance(tree, tuple | list) and len(names) <= len(tree):
        return type(tree)(map(picked, names, tree))
    raise InputError(f"The file takes the inputs {', '.join(leaves(names))}, which a batch lacks.")


class _Fields(dict[str, Any]):
    """So that a metric written for Hugging Face's outputs still finds `.logits`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def filled(names: Names, tensor_of: Callable[[str], torch.Tensor]) -> Any:
    if isinstance(names, str):
        return tensor_of(names)
    if isinstance(names, dict):
        return _Fields({key: filled(child, tensor_of) for key, child in names.items()})
    return tuple(filled(child, tensor_of) for child in names)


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

    def checks_within(self, limits: Limits) -> list[Inputs]:
        ranges = {axis: limits[name] for axis, name in self.names.items() if name in limits}
        return [
            call
            for call in self.checks
            if all(low <= _size_at(call, at) <= (high or inf) for at, (low, high) in ranges.items())
        ]

    def for_one_example(self) -> "FreeSizes":
        names = {axis: name for axis, name in self.names.items() if name != BATCH}
        checks = [call.with_batch_size(1) for call in self.checks]
        return FreeSizes(self.traced.with_batch_size(1), names, checks)


def size_choices(network: nn.Module, calls: Sequence[Inputs]) -> list[FreeSizes]:
    """The best first: all sizes free, only the batch, all but the batch, and none."""
    # An exporter takes a size of 1 for fixed, so the largest call is traced.
    calls = sorted(calls, key=lambda call: -sum(each.numel() for each in call.tensors()))
    batch = _free_batch(calls[0])
    if batch.names:
        size = min(LARGEST_BATCH, _affordable_copies(network, batch.checks[0]))
        large = [calls[0].with_batch_size(size)] if size > max(_CHECKED_BATCHES) else []
        batch.checks.extend(call for call in large if _takes(network, call))
    every = _free_lengths(network, batch, [_free_batch(call) for call in calls[1:]])
    choices = [every, batch] if every.names != batch.names else [batch]
    return choices + [each.for_one_example() for each in choices if batch.names]


def _free_batch(call: Inputs) -> FreeSizes:
    if call.is_listed():
        # A graph has a fixed number of inputs, so a list of examples holds one.
        one = call.with_batch_size(1)
        # Another picture shows whether what was found in this one was baked in.
        mirrored = one.map(lambda tensor: tensor.flip(-1) if tensor.ndim == 3 else tensor)
        return FreeSizes(one, {}, [one, mirrored])
    traced = call.with_batch_size(_TRACED_BATCH)
    checks = [call.with_batch_size(size) for size in _CHECKED_BATCHES]
    pairs = enumerate(zip(traced.tensors(), checks[0].tensors(), strict=True))
    names = {(place, 0): BATCH for place, (two, one) in pairs if two.shape != one.shape}
    return FreeSizes(traced, names, checks)


def _free_lengths(network: nn.Module, batch: FreeSizes, others: Sequence[FreeSizes]) -> FreeSizes:
    """Also all sizes that differ between the calls, and each length that the model lets change.

    Images are not tried at other sizes: most models would run, and give worse answers.
    """
    names, checks = dict(batch.names), [call for each in (batch, *others) for call in each.checks]
    tensors, found = batch.traced.tensors(), 0
    for (_, sizes), axes in _tied_axes([each.traced for each in (batch, *others)]).items():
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


def _tied_axes(calls: Sequence[Inputs]) -> dict[tuple[bool, tuple[int, ...]], list[Axis]]:
    """By their size in each call. Those that always agree, as tokens and their mask do, are one.

    A decoder's stay apart, even where both sides were padded to one length.
    """
    tied: dict[tuple[bool, tuple[int, ...]], list[Axis]] = {}
    keys = [key for key, value in calls[0].kwargs.items() for _ in tensors_in(value)]
    keys = [""] * len(tensors_in(calls[0].args)) + keys
    for place, alike in enumerate(zip(*(call.tensors() for call in calls), strict=True)):
        for dim in range(1, alike[0].ndim):
            if alike[0].shape[dim] > 1:
                sizes = tuple(each.shape[dim] for each in alike)
                tied.setdefault((keys[place].startswith("decoder_"), sizes), []).append(
                    (place, dim)
                )
    return tied


def _other_lengths(network: nn.Module, call: Inputs, axes: Sequence[Axis]) -> list[Inputs]:
    """A shorter, a longer and a round one, where the model takes them. It may need a multiple."""
    size = _size_at(call, axes[0])
    taken: list[Inputs] = []
    for lengths in ((size - 1, size // 2), (size + 1, 2 * size), (1 << size.bit_length(),)):
        changed = (_with_length(call, axes, length) for length in lengths if length > 1)
        taken += islice((each for each in changed if _takes(network, each)), 1)
    return taken


def _size_at(call: Inputs, axis: Axis) -> int:
    return call.tensors()[axis[0]].shape[axis[1]]


def _with_length(call: Inputs, axes: Sequence[Axis], length: int) -> Inputs:
    places = count()

    def cut_or_repeated(tensor: torch.Tensor) -> torch.Tensor:
        place = next(places)
        for dim in (dim for own, dim in axes if own == place):
            tensor = tensor.index_select(dim, torch.arange(length) % tensor.shape[dim])
        return tensor

    return call.map(cut_or_repeated)


@torch.no_grad()
def _takes(network: nn.Module, call: Inputs) -> bool:
    with suppress(Exception):
        call.map(torch.clone).feed(network)
        return True
    return False


@torch.no_grad()
def _affordable_copies(network: nn.Module, call: Inputs) -> int:
    """How many times as large a check may be."""
    with suppress(Exception), FlopCounterMode(display=False) as counter:
        outputs = plain_outputs(call.map(torch.clone).feed(network))
        values = sum(each.numel() for each in tensors_in([call, outputs]))
        return max(1, int(1 / max(counter.get_total_flops() / _MOST_FLOPS, values / _MOST_VALUES)))
    return 1
