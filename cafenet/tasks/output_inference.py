"""Measure what a model's outputs mean to its loss, by the gradients that they get from it."""

import math
import pickle
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from cafenet.errors import InputError, as_input_error
from cafenet.seeding import seeded
from cafenet.tasks.batch import Batch, Model, cloned, is_finite, labels_of, shapes_in
from cafenet.tasks.calls import Caller
from cafenet.tasks.outputs import (
    ALWAYS_RESTING,
    Outputs,
    arrays_in,
    class_dims,
    fitting_index,
    shifted,
)
from supernet.tensors import device_of, map_tensors, tensors_in, throwaway
from supernet.tracing.tracer import BATCH

DRAWS = 8
"""How often a loss that may draw at random is tried."""

_LEAST_AGREEMENT = 0.75
_TOLERANCE = 0.01
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)


@dataclass(frozen=True)
class _Trial:
    caller: Caller
    loss: float
    arrays: list[torch.Tensor]


def fitted_caller(caller: Caller, model: nn.Module, batch: Batch, trains: bool) -> Caller:
    """With all that one batch can tell. Every parameter of `model` must require a gradient."""
    try:
        in_eval = _tried_in_eval_mode(caller, model, batch)
    except InputError as error:
        # A detector returns its losses only in train mode.
        try:
            return _tried_in_train_mode(caller, model, batch).caller
        except InputError as again:
            if isinstance(error.__cause__, TypeError) and not (caller.batch_loss or caller.loss):
                error.args = (f"{error}. To call the model in another way, give batch_loss=.",)
            raise (again if caller.batch_loss else error) from error.__cause__
    caller, index = in_eval.caller, in_eval.caller.outputs.index
    if not _may_differ_in_train_mode(caller, model, batch):
        return caller
    try:
        in_train = _tried_in_train_mode(caller, model, batch)
    except InputError:
        return caller  # The trial of a training step reports it.
    outputs = replace(in_train.caller.outputs, in_eval_mode=(len(in_eval.arrays), index))
    is_same = outputs.index == index and _are_close(
        in_eval.arrays[index : index + 1], in_train.arrays[index : index + 1]
    )
    # A loss for a model that is not to train may have been written for eval mode.
    is_meant = trains or in_train.loss < in_eval.loss
    return replace(caller, outputs=outputs) if is_meant and not is_same else caller


def failing_on(batch: Batch) -> Any:
    return as_input_error(f"The model or its loss fails on {_described(batch)}", Exception)


def finite_loss(loss: torch.Tensor, batch: Batch) -> float:
    if not math.isfinite(value := float(loss.detach())):
        raise not_finite(f"The loss on {_described(batch)}", value, "train", [batch])
    return value


def not_finite(what: str, value: float, split: str, batches: Iterable[Batch]) -> InputError:
    cause = f" `{split}` holds a NaN or an infinite value. Mend or drop it."
    problem = f"{what} is {'NaN' if math.isnan(value) else 'infinite'}."
    return InputError(problem if all(map(is_finite, batches)) else problem + cause)


def _described(batch: Batch) -> str:
    return f"a batch of `train`, of shapes {shapes_in(batch)[:4]}"


def with_prediction(result: Any, old: torch.Tensor, new: torch.Tensor) -> Any:
    return map_tensors(lambda each: new if each is old else each.detach(), result)


# Which output the loss reads, and as what


def _tried_in_eval_mode(caller: Caller, model: nn.Module, batch: Batch) -> _Trial:
    try:
        return _tried(caller, model, batch)
    except InputError:
        if caller.loss:
            with suppress(InputError):  # torch's own losses take no mapping.
                return _tried(replace(caller, loss_takes_prediction=True), model, batch)
        raise


@torch.enable_grad()
def _tried(caller: Caller, model: nn.Module, batch: Batch) -> _Trial:
    results, views = [], []

    def aliased(forward: Model, /, *args: Any, **kwargs: Any) -> Any:
        """Only the loss reads these views, so their gradients tell which outputs it reads."""
        results.append(forward(*args, **kwargs))
        views.append(map_tensors(lambda each: each.view_as(each), results[-1]))
        return views[-1]

    with failing_on(batch), seeded(0):
        caller.inputs(caller.outputs.eval_mode(model), batch)
        loss = caller.loss_through(aliased, model, batch)
        _check_loss(loss, batch)
        arrays, labels = arrays_in(results[0]), labels_of(batch)
        read = [
            n for n, each in enumerate(arrays_in(views[0])) if _gradient(loss, each) is not None
        ]
    index = fitting_index(arrays, labels, read)
    outputs = Outputs(
        "values" if arrays else "none",
        index,
        mode=caller.outputs.mode,
        resting=caller.outputs.resting,
    )
    if arrays and torch.is_tensor(labels) and arrays[index].is_floating_point():
        if index in read:
            outputs = _kind_by_trial(replace(caller, outputs=outputs), model, batch, results)
        else:
            outputs = _kind_within_model(outputs, arrays[index], labels, loss)
    if outputs.class_dim is not None and (scores := arrays[index].detach()).min() >= 0:
        is_normalised = bool(((scores.sum(outputs.class_dim) - 1).abs() < _TOLERANCE).all())
        outputs = replace(outputs, are_probabilities=is_normalised)
    detached = [each.detach() for each in arrays]
    return _Trial(replace(caller, outputs=outputs), float(loss.detach()), detached)


