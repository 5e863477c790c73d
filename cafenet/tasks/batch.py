"""Batches: their labels, their values, and what a model makes of one."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from cafenet.errors import InputError
from supernet.tensors import map_tensors, tensors_in

IGNORED_LABEL = -100

_MOST_SCALE_RATIO = 8
_DARKEST = 16
_LEAST_VALUES = 256
_COMPARED_LABELS = 64
_COMPARED_COLUMNS = 16

Batch = Any
Model = Callable[..., Any]
Shard = tuple[int, int]
"""This rank, and the number of ranks."""


class Forward(NamedTuple):
    loss: torch.Tensor
    outputs: Any


def labels_of(batch: Batch) -> Any:
    if isinstance(batch, Mapping):
        return batch.get("labels")
    return batch[1] if isinstance(batch, tuple | list) and len(batch) == 2 else None


def is_bare(batch: Batch) -> bool:
    """Whether it is nothing but the model's one argument: a tensor, or a tuple of one."""
    return torch.is_tensor(batch) or (isinstance(batch, tuple | list) and len(batch) == 1)


def argument_of(batch: Batch) -> Any:
    """Of a batch that is no mapping."""
    return batch[0] if isinstance(batch, tuple | list) else batch


def may_be_void(labels: Any) -> torch.Tensor | bool:
    """Whether the loss may ignore all of them: they are negative, or a mask of one value."""
    if not (torch.is_tensor(labels) and labels.ndim and labels.numel()):
        return False
    if labels.is_floating_point() or labels.is_complex() or labels.is_sparse:
        return False
    return labels.min() == labels.max() if labels.numel() > len(labels) else labels.max() < 0


def is_finite(tree: Any) -> bool:
    return all(each.to_dense().isfinite().all() for each in tensors_in(tree))


def bytes_in(tree: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(tree))


def shapes_in(tree: Any) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors_in(tree)]


def cloned(tree: Any) -> Any:
    return map_tensors(torch.clone, tree)


def upcast(tree: Any) -> Any:
    """With fp32 in place of 16-bit floats."""
    halves = (torch.bfloat16, torch.float16)
    return map_tensors(lambda each: each.float() if each.dtype in halves else each, tree)


def label_variety(batches: Sequence[Batch]) -> float | None:
    """How much the labels differ within a batch, as a share of how much they differ in all.

    It is about 1 for shuffled data, and near 0 for sorted data. Of rows of real numbers, the column
    that varies least counts. It is None for other labels, or if all are the same.
    """
    tables = [_label_table(labels_of(each)) for each in batches]
    if not (tables := [t for t in tables if len(t) > 1 and t.shape[1:] == tables[0].shape[1:]]):
        return None

    def difference(labels: torch.Tensor) -> torch.Tensor:
        if labels.is_floating_point():
            return labels.float().var(dim=0)
        counts = labels.long().unique(return_counts=True)[1]
        return 1 - (counts * (counts - 1)).sum()[None] / (len(labels) * (len(labels) - 1))

    overall, within = difference(torch.cat(tables)), torch.stack(list(map(difference, tables)))
    return min((within.mean(dim=0) / overall)[overall > 0].tolist(), default=None)


