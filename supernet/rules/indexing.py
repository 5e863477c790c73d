"""Operations that read or write a part of a tensor."""

from typing import Any

from supernet.recording import Ids, Value
from supernet.rules.operation import Operation, rule_for
from supernet.rules.pointwise import carry_all_but


def _sliced(op: Operation, source: Value, dim: int, part: slice) -> Ids | None:
    """Follow a whole dimension, or one of its equal parts such as `x[:, : c // 2]`."""
    size = source.shape[dim]
    if not all(isinstance(end, int | None) for end in (part.start, part.stop, part.step)):
        return None
    start, stop, stride = part.indices(size)
    length = stop - start
    if stride == 1 and length > 0 and size % length == 0 and start % length == 0:
        return op.tie_slices(source, dim, size // length)
    if stride > 1 and stop == size and start < stride and size % stride == 0:
        ids = op.read(source, dim)
        return ids if ids is None else op.tie_rows(ids.reshape(-1, stride).T)
    return None


@rule_for("narrow")
def narrow(op: Operation) -> None:
    source, dim, start = op.inputs[0], op.arg(1, "dim"), op.arg(2, "start")
    carry_all_but(op, [dim])
    if isinstance(start, int):
        part = slice(start, start + op.output.shape[dim])
        op.write(op.output, dim, _sliced(op, source, dim, part))


def _is_basic(item: Any) -> bool:
    return item is None or item is ... or (isinstance(item, int | slice) and type(item) is not bool)


def _items(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _indexed(op: Operation, source: Value, key: Any) -> list[Ids | None] | None:
    """The channels in each dimension of `source[key]`. Those that a tensor picks from freeze."""
    items = [Value((len(item),)) if _is_numbers(item) else item for item in _items(key)]
    if not all(_is_basic(item) or isinstance(item, Value) for item in items):
        return None
    # A tensor without dimensions indexes as a number does.
    items = [0 if _is_number(item) else item for item in items]
    spans = [_span(item) for item in items]
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * (source.ndim - sum(spans))
    result: list[Ids | None] = []
    dim, places, picked = 0, [], 0
    for item in items:
        if isinstance(item, Value):
            places.append(len(result))
            picked = max(picked, 1 if item.is_mask else item.ndim)
        elif not isinstance(item, int):
            result.append(None if item is None else _sliced(op, source, dim, item))
        dim += _span(item)
    # The picked dimensions stay in place if they are neighbours, and else come first.
    at = places[0] if len(set(places)) == 1 else 0
    return [*result[:at], *[None] * picked, *result[at:]]


def _is_numbers(item: Any) -> bool:
    return isinstance(item, list) and all(type(each) is int for each in item)


def _is_number(item: Any) -> bool:
    return isinstance(item, Value) and not item.ndim and not item.is_mask


def _span(item: Any) -> int:
    """How many dimensions an index uses up."""
    if isinstance(item, Value) and item.is_mask:
        return item.ndim
    return item is not None and item is not ...


@rule_for("getitem")
def index(op: Operation) -> None:
    source, key = op.call.args
    dims = _indexed(op, source, key)
    if dims is not None and len(dims) == op.output.ndim:
        for dim, ids in enumerate(dims):
            op.write(op.output, dim, ids)


@rule_for("setitem")
def assign(op: Operation) -> None:
    target, key, source = op.call.args
    dims = _indexed(op, target, key)
    if dims is None:
        return
    for dim, ids in target.channels.items():
        op.write(op.output, dim, ids)
    for dim in range(-min(source.ndim, len(dims)), 0) if isinstance(source, Value) else ():
        if source.shape[dim] > 1:
            op.tie_ids(dims[dim], op.read(source, dim))


@rule_for("topk")
def largest(op: Operation) -> None:
    if op.output.ndim:
        carry_all_but(op, [op.arg(2, "dim", -1)])


@rule_for("index_select")
def index_select(op: Operation) -> None:
    if op.output.ndim:
        carry_all_but(op, [op.arg(1, "dim")])


@rule_for("gather take_along_dim scatter scatter_add index_add index_copy")
def along_one_dim(op: Operation) -> None:
    along = op.arg(2 if op.call.target == "take_along_dim" else 1, "dim")
    if along is None or not op.output.ndim:
        return
    operands = [each for each in op.inputs if each.ndim == op.output.ndim]
    for dim in set(range(op.output.ndim)) - {along % op.output.ndim}:
        whole = [each for each in operands if each.shape[dim] == op.output.shape[dim]]
        op.write(op.output, dim, op.match((each, dim) for each in whole))
