"""Operations that move channels about: reshapes, joins, splits and indexing.

Sizes arrive as plain integers, so these rules assume that they were computed from the tensor.
The self-check freezes the groups for which that turns out to be false.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from supernet.graph import FIXED
from supernet.rules.operation import Operation, rule_for
from supernet.rules.pointwise import as_dims, carry_all_but


def listed(op: Operation) -> Sequence[Any]:
    """The sizes or dimensions of a call that takes them one by one, or as one sequence."""
    rest = [*op.call.args[1:], *op.call.kwargs.values()]
    return rest[0] if len(rest) == 1 and isinstance(rest[0], Sequence) else rest


def _blocks(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and new dimensions that hold the same elements."""
    old_dims = [dim for dim, size in enumerate(old) if size != 1]
    new_dims = [dim for dim, size in enumerate(new) if size != 1]
    while old_dims:
        left, right = [old_dims.pop(0)], [new_dims.pop(0)]
        while excess := prod(old[dim] for dim in left) - prod(new[dim] for dim in right):
            if excess > 0:
                right.append(new_dims.pop(0))
            else:
                left.append(old_dims.pop(0))
        yield left, right


def _given_sizes(op: Operation) -> dict[int, Any]:
    """What the caller gave for the output's dimensions."""
    first, sizes = 0, listed(op) if op.call.target in ("view", "reshape") else ()
    if op.call.target == "unflatten":
        first, sizes = op.arg(1, "dim") % op.inputs[0].ndim, op.arg(2, "sizes")
    return dict(enumerate(sizes, first))


@rule_for("view reshape view_as reshape_as flatten unflatten ravel squeeze unsqueeze")
def reshape(op: Operation) -> None:
    source, output = op.inputs[0], op.output
    if prod(source.shape) != prod(output.shape) or 0 in source.shape:
        return
    given = _given_sizes(op)
    for old, new in _blocks(source.shape, output.shape):
        followed = [dim for dim in old if dim in source.channels]
        if len(followed) > 1:
            # Only one can go on, and a layer's channels matter more than a table's rows.
            followed = [dim for dim in followed if op.is_produced(source, dim)]
        if len(followed) != 1:
            continue
        if len(old) == len(new) == 1:
            op.carry(source, old[0], new[0])
            continue
        along = [-1 if dim in followed else 1 for dim in old]
        op.read(source, followed[0])
        ids = source.channels[followed[0]].reshape(along)
        grid = np.broadcast_to(ids, [source.shape[dim] for dim in old])
        grid = grid.reshape([output.shape[dim] for dim in new])
        varying = [dim for axis, dim in enumerate(new) if np.diff(grid, axis=axis).any()] or new
        # Of the parts of a split dimension, one follows the width and the others are constants.
        target = max(varying, key=lambda dim: (given.get(dim) == -1, output.shape[dim], dim))
        if op.splits_a_head(target):
            others = [dim for dim in varying if dim != target] or varying
            target = next((dim for dim in others if op.is_attribute(given.get(dim))), others[-1])
        rows = np.moveaxis(grid, new.index(target), -1).reshape(-1, output.shape[target])
        op.write(output, target, op.tie_rows(rows))
        if len(varying) > 1:
            op.note_split(target, {dim: given.get(dim) for dim in varying})
    for dim, size in given.items():
        op.sized_by(size, output.channels.get(dim))
    for template in op.inputs[1:]:
        if template.shape == output.shape:
            for dim in range(output.ndim):
                op.tie(output, dim, template, dim)


@rule_for("permute transpose swapaxes swapdims movedim moveaxis t T mT")
def permute(op: Operation) -> None:
    source = op.inputs[0]
    # NumPy reorders the axes of an empty array, and its shape tells where each one went.
    marker = np.empty(range(source.ndim))
    if op.call.target == "permute":
        marker = marker.transpose(listed(op))
    elif op.call.target in ("t", "T"):
        marker = marker.T
    elif op.call.target.startswith("move"):
        marker = np.moveaxis(marker, op.arg(1, "source"), op.arg(2, "destination"))
    else:
        marker = marker.swapaxes(*(listed(op) or (-1, -2)))
    for position, dim in enumerate(marker.shape):
        op.carry(source, dim, position)


