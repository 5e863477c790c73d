"""A few real calls of a model. An export is traced on one of them, and checked on all."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from cafenet.errors import InputError, as_input_error
from cafenet.exporting.signature import plain_outputs
from cafenet.runs.examples import example_calls
from cafenet.seeding import seeded
from supernet.tensors import Inputs, tensors_in

# In eval mode, a detector takes its targets and returns no loss.
_LABEL_NAMES = ("labels", "targets")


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


def given_example(example: Any) -> list[Inputs]:
    call = Inputs.of(example)
    if not call.batch_size():
        raise InputError(
            "`example` must be a batch of inputs: a tensor, a tuple of arguments or a dict of "
            f"keyword arguments. It is {example!r:.80}."
        )
    return example_calls(call)
