"""A few real calls of a model. An export is traced on one of them, and checked on all."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cafenet.errors import InputError, as_input_error
from cafenet.exporting.signature import plain_outputs
from cafenet.runs import FORMAT
from cafenet.runs.folder import check_format
from cafenet.runs.tensor_files import load_tensors, save_tensors
from cafenet.seeding import seeded
from supernet.tensors import Inputs, tensors_in

_MOST_CALLS = 3
# A stored list of tensors with 3 rows would be taken for a detector's images.
_LEAST_ROWS = 4
# In eval mode, a detector takes its targets and returns no loss.
_LABEL_NAMES = ("labels", "targets")


def few_calls(first: Inputs, others: Iterable[Inputs]) -> list[Inputs]:
    """Calls like `first` but of other shapes, which show the sizes that must stay free."""
    kinds = [tensor.dtype for tensor in first.tensors()]
    by_shape: dict[Any, Inputs] = {}
    for call in (first, *others):
        shapes = tuple(tensor.shape[1:] for tensor in call.tensors())
        is_alike = list(map(len, shapes)) == list(map(len, next(iter(by_shape), shapes)))
        if is_alike and shapes not in by_shape and len(by_shape) < _MOST_CALLS:
            by_shape[shapes] = _with_few_rows(_as_kinds(call, kinds))
    return list(by_shape.values())


def _with_few_rows(call: Inputs) -> Inputs:
    """Not as many as a tensor that all examples share, which would then pass for a batch."""
    shared = {len(each) for each in call.tensors() if each.ndim} - {call.batch_size()}
    return call.with_batch_size(next(rows for rows in count(_LEAST_ROWS) if rows not in shared))


def _as_kinds(call: Inputs, kinds: Sequence[torch.dtype]) -> Inputs:
    """The batches for training are widened to fp32, and the finished model is not."""
    remaining = iter(kinds)
    return call.map(lambda tensor: tensor.detach().to("cpu", next(remaining)))


@torch.no_grad()
def without_labels(network: nn.Module, calls: Sequence[Inputs]) -> list[Inputs]:
    """A deployed model gets no labels. They are the arguments without which it returns no loss."""
    calls = [_with_decoder_inputs(network, call) for call in calls]
    first = calls[0]

    def outputs_of(call: Inputs) -> Any:
        with seeded(0):
            return call.map(torch.clone).feed(network)

    with as_input_error("The model fails on the example input", Exception):
        usual = outputs_of(first)
    losses = _loss_count(usual)
    names = dict(enumerate(inspect.signature(network.forward).parameters))

    def is_label(key: str | int) -> bool:
        is_named_so = (names.get(key) if isinstance(key, int) else key) in _LABEL_NAMES
        if not (losses or is_named_so):
            return False
        with suppress(Exception):
            outputs = outputs_of(_without(first, [key]))
            is_unread = is_named_so and not _answer_otherwise(outputs, usual)
            return bool(_answers(outputs)) and (is_unread or _loss_count(outputs) < losses)
        return False

    last = [len(first.args) - 1] if first.args[1:] else []
    keys: list[str | int] = [*first.kwargs, *last]
    labels = list(filter(is_label, keys))
    return [_without(call, labels) for call in calls]


def _with_decoder_inputs(network: Any, call: Inputs) -> Inputs:
    """Hugging Face's encoder-decoders make these from the labels, which are about to go."""
    prepare = getattr(network, "prepare_decoder_input_ids_from_labels", None)
    if not prepare or "labels" not in call.kwargs or "decoder_input_ids" in call.kwargs:
        return call
    return Inputs(call.args, call.kwargs | {"decoder_input_ids": prepare(call.kwargs["labels"])})


def _answers(outputs: Any) -> list[torch.Tensor]:
    return [each for each in tensors_in(plain_outputs(outputs)) if each.ndim]


def _answer_otherwise(outputs: Any, usual: Any) -> bool:
    """With the same shapes and other values, as a conditional model does without its labels."""
    ours, theirs = _answers(outputs), _answers(usual)
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return False
    return not all(map(partial(torch.allclose, equal_nan=True), ours, theirs))


def _loss_count(outputs: Any) -> int:
    return sum(not each.ndim for each in tensors_in(outputs))


def _without(call: Inputs, keys: Sequence[str | int]) -> Inputs:
    return Inputs(
        tuple(value for place, value in enumerate(call.args) if place not in keys),
        {key: value for key, value in call.kwargs.items() if key not in keys},
        call.listed,
    )


def save_examples(path: Path, calls: Sequence[Inputs], facts: dict[str, Any]) -> None:
    """Nothing is pickled, so calls with objects of the user's own classes are left out."""
    tensors: dict[str, torch.Tensor] = {}
    try:
        encoded = [_encoded((call.args, call.kwargs), tensors) for call in calls]
    except TypeError:
        encoded, tensors = [], {}
    save_tensors(path, tensors, {"format": FORMAT, "calls": encoded, "facts": facts})


def load_examples(path: Path) -> tuple[list[Inputs], dict[str, Any]]:
    tensors, stored = load_tensors(path, " Delete it, and repeat the call of shrink.")
    check_format(stored, path)
    return [Inputs(*_decoded(call, tensors)) for call in stored["calls"]], stored["facts"]


def given_example(example: Any) -> list[Inputs]:
    call = Inputs.of(example)
    if not call.batch_size():
        raise InputError(
            "`example` must be a batch of inputs: a tensor, a tuple of arguments or a dict of "
            f"keyword arguments. It is {example!r:.80}."
        )
    return few_calls(call, ())


def _encoded(tree: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if torch.is_tensor(tree) and not tree.is_sparse:
        tensors[name := str(len(tensors))] = tree
        return {"tensor": name}
    if isinstance(tree, Mapping):
        return {"dict": [_encoded(item, tensors) for item in tree.items()]}
    if type(tree) in (list, tuple):
        return {type(tree).__name__: [_encoded(child, tensors) for child in tree]}
    if tree is None or type(tree) in (bool, int, float, str):
        return tree
    raise TypeError(type(tree).__name__)


def _decoded(tree: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "tensor":
        return tensors[content]
    container: Any = {"dict": dict, "list": list, "tuple": tuple}[kind]
    return container(_decoded(child, tensors) for child in content)