@rule_for("cat concat concatenate")
def concatenate(op: Operation) -> None:
    parts = [part for part in op.arg(0, "tensors") if part.ndim == op.output.ndim]
    joined = op.arg(1, "dim", op.arg(1, "axis", 0)) % op.output.ndim
    for dim in range(op.output.ndim):
        if dim != joined:
            op.write(op.output, dim, op.match((part, dim) for part in parts))
        elif any(dim in part.channels for part in parts):
            segments = [(op.read(part, dim), part.shape[dim]) for part in parts]
            ids = [np.full(size, FIXED) if ids is None else ids for ids, size in segments]
            op.write(op.output, dim, np.concatenate(ids))


@rule_for("stack")
def stack(op: Operation) -> None:
    new = op.arg(1, "dim", 0) % op.output.ndim
    for dim in range(op.output.ndim - 1):
        op.write(op.output, dim + (dim >= new), op.match((part, dim) for part in op.inputs))


@rule_for("chunk split split_with_sizes tensor_split")
def split(op: Operation) -> None:
    source = op.inputs[0]
    dim = op.arg(2, "dim", 0) % source.ndim
    carry_all_but(op, [dim])
    sizes = [output.shape[dim] for output in op.outputs]
    if len(set(sizes)) == 1:
        op.tie_slices(source, dim, len(sizes))
    elif not any(isinstance(argument, Sequence) for argument in op.call.args[1:2]):
        return  # Uneven chunks: their borders move with the width.
    if (ids := op.read(source, dim)) is not None:
        for output, part in zip(op.outputs, np.split(ids, np.cumsum(sizes)[:-1]), strict=True):
            op.write(output, dim, part)
        if op.call.target.startswith("split"):
            given = op.arg(1, "split_size_or_sections", op.arg(1, "split_size"))
            each = given if isinstance(given, Sequence) else [given]
            for size, output in zip(each, op.outputs, strict=False):
                op.sized_by(size, output.channels[dim])


@rule_for("glu")
def gated_linear_unit(op: Operation) -> None:
    dim = op.arg(1, "dim", -1)
    carry_all_but(op, [dim])
    op.write(op.output, dim, op.tie_slices(op.inputs[0], dim, 2))


@rule_for("unbind select")
def drop_dim(op: Operation) -> None:
    source = op.inputs[0]
    dropped = op.arg(1, "dim", 0) % source.ndim
    for dim in set(range(source.ndim)) - {dropped}:
        op.carry(source, dim, dim - (dim > dropped))


@rule_for("pad")
def pad(op: Operation) -> None:
    source, amounts = op.inputs[0], op.arg(1, "pad")
    padded = {-1 - i // 2: amounts[i : i + 2] for i in range(0, len(amounts), 2)}
    padded = {dim: ends for dim, ends in padded.items() if any(ends)}
    carry_all_but(op, padded)
    for dim, ends in padded.items():
        if op.arg(2, "mode", "constant") == "constant" and min(ends) >= 0:
            ids = op.read(source, dim)
            op.write(
                op.output, dim, ids if ids is None else np.pad(ids, ends, constant_values=FIXED)
            )


@rule_for("repeat tile")
def repeat(op: Operation) -> None:
    source = op.inputs[0]
    for dim in range(-source.ndim, 0):
        if (ids := op.read(source, dim)) is not None:
            op.write(op.output, dim, np.tile(ids, op.output.shape[dim] // len(ids)))
        elif source.shape[dim] == 1 and len(counts := listed(op)) >= -dim:
            op.create(dim, counts[dim], any_attribute=False)


def _repeat_each(op: Operation, dim: int) -> None:
    if (ids := op.read(op.inputs[0], dim)) is not None:
        op.write(op.output, dim, np.repeat(ids, op.output.shape[dim] // len(ids)))


@rule_for("repeat_interleave")
def repeat_interleave(op: Operation) -> None:
    dims = as_dims(op.arg(2, "dim"), op.inputs[0].ndim)
    if len(op.inputs) == len(dims) == 1:
        carry_all_but(op, dims)
        _repeat_each(op, dims[0])


@rule_for("pixel_shuffle")
def pixel_shuffle(op: Operation) -> None:
    if (ids := op.read(op.inputs[0], -3)) is not None:
        op.write(op.output, -3, op.tie_rows(ids.reshape(op.output.shape[-3], -1).T))


@rule_for("pixel_unshuffle")
def pixel_unshuffle(op: Operation) -> None:
    _repeat_each(op, -3)


@rule_for("channel_shuffle")
def channel_shuffle(op: Operation) -> None:
    groups = op.arg(1, "groups")
    if (ids := op.tie_slices(op.inputs[0], 1, groups)) is not None:
        op.write(op.output, 1, np.repeat(ids, groups))
