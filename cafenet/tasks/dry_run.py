"""Try the user's batches and loss on a copy of the model, to learn how they fit, or to refuse."""

import math
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from cafenet.errors import InputError, as_input_error
from cafenet.seeding import seeded
from cafenet.tasks.batch import Batch
from cafenet.tasks.calls import Caller, forward_replaced, labels_of
from cafenet.tasks.head import Head, arrays_in
from supernet.tensors import Inputs, map_tensors, tensors_in
from supernet.tracing.tracer import BATCH


def fitted_caller(caller: Caller, model: nn.Module, first: Batch) -> Caller:
    """Every parameter of `model` must require a gradient."""
    try:
        head = _tried(caller, model, first)
    except InputError as error:
        # A detector returns its losses only in train mode, and torch's losses take no mapping.
        caller = replace(
            caller, needs_train_mode=bool(caller.batch_loss), loss_takes_logits=bool(caller.loss)
        )
        try:
            head = _tried(caller, model, first)
        except InputError as again:
            raise (again if caller.batch_loss else error) from error.__cause__
    if caller.needs_train_mode:
        caller = replace(caller, resting=_shape_keeping_kinds(caller, model, first))
    drawn = []
    for seed in range(8 if caller.batch_loss else 1):
        with seeded(seed):
            drawn.append(caller.inputs(model, first))
    _check_batch_dimension(drawn[0], labels_of(first))
    return replace(
        caller, head=head, augments=not all(_are_equal(drawn[0], each) for each in drawn[1:])
    )


@torch.no_grad()
def checked_on(
    caller: Caller, model: nn.Module, batches: Iterable[Batch]
) -> tuple[Caller, list[float]]:
    """More batches may fail, or may tell where the classes are. Also gives their losses."""
    losses = []
    for batch in batches:
        with as_input_error(f"The model or its loss fails on {_described(batch)}", Exception):
            loss, outputs = caller.forward(caller.eval_mode(model), batch)
        losses.append(require_finite(loss, f"The loss on {_described(batch)}"))
        caller = replace(caller, head=caller.head.after(outputs, labels_of(batch)))
    if len(caller.head.class_dims) > 1 and not (caller.loss or caller.batch_loss):
        raise InputError(
            "The outputs have as many positions as classes, so it is not clear which dimension "
            "holds the classes. Give loss=."
        )
    return caller, losses


@torch.no_grad()
def warn_of_idle_heads(model: nn.Module, example: Inputs) -> None:
    """A detector's later heads cost by the region, and the regions of `example` are counted."""
    if not example.is_listed():
        return
    names, idle = {module: name for name, module in model.named_modules()}, []

    def note(layer: nn.Module, args: Any, result: torch.Tensor) -> None:
        if not result.numel():
            idle.append(names[layer])

    with ExitStack() as hooks, as_input_error("The model fails in eval mode", Exception), seeded(0):
        for layer in (each for each in names if isinstance(each, nn.Linear | nn.Conv2d)):
            hooks.enter_context(layer.register_forward_hook(note))
        example.with_batch_size(BATCH).map(torch.clone).feed(model.eval())
    if idle:
        warnings.warn(
            f"The first images of `train` give {idle[0]} no region to work on, so FLOPs and "
            "latency leave out its head. Put typical images first, or budget the parameters.",
            stacklevel=2,
        )


def require_finite(value: Any, what: str) -> float:
    if not math.isfinite(value):
        raise InputError(f"{what} is {'NaN' if math.isnan(value) else 'infinite'}.")
    return float(value)


def _tried(caller: Caller, model: nn.Module, batch: Batch) -> Head:
    forward = model.forward

    def aliased(*args: Any, **kwargs: Any) -> Any:
        """Only the loss reads these views, so their gradients tell which outputs it reads."""
        return map_tensors(lambda each: each.view_as(each), forward(*args, **kwargs))

    with (
        as_input_error(f"The model or its loss fails on {_described(batch)}", Exception),
        seeded(0),
    ):
        caller.inputs(caller.eval_mode(model), batch)
        with forward_replaced(model, aliased):
            loss, outputs = caller.forward(model, batch)
        if not torch.is_tensor(loss) or loss.ndim:
            kind = (
                f"tensor of shape {tuple(loss.shape)}"
                if torch.is_tensor(loss)
                else type(loss).__name__
            )
            raise InputError(f"The loss must be a scalar tensor, but is a {kind}.")
        if not loss.requires_grad:
            raise InputError(
                "The loss has no gradient. It must not detach the outputs, or take their argmax."
            )
        require_finite(loss.detach(), f"The loss on {_described(batch)}")
        read = [
            each.requires_grad
            and torch.autograd.grad(loss, each, retain_graph=True, allow_unused=True)[0] is not None
            for each in arrays_in(outputs)
        ]
    head = Head.find(outputs, labels_of(batch), read)
    # Where a model computes the loss of its tokens, the classes come last.
    return replace(head, class_dims=head.class_dims[-1:]) if isinstance(batch, Mapping) else head


@torch.no_grad()
def _shape_keeping_kinds(caller: Caller, model: nn.Module, batch: Batch) -> frozenset[type]:
    """Such modules compute no loss, so their train mode only adds noise, as stochastic depth."""
    keeps: dict[type, bool] = {}

    def note(module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        shapes = [each.shape for each in (*args[:1], result) if torch.is_tensor(each) and each.ndim]
        is_kept = len(shapes) == 2 and shapes[0] == shapes[1]
        keeps[type(module)] = is_kept and keeps.get(type(module), True)

    with ExitStack() as hooks, seeded(0):
        for module in list(model.modules())[1:]:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(note))
        caller.forward(caller.eval_mode(model), batch)
    return frozenset(kind for kind in keeps if keeps[kind])


def _described(batch: Batch) -> str:
    return f"a batch of `train`, of shapes {[tuple(each.shape) for each in tensors_in(batch)[:4]]}"


def _are_equal(first: Inputs, second: Inputs) -> bool:
    return all(map(torch.equal, first.tensors(), second.tensors()))


def _check_batch_dimension(inputs: Inputs, labels: Any) -> None:
    if not (size := inputs.batch_size()):
        raise InputError("The model is given no tensor whose first dimension is the batch.")
    if torch.is_tensor(labels) and labels.ndim and len(labels) % size:
        warnings.warn(
            f"The inputs' first dimension has {size} entries, but there are {len(labels)} labels. "
            "FLOPs and latency are for one such entry, and not for one example. A budget in "
            "percent is not affected.",
            stacklevel=2,
        )
