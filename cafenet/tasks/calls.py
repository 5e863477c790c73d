"""How a batch reaches a model: bare, as a pair or a mapping, or through the user's `batch_loss`."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from cafenet.errors import InputError
from cafenet.seeding import same_streams, seeded
from cafenet.tasks.agreement import distance
from cafenet.tasks.batch import (
    Batch,
    Forward,
    Model,
    argument_of,
    cloned,
    is_bare,
    labels_of,
    may_be_void,
    shapes_in,
    upcast,
)
from cafenet.tasks.outputs import Outputs, arrays_in, class_dims, field_of, named_answer
from supernet.devices import plain_encoders
from supernet.routes import Route, own_forward, routed
from supernet.tensors import Inputs, device_of, map_tensors, tensors_in, throwaway

_AUXILIARY_WEIGHT = 0.4

BatchLoss = Callable[[Any, Batch], torch.Tensor]
Metric = Callable[[Any, Any], Any]
"""From a model's outputs and the labels to one number. A loss has the same form."""


class _Called(BaseException):
    """Ends `batch_loss` at its first call of the model. No `except Exception` can swallow it."""


@dataclass(frozen=True)
class Caller:
    """The dry run finds out `outputs`, `loss_takes_prediction` and `augments`."""

    loss: Metric | None
    batch_loss: BatchLoss | None
    outputs: Outputs = field(default_factory=Outputs)
    loss_takes_prediction: bool = False
    """Whether it fails on the object that holds the prediction."""
    augments: bool = False
    """Whether `batch_loss` changes the inputs at random, so that no metric may go through it."""
    label_smoothing: float = 0.0
    original: nn.Module | None = None
    """Without labels: a copy in fp32 that only gives the targets."""

    def metric_mode(self, model: nn.Module) -> nn.Module:
        """Eval mode itself, unless `batch_loss` fails in it."""
        fails = self.batch_loss and not self.outputs.in_eval_mode
        return self.outputs.eval_mode(model) if fails else model.eval()

    def inputs(self, model: Model, batch: Batch) -> Inputs:
        """What the model is given for `batch`, in its first call."""
        if not self.batch_loss:
            return _plain_inputs(batch)
        called: list[Inputs] = []

        def stop(forward: Model, /, *args: Any, **kwargs: Any) -> None:
            called.append(Inputs(args, kwargs))
            raise _Called

        with suppress(_Called):
            self.loss_through(stop, model, batch)
        if not called:
            raise InputError(
                "batch_loss(model, batch) must call the `model` that it is given, as model(...), "
                "since that call is what is traced."
            )
        return called[0]

    def result(self, model: Model, batch: Batch) -> Any:
        """What the model returns for `batch`, for a metric."""
        if self.batch_loss and not self.augments:
            return self.forward(model, batch).outputs
        result = _plain_inputs(batch, cloned).feed(model)
        if self.original is not None and has_labels(batch, result):
            raise InputError(
                "A batch has labels, and the first one had none. Give them in all or in none."
            )
        return result

    @torch.no_grad()
    def targets(self, batch: Batch, for_metric: bool = False) -> Any:
        """The original's outputs. A model that runs next gets the same draws."""
        assert self.original is not None
        original = self.original.eval() if for_metric else self.outputs.eval_mode(self.original)
        device = device_of(original)
        inputs = map_tensors(lambda each: each.to(device, copy=True), _plain_inputs(upcast(batch)))
        with same_streams(), plain_encoders(), torch.autocast(device.type, enabled=False):
            return inputs.feed(original)

    def forward(self, model: Model, batch: Batch) -> Forward:
        """A batch serves several times, so the user's code, which may change it, gets a copy."""
        if self.original is not None:
            targets, result = self.targets(batch), self.result(model, batch)
            return Forward(distance(result, targets, batch, self.outputs), result)
        if not self.batch_loss:
            result = _plain_inputs(batch, cloned).feed(model)
            return Forward(_zero_without_labels(self._loss_of(result, batch), batch), result)
        results = []

        def noting(forward: Model, /, *args: Any, **kwargs: Any) -> Any:
            results.append(forward(*args, **kwargs))
            return results[-1]

        loss = self.loss_through(noting, model, batch)
        return Forward(loss, results[0] if results else None)

    def loss_through(self, route: Route, model: Model, batch: Batch) -> torch.Tensor:
        """The loss, with `route(forward, ...)` in place of each call of the model."""
        if not self.batch_loss:
            return self.forward(partial(route, model), batch).loss
        if not isinstance(model, nn.Module):
            loss = self.batch_loss(partial(route, model), cloned(batch))
        else:
            with routed(model, route):
                loss = self.batch_loss(model, cloned(batch))
        return _zero_without_labels(loss, batch)

    def _loss_of(self, result: Any, batch: Batch) -> torch.Tensor:
        labels, outputs = labels_of(batch), self.outputs
        if self.loss:
            if labels is None:
                raise InputError(
                    'loss(outputs, labels) needs "labels" in each batch. Or give batch_loss=, or '
                    "no loss at all to keep the original's outputs."
                )
            own = outputs.prediction(result) if self.loss_takes_prediction else result
            return self.loss(own, cloned(labels))
        if isinstance(batch, Mapping) and (returned := _returned_loss(result)) is not None:
            return returned
        if labels is None and not has_labels(batch, result):
            raise InputError(
                "A batch has no labels, and the first of `train` has. Give them in all or in none."
            )
        dim = outputs.class_dim
        if dim is None:
            if not (dims := arrays_in(result) and class_dims(outputs.prediction(result), labels)):
                raise InputError(
                    f"No loss is known for outputs of shape {shapes_in(result)[:3]} and labels of "
                    f"shape {shapes_in(labels)[:3]}: the default needs class indices, or a mapping "
                    'for which the model returns one "loss". Give loss= or batch_loss=, or leave '
                    "out the labels to keep the original's outputs."
                )
            dim = dims[-1 if isinstance(batch, Mapping) else 0]
        loss = self._cross_entropy(outputs.logits(result), labels, dim)
        if (auxiliary := getattr(result, "aux_logits", None)) is None:
            return loss
        return loss + _AUXILIARY_WEIGHT * self._cross_entropy(auxiliary, labels, dim)

    def _cross_entropy(self, logits: torch.Tensor, labels: torch.Tensor, dim: int) -> torch.Tensor:
        logits = logits if dim == 1 else logits.movedim(dim, 1)
        targets = labels if labels.is_floating_point() else labels.long()
        return F.cross_entropy(upcast(logits), targets, label_smoothing=self.label_smoothing)