def _check_loss(loss: Any, batch: Batch) -> None:
    if not torch.is_tensor(loss) or loss.ndim:
        kind = (
            f"tensor of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
        )
        raise InputError(f"The loss must be a scalar tensor, but is a {kind}.")
    if not loss.requires_grad:
        raise InputError(
            "The loss has no gradient. It must not detach the outputs, or take their argmax."
        )
    finite_loss(loss, batch)


def _gradient(loss: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor | None:
    if not (loss.requires_grad and tensor.requires_grad):
        return None
    return torch.autograd.grad(loss, tensor, retain_graph=True, allow_unused=True)[0]


def _kind_by_trial(caller: Caller, model: nn.Module, batch: Batch, results: list[Any]) -> Outputs:
    """The loss is shown predictions of our own, since the model's may leave it nothing to want."""
    outputs, labels = caller.outputs, labels_of(batch)
    real = outputs.prediction(results[0])

    def gradient_at(prediction: torch.Tensor, seed: int) -> torch.Tensor | None:
        replayed = (
            with_prediction(each, real, prediction.requires_grad_().clone()) for each in results
        )
        with suppress(Exception), seeded(seed):
            return _gradient(
                caller.loss_through(lambda *_, **__: next(replayed), model, batch), prediction
            )
        return None

    if class_dims(real, labels):
        with seeded(0):
            undecided = 0.5 + 0.01 * torch.rand_like(real.detach())
        # With mixup, the labels count for most only in some draws.
        for seed in range(DRAWS if caller.batch_loss else 1):
            if (gradient := gradient_at(undecided, seed)) is not None and (
                found := _as_classes(outputs, -gradient, labels, is_trial=True)
            ):
                return found
    # On a GPU, a loss of probabilities ends the process if it is given anything else.
    elif _are_yes_or_no(labels, real) and (real.is_cpu or real.min() < 0 or real.max() > 1):
        # Only a loss of logits wants more than 4 for a label of 1. Behind a softmax, as with
        # one-hot labels, it is indifferent to the sum of a row.
        signs = labels.reshape(real.shape).to(real.dtype) * 2 - 1
        gradient = gradient_at(3 * signs + 1, 0)
        if _pushes_outwards(gradient, labels) and not _sums_to_zero(gradient):
            return replace(outputs, kind="binary")
    return outputs


def _kind_within_model(
    outputs: Outputs, prediction: torch.Tensor, labels: torch.Tensor, loss: torch.Tensor
) -> Outputs:
    """The model computes its own loss. A cross-entropy's gradient is then largest at the label."""
    gradient = None
    with suppress(RuntimeError):  # A reentrant checkpoint gives none in this way.
        gradient = _gradient(loss, prediction)
    if dims := class_dims(prediction, labels):
        if gradient is None or not gradient.any():
            return replace(outputs, kind="classes", class_dim=dims[-1])
        return _as_classes(outputs, gradient.abs_(), labels, is_trial=False) or outputs
    is_binary = _are_yes_or_no(labels, prediction) and _pushes_outwards(gradient, labels)
    return replace(outputs, kind="binary") if is_binary else outputs


def _as_classes(
    outputs: Outputs, pull: torch.Tensor, labels: torch.Tensor, is_trial: bool
) -> Outputs | None:
    """They are classes if, wherever the loss pulls at all, it pulls most at the label's score."""
    found = []
    for dim in class_dims(pull, labels):
        most, classes = pull.amax(dim), pull.shape[dim]
        is_read = (most != 0) | (pull.amin(dim) != 0)
        for shift in (0, 1) if labels.ndim > 1 else (0,):
            own = shifted(labels.long(), shift)
            is_class = (own >= 0) & (own < classes)
            at_label = pull.gather(dim, own.clamp(0, classes - 1).unsqueeze(dim)).squeeze(dim)
            # Without its sign, the pull is the same at both of two classes.
            least = pull.amin(dim) if is_trial else 0
            is_most = at_label >= most * (1 if is_trial else 1 - _TOLERANCE)
            agrees = is_class & is_most & (most > least)
            unread = own[is_class & ~is_read].tolist() if is_trial else []
            is_one = len(unread) > len(set(unread)) == 1 and unread[0] not in own[is_read]
            ignored = unread[0] if is_one else None
            candidate = replace(
                outputs, kind="classes", class_dim=dim, shift=shift, ignored_label=ignored
            )
            found.append((float(agrees[is_read].float().mean()), shift, dim, candidate))
    agreement, *_, best = max(found, key=lambda each: each[:3])
    return best if agreement >= _LEAST_AGREEMENT else None


def _are_yes_or_no(labels: torch.Tensor, prediction: torch.Tensor) -> bool:
    return labels.numel() == prediction.numel() and bool(((labels == 0) | (labels == 1)).all())


def _sums_to_zero(gradient: Any) -> bool:
    return gradient.ndim > 1 and gradient.sum(1).norm() < _TOLERANCE * gradient.norm()


def _pushes_outwards(gradient: torch.Tensor | None, labels: torch.Tensor) -> bool:
    if gradient is None:
        return False
    push = gradient.flatten() * (1 - 2 * labels.flatten().to(gradient.dtype))
    return bool(push.min() >= 0 and push.max() > 0)


# Train mode, without its noise


class _WithoutDropout(TorchFunctionMode):
    """Skips the dropout that a module applies as a function, and counts it."""

    skipped = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            self.skipped += bool(kwargs["training"] and kwargs["p"])
            return args[0]
        if func is F.scaled_dot_product_attention and kwargs.get("dropout_p"):
            self.skipped, kwargs = self.skipped + 1, kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)


