"""A few real calls of a model. An export is traced on one of them, and checked on all."""

from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch

from cafenet.runs import FORMAT
from cafenet.runs.folder import check_format
from cafenet.runs.tensor_files import decode, load_tensors, save_tensors, unstorable
from supernet.tensors import Inputs

_MOST_CALLS = 3
# A stored list of tensors with 3 rows would be taken for a detector's images.
_LEAST_ROWS = 4


def example_calls(first: Inputs, others: Iterable[Inputs] = ()) -> list[Inputs]:
    """A few rows of `first`, and of calls of other shapes, which show the sizes that vary.

    All are on the CPU, and in the precision of `first`.
    """
    by_shape: dict[Any, Inputs] = {}
    for call in (first, *others):
        is_alike = [each.ndim for each in call.tensors()] == [each.ndim for each in first.tensors()]
        shapes = tuple(tensor.shape[1:] for tensor in call.tensors())
        if is_alike and shapes not in by_shape and len(by_shape) < _MOST_CALLS:
            by_shape[shapes] = _with_few_rows(_in_precision_of(first, call)).map(torch.clone)
    return list(by_shape.values())


def _with_few_rows(call: Inputs) -> Inputs:
    """Not as many as a tensor that all examples share, which would then pass for a batch."""
    shared = {len(each) for each in call.tensors() if each.ndim} - {call.batch_size()}
    return call.with_batch_size(next(rows for rows in count(_LEAST_ROWS) if rows not in shared))


def _in_precision_of(first: Inputs, call: Inputs) -> Inputs:
    """The batches for training are in fp32, and the finished model need not be."""
    kinds = (tensor.dtype for tensor in first.tensors())
    return call.map(lambda tensor: tensor.detach().to("cpu", next(kinds)))


def save_examples(path: Path, calls: Sequence[Inputs]) -> None:
    """Nothing is pickled, so calls with objects of the user's own classes are left out."""
    state = {"calls": [(call.args, call.kwargs) for call in calls]}
    save_tensors(path, {"calls": []} if unstorable(state) else state, {"format": FORMAT})


def load_examples(path: Path) -> tuple[list[Inputs], dict[str, Any]]:
    """And the part of the card that format 1 kept in this file."""
    state, facts = load_tensors(path, " Delete it, and repeat the call that made the run.")
    check_format(facts, path)
    calls = state.get("calls") or [decode(call, state.pop) for call in facts.get("calls", [])]
    return [Inputs(*call) for call in calls], facts.get("facts", {})