@torch.no_grad()
def past_own_loss(batch_loss: BatchLoss, model: nn.Module, batch: Batch) -> BatchLoss:
    """Some models take a whole batch, call themselves on its inputs, and return the loss.

    Only the inner call is then the network's, to be traced, distilled and exported. So the outer
    one, which has the labels' tensors too, takes no route.
    """
    counts, results = [], []

    def noting(forward: Model, /, *args: Any, **kwargs: Any) -> Any:
        counts.append(len(tensors_in((args, kwargs))))
        results.append(forward(*args, **kwargs))
        if len(results) == len(counts):
            raise _Called
        return results[-1]

    with suppress(_Called, Exception), seeded(0), routed(own := throwaway(model).train(), noting):
        batch_loss(own, cloned(batch))
    is_nested = len(results) == len(counts) > 1 and counts[0] > counts[1]
    if not is_nested or any(each.ndim > 1 for each in tensors_in(results[-1])):
        return batch_loss

    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        def route(forward: Model, /, *args: Any, **kwargs: Any) -> Any:
            is_outer = len(tensors_in((args, kwargs))) > counts[1]
            return (own_forward(model) if is_outer else forward)(*args, **kwargs)

        with routed(model, route):
            return batch_loss(model, batch)

    return loss


def has_labels(batch: Batch, result: Any) -> bool:
    """`result` is the model's for it. Hugging Face's headless models swallow any labels."""
    if not isinstance(batch, Mapping):
        return not is_bare(batch)
    losses = [key for key in result if "loss" in str(key)] if isinstance(result, Mapping) else []
    if _returned_loss(result) is not None or losses[1:] or not arrays_in(result):
        return True
    is_headless = field_of(result, "last_hidden_state") is not None and named_answer(result) is None
    return labels_of(batch) is not None and not is_headless


def guarded(function: Metric) -> Metric:
    """A user's function gets fp32 outside autocast, and a module also follows the device."""
    own = detached_copy(function) if isinstance(function, nn.Module) else function
    placed_on = None

    def call(outputs: Any, labels: Any) -> Any:
        nonlocal placed_on
        device = tensors_in(outputs)[0].device
        if isinstance(own, nn.Module) and device != placed_on:
            own.to(placed_on := device)
        with torch.autocast(device.type, enabled=False):
            return own(upcast(outputs), labels)

    return call


def detached_copy(function: Any) -> Any:
    """One that served in training may still hold a value with a graph, which cannot be copied."""
    parts = function.modules() if isinstance(function, nn.Module) else [function]
    held = tensors_in([getattr(each, "__dict__", {}) for each in parts])
    return copy.deepcopy(function, {id(t): t.detach().clone() for t in held if not t.is_leaf})


def _returned_loss(result: Any) -> torch.Tensor | None:
    """Its `loss`, or else a scalar that comes first. Several named ones need the user's sum."""
    if torch.is_tensor(named := field_of(result, "loss")):
        return named
    are_scalars = [not each.ndim for each in tensors_in(result)]
    is_clear = are_scalars[:1] == [True] and (sum(are_scalars) == 1 or isinstance(result, tuple))
    return tensors_in(result)[0] if is_clear else None


def _zero_without_labels(loss: Any, batch: Batch) -> Any:
    """A batch in which no token is masked, or no pixel labelled, has a mean of nothing: NaN."""
    if not torch.is_tensor(loss) or (is_void := may_be_void(labels_of(batch))) is False:
        return loss
    return loss.masked_fill(loss.isnan() & is_void, 0)


def _plain_inputs(batch: Batch, change: Callable[[Any], Any] = lambda tree: tree) -> Inputs:
    is_mapping = isinstance(batch, Mapping)
    if not (is_mapping or is_bare(batch) or (isinstance(batch, tuple | list) and len(batch) == 2)):
        kind = (
            f"has {len(batch)} parts"
            if isinstance(batch, tuple | list)
            else f"is a {type(batch).__name__}"
        )
        raise InputError(
            f"A batch {kind}, and is neither a tensor, (inputs,), (inputs, labels) nor a mapping. "
            "Say what to do with it: batch_loss=lambda model, batch: ..."
        )
    if getattr(labels := labels_of(batch), "ndim", 1) == 0 or isinstance(labels, int | float):
        raise InputError(
            "A batch has a single label, so these are examples. Put them in a DataLoader."
        )
    return (
        Inputs((), change(dict(batch))) if is_mapping else Inputs((change(argument_of(batch)),), {})
    )