def _may_differ_in_train_mode(caller: Caller, model: nn.Module, batch: Batch) -> bool:
    """A quick look at two examples, which settles it for most models."""
    index = caller.outputs.index
    with suppress(Exception):
        with seeded(0):
            inputs = caller.inputs(model.eval(), batch).with_batch_size(BATCH)

        def run(own: nn.Module) -> Any:
            return arrays_in(cloned(inputs).feed(own))[index : index + 1]

        in_eval = _quietly(run, model, Outputs())
        if _are_close(in_eval, _quietly(run, model, Outputs(mode="train"))):
            return False
        resting = tuple(name for name, draws in _noisy_types(model, run).items() if draws)
        return not _are_close(in_eval, _quietly(run, model, Outputs(mode="train", resting=resting)))
    return True


def _tried_in_train_mode(caller: Caller, model: nn.Module, batch: Batch) -> _Trial:
    """Each noisy type of module rests, unless that changes what the outputs are."""

    def run(own: nn.Module) -> Any:
        loss, result = caller.forward(own, batch)
        return tensors_in([loss, result])

    outputs = Outputs(mode="train")
    with failing_on(batch):
        noisy, wanted = _noisy_types(model, run), _quietly(run, model, outputs)
    for name in sorted(noisy, key=lambda each: not noisy[each]):
        candidate = replace(outputs, resting=(*outputs.resting, name))
        with suppress(Exception):
            found = _quietly(run, model, candidate)
            if shapes_in(found) == shapes_in(wanted) and (noisy[name] or _are_close(found, wanted)):
                outputs, wanted = candidate, found
    return _tried(replace(caller, outputs=outputs), throwaway(model), batch)


@torch.no_grad()
def _quietly(run: Model, model: nn.Module, outputs: Outputs) -> Any:
    with seeded(0), _WithoutDropout():
        return run(outputs.eval_mode(throwaway(model)))


@torch.no_grad()
def _noisy_types(model: nn.Module, run: Model) -> dict[str, bool]:
    """Those that in train mode draw, or update a buffer (True), or only apply dropout (False)."""
    own, dropout = Outputs(mode="train").eval_mode(throwaway(model)), _WithoutDropout()
    modules = [each for each in own.modules() if not isinstance(each, ALWAYS_RESTING)]
    buffers = {each: cloned(list(each.buffers(recurse=False))) for each in modules}
    noisy, running, device = dict[str, bool](), [own], device_of(model)
    streams: tuple[Any, ...] = ()

    def blame() -> None:
        """What has happened since the last module began or ended is the running module's doing."""
        nonlocal streams
        name, before, streams = type(running[-1]).__qualname__, streams, _random_state(device)
        if before != streams or dropout.skipped:
            noisy[name], dropout.skipped = noisy.get(name) or before != streams, 0

    def begin(module: nn.Module, *_: Any) -> None:
        blame()
        running.append(module)

    def end(*_: Any) -> None:
        blame()
        running.pop()

    with ExitStack() as hooks, seeded(0), dropout:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(begin))
            hooks.enter_context(module.register_forward_hook(end))
        streams = _random_state(device)
        run(own)
    for module, before in buffers.items():
        if not _are_close(before, list(module.buffers(recurse=False)), tolerance=0):
            noisy[type(module).__qualname__] = True
    return noisy


def _random_state(device: torch.device) -> tuple[Any, ...]:
    states = [torch.get_rng_state()]
    if device.type in ("cuda", "mps", "xpu"):
        states.append(torch.get_device_module(device).get_rng_state(device))
    host = pickle.dumps([random.getstate(), np.random.get_state()])
    return host, *(each.numpy().tobytes() for each in states)


def _are_close(first: Any, second: Any, tolerance: float = _TOLERANCE) -> bool:
    def pairs() -> Iterator[Iterable[torch.Tensor]]:
        for both in zip(tensors_in(first), tensors_in(second), strict=True):
            yield (each.to_dense().nan_to_num(0, 0, 0) * 1.0 for each in both)

    return shapes_in(first) == shapes_in(second) and all(
        (one - other).norm() <= tolerance * one.norm() for one, other in pairs()
    )
