"""A network as it is deployed: no labels, only tensors in and out, and perhaps in ONNX Runtime."""

import inspect
import io
import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import fields, is_dataclass
from functools import partial
from keyword import iskeyword
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cafenet.errors import as_input_error, import_extra
from cafenet.seeding import seeded
from cafenet.tasks.outputs import is_cache
from supernet.tensors import Inputs, tensors_in

# In eval mode, a detector takes its targets and returns no loss.
_LABEL_NAMES = ("labels", "targets")


def plain(tree: Any) -> Any:
    """Only the tensors, in tuples and dicts."""
    if torch.is_tensor(tree):
        return tree
    if is_dataclass(tree) and not isinstance(tree, Mapping):
        tree = {each.name: getattr(tree, each.name) for each in fields(tree)}
    if isinstance(tree, Mapping):
        return {str(key): plain(child) for key, child in tree.items() if tensors_in(child)}
    if isinstance(tree, tuple | list):
        container = list if isinstance(tree, list) else tuple
        return container(plain(child) for child in tree if tensors_in(child))
    return tuple(tensors_in(tree))


def plain_outputs(outputs: Any) -> Any:
    """No input of the file takes a cache back, so writing one would be wasted work."""
    if isinstance(outputs, Mapping):
        outputs = {key: value for key, value in outputs.items() if not is_cache(key, value)}
    return plain(outputs)


class Plain(nn.Module):
    """Takes the tensors of `call` in any containers. Its other arguments stay as they are."""

    def __init__(self, network: nn.Module, call: Inputs) -> None:
        super().__init__()
        self.network, self._call = network, call

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = iter(tensors_in((args, kwargs)))
        return plain_outputs(self._call.map(lambda _: next(given)).feed(self.network))

    def declare(self, keywords: Iterable[str]) -> None:
        """Name them in `forward`'s signature: torch 2.11 exports no free sizes in `**kwargs`."""
        usual = inspect.signature(self.forward).parameters
        named = [
            inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY)
            for key in keywords
            if key.isidentifier() and not iskeyword(key) and key not in usual
        ]

        def forward(*args: Any, **kwargs: Any) -> Any:
            return Plain.forward(self, *args, **kwargs)

        vars(forward)["__signature__"] = inspect.Signature([usual["args"], *named, usual["kwargs"]])
        vars(self)["forward"] = forward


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


def _with_decoder_inputs(network: nn.Module, call: Inputs) -> Inputs:
    """Hugging Face's encoder-decoders make these from the labels, which are about to go."""
    labels: Any = call.kwargs.get("labels")
    are_tokens = torch.is_tensor(labels) and labels.ndim == 2 and not labels.is_floating_point()
    missing = inspect.signature(network.forward).parameters.keys() - call.kwargs.keys()
    if not (are_tokens and "decoder_input_ids" in missing):
        return call
    # Any tokens serve as an example, so each model's own shift is not needed.
    return Inputs(call.args, call.kwargs | {"decoder_input_ids": labels.clamp(min=0)})


@torch.no_grad()
def decoder_tokens(network: nn.Module, call: Inputs) -> dict[str, int] | None:
    """Those of its config, if the model makes its decoder's inputs as `teacher_forced` does."""
    config = getattr(network, "config", None)
    start, pad = (getattr(config, f"{name}_token_id", None) for name in ("decoder_start", "pad"))
    if not (isinstance(start, int) and isinstance(pad, int)):
        return None
    tokens = {"start": start, "pad": pad}
    with suppress(Exception):
        calls = (call, teacher_forced(call, tokens))
        outputs = [each.map(torch.clone).feed(network) for each in calls]
        return None if _answer_otherwise(*outputs) else tokens
    return None


def teacher_forced(call: Inputs, tokens: Mapping[str, int] | None) -> Inputs:
    """With the labels, one place later, as the decoder's inputs, unless it has those."""
    if not tokens or "labels" not in call.kwargs or "decoder_input_ids" in call.kwargs:
        return call
    inputs = F.pad(call.kwargs["labels"][:, :-1], (1, 0), value=tokens["start"])
    inputs = inputs.masked_fill(inputs < 0, tokens["pad"])
    return Inputs(call.args, call.kwargs | {"decoder_input_ids": inputs})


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


def in_float32(call: Inputs) -> Inputs:
    return call.map(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor)


@contextmanager
def without_autocast() -> Iterator[None]:
    """An outer `autocast(enabled=False)` would not hold against a model's own."""
    with patch.multiple(torch.autocast, __enter__=lambda _: None, __exit__=lambda *_: False):
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters warn about their own internals, and print the graph when they fail."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.ERROR))
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def onnx_program(network: nn.Module, call: Inputs, **options: Any) -> Any:
    """By torch's present exporter, which takes more models."""
    module, tensors = Plain(network, call).eval(), tuple(call.tensors())
    # Fused attention has other strides than its decomposition, on which a later view fails.
    with quietly(), sdpa_kernel(SDPBackend.MATH):
        return torch.onnx.export(module, tensors, dynamo=True, verbose=False, **options)


def traced_onnx(network: nn.Module, call: Inputs, **options: Any) -> bytes:
    """By its older one, which is over ten times as fast, and alone can follow a detector."""
    module, tensors = Plain(network, call).eval(), tuple(call.tensors())
    content: Any = io.BytesIO()
    with quietly():
        torch.onnx.export(module, tensors, content, dynamo=False, **options)
    return content.getvalue()


def onnx_session(graph: Path, threads: int | None = None) -> Any:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    options.intra_op_num_threads = threads or 0
    # Else its threads still spin while another network has its turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