def _label_table(labels: Any) -> torch.Tensor:
    """A few rows and columns, or none."""
    if not (torch.is_tensor(labels) and labels.ndim and labels.numel()):
        return torch.zeros(0, 0)
    if labels.numel() > len(labels) and not (labels.ndim == 2 and labels.is_floating_point()):
        return torch.zeros(0, 0)
    table = labels.to_dense().reshape(len(labels), -1)
    # Among many columns of a few rows, one would look sorted by chance.
    return table[:: len(table) // _COMPARED_LABELS + 1, : min(len(table), _COMPARED_COLUMNS)].cpu()


def is_mixable(batch: Batch) -> bool:
    """Whether it holds nothing but tensors with a row for each example."""
    parts = list(batch.values()) if isinstance(batch, Mapping) else batch
    are_rows = isinstance(parts, tuple | list) and all(
        torch.is_tensor(each) and each.ndim and each.layout == torch.strided for each in parts
    )
    return are_rows and len({len(each) for each in parts}) == 1


def mixed(batches: Iterable[Batch], window: int, generator: torch.Generator) -> Iterator[Batch]:
    """Batches of the same sizes, among which the examples of each `window` are dealt anew."""

    def form(batch: Batch) -> str:
        keys = list(batch) if isinstance(batch, Mapping) else ()
        return str((keys, [each[1:] for each in shapes_in(batch)])) if is_mixable(batch) else ""

    remaining = iter(batches)
    while held := sorted(islice(remaining, window), key=form):
        for key, group in groupby(held, form):
            alike = list(group)
            yield from _dealt(alike, generator) if key else alike


def _dealt(batches: list[Batch], generator: torch.Generator) -> Iterator[Batch]:
    sizes = [len(tensors_in(each)[0]) for each in batches]
    whole = joined(batches)
    for rows in torch.randperm(sum(sizes), generator=generator).split(sizes):
        yield map_tensors(itemgetter(rows), whole)


def pieces(batch: Batch, size: int | None) -> list[Batch]:
    """Of about so many examples, if it can be split. None has one alone, which `squeeze` hides."""
    if not size or not is_mixable([batch] if torch.is_tensor(batch) else batch):
        return [batch]
    count = len(tensors_in(batch)[0])
    if (parts := min(-(-count // size), count // 2)) < 2:
        return [batch]
    return [
        map_tensors(itemgetter(rows), batch) for rows in torch.arange(count).tensor_split(parts)
    ]


def joined(trees: Sequence[Any]) -> Any:
    """One tree whose tensors hold the examples of all."""
    columns = zip(*map(tensors_in, trees), strict=True)
    tensors = (torch.cat(each) if each[0].ndim else torch.stack(each) for each in columns)
    return map_tensors(lambda _: next(tensors), trees[0])


def value_range(inputs: torch.Tensor) -> str:
    kind = str(inputs.dtype).removeprefix("torch.")
    form = ".3g" if inputs.is_floating_point() else "d"
    return f"{kind} from {inputs.min().item():{form}} to {inputs.max().item():{form}}"


def check_values(batches: Mapping[str, torch.Tensor]) -> None:
    """Look for inputs that cannot be meant. `batches` has those of each split, by its name."""
    scales = {}
    for split, inputs in batches.items():
        if not inputs.isfinite().all():
            raise InputError(f"The inputs of {split} have values that are NaN or infinite.")
        if inputs.numel() > 1 and inputs.min() == inputs.max():
            warnings.warn(f"A batch of {split} is constant: {value_range(inputs)}.", stacklevel=2)
        else:
            scales[split] = inputs.float().square().mean().sqrt().item()
            if inputs.dtype == torch.uint8 and inputs.ndim > 2 and inputs.max() <= _DARKEST:
                warnings.warn(
                    f"A batch of {split} is nearly black: {value_range(inputs)}. 12-bit colour "
                    "pictures are read so; scale them to the whole range.",
                    stacklevel=2,
                )
    large = [
        inputs for inputs in map(batches.__getitem__, scales) if inputs.numel() >= _LEAST_VALUES
    ]
    # Normalised inputs reach far below zero, and raw ones not at all.
    is_centred = any(inputs.min() < -0.25 * inputs.max() for inputs in large)
    is_shifted = is_centred and any(inputs.min() >= 0 for inputs in large)
    if is_shifted or (scales and max(scales.values()) > _MOST_SCALE_RATIO * min(scales.values())):
        ranges = "; ".join(f"{split} has {value_range(batches[split])}" for split in scales)
        warnings.warn(f"The splits are on different scales: {ranges}.", stacklevel=2)
