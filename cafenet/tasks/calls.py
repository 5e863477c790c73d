"""How a batch reaches a model: as a pair, as a mapping, or through the user's `batch_loss`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from cafenet.errors import InputError
from cafenet.tasks.batch import Batch, Forward
from cafenet.tasks.head import Head, arrays_in, field_of
from cafenet.tasks.objective import Metric, Objective
from supernet.tensors import Inputs, map_tensors, tensors_in

IGNORED_LABEL = -100

BatchLoss = Callable[[Any, Batch], torch.Tensor]


class _Called(BaseException):
    """Ends `batch_loss` at its first call of the model. No `except Exception` can swallow it."""


def labels_of(batch: Batch) -> Any:
    if isinstance(batch, Mapping):
        return batch.get("labels")
    return batch[1] if isinstance(batch, tuple | list) and len(batch) == 2 else None


@dataclass(frozen=True)
class Caller:
    """All but the first two fields are found out by trying, in `trying.py`."""

    loss: Metric | None
    batch_loss: BatchLoss | None
    head: Head = field(default_factory=Head)
    needs_train_mode: bool = False
    resting: frozenset[type] = frozenset()
    """The kinds of module that stay in eval mode even so, beside norms and dropout."""
    loss_takes_logits: bool = False
    augments: bool = False
    """Whether `batch_loss` changes the inputs at random, so that no metric may go through it."""

    def eval_mode(self, model: nn.Module) -> nn.Module:
        """In eval mode, or as near to it as `batch_loss` allows."""
        model.train(self.needs_train_mode)
        for module in model.modules():
            if isinstance(module, _NormBase | _DropoutNd):
                module.eval()
            elif type(module) in self.resting:
                module.training = False
        return model

    def inputs(self, model: nn.Module, batch: Batch) -> Inputs:
        """What the model is given for `batch`."""
        if not self.batch_loss:
            return _plain_inputs(batch)
        called: list[Inputs] = []

        def stop(*args: Any, **kwargs: Any) -> None:
            called.append(Inputs(args, kwargs))
            raise _Called

        with suppress(_Called), forward_replaced(model, stop):
            self.batch_loss(model, _copied(batch))
        if not called:
            raise InputError(
                "batch_loss(model, batch) must call the `model` that it is given, as model(...), "
                "since that call is what is traced."
            )
        return called[0]

    def outputs(self, model: nn.Module, batch: Batch) -> Any:
        if self.batch_loss and not self.augments:
            return self.forward(model, batch).outputs
        return _plain_inputs(_copied(batch)).feed(model)

    def forward(self, model: Any, batch: Batch) -> Forward:
        if not self.batch_loss:
            outputs = self.outputs(model, batch)
            return Forward(_zero_without_labels(self._loss_of(outputs, batch), batch), outputs)
        forward, results = model.forward, []

        def noting(*args: Any, **kwargs: Any) -> Any:
            results.append(forward(*args, **kwargs))
            return results[-1]

        with forward_replaced(model, noting):
            loss = self.batch_loss(model, _copied(batch))
        return Forward(_zero_without_labels(loss, batch), results[0] if results else None)

    def _loss_of(self, outputs: Any, batch: Batch) -> torch.Tensor:
        labels = labels_of(batch)
        if self.loss:
            if labels is None:
                raise InputError(
                    'loss(outputs, labels) needs "labels" in each batch. Or give batch_loss=.'
                )
            return self.loss(
                self.head.of(outputs) if self.loss_takes_logits else outputs, _copied(labels)
            )
        if isinstance(batch, Mapping) and (returned := _returned_loss(outputs)) is not None:
            return returned
        dims = arrays_in(outputs) and self.head.after(outputs, labels).class_dims
        if not dims:
            shapes = [
                [tuple(each.shape) for each in tensors_in(tree)[:3]] for tree in (outputs, labels)
            ]
            raise InputError(
                f"No loss is known for outputs of shape {shapes[0]} and labels of shape "
                f"{shapes[1]}: the default needs class indices, or a mapping for which the model "
                'returns one "loss". Give loss= or batch_loss=.'
            )
        logits = outputs if hasattr(outputs, "aux_logits") else self.head.of(outputs)
        return Objective().loss(class_dim=dims[0])(logits, labels)


def _returned_loss(outputs: Any) -> torch.Tensor | None:
    """Its `loss`, or else a scalar that comes first. Several named ones need the user's sum."""
    if torch.is_tensor(named := field_of(outputs, "loss")):
        return named
    are_scalars = [not each.ndim for each in tensors_in(outputs)]
    is_clear = are_scalars[:1] == [True] and (sum(are_scalars) == 1 or isinstance(outputs, tuple))
    return tensors_in(outputs)[0] if is_clear else None


def _zero_without_labels(loss: Any, batch: Batch) -> Any:
    """A batch in which no token happens to be masked has a mean of nothing, which is NaN."""
    labels = labels_of(batch)
    if torch.is_tensor(loss) and torch.is_tensor(labels) and labels.dtype == torch.long:
        return loss.where((labels != IGNORED_LABEL).any() | ~loss.isnan(), 0)
    return loss


def _plain_inputs(batch: Batch) -> Inputs:
    if isinstance(batch, Mapping):
        return Inputs.of(batch)
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        kind = (
            f"has {len(batch)} parts"
            if isinstance(batch, tuple | list)
            else f"is a {type(batch).__name__}"
        )
        raise InputError(
            f"A batch {kind}, and is neither (inputs, labels) nor a mapping. Say what to do with "
            "it: batch_loss=lambda model, batch: ..."
        )
    if getattr(batch[1], "ndim", 1) == 0 or isinstance(batch[1], int | float):
        raise InputError(
            "A batch has a single label, so these are examples. Put them in a DataLoader."
        )
    return Inputs((batch[0],), {})


def _copied(batch: Batch) -> Batch:
    """A batch serves several times, and a model or a loss may change it in place."""
    return map_tensors(torch.clone, batch)


@contextmanager
def forward_replaced(model: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """A hook would miss a direct call of `model.forward`."""
    own = vars(model).get("forward")
    vars(model)["forward"] = forward
    try:
        yield
    finally:
        del vars(model)["forward"]
        vars(model).update({"forward": own} if own else {})
