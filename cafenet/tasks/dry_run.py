"""Try every part of the user's task on a copy of the model, to learn how they fit, or to refuse."""

import math
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

import torch
from torch import nn

from cafenet.errors import InputError, as_input_error
from cafenet.seeding import seeded
from cafenet.tasks.batch import (
    IGNORED_LABEL,
    Batch,
    check_values,
    cloned,
    is_bare,
    is_finite,
    labels_of,
    may_be_void,
    pieces,
    upcast,
)
from cafenet.tasks.calls import Caller, guarded, past_own_loss
from cafenet.tasks.data_file import UserData
from cafenet.tasks.footprint import check_memory, examples_at_once
from cafenet.tasks.loader import Loader, is_past
from cafenet.tasks.metric_checks import Ranks, check_evaluate, check_finite, is_higher_better
from cafenet.tasks.metrics import Evaluator
from cafenet.tasks.output_inference import (
    DRAWS,
    failing_on,
    finite_loss,
    fitted_caller,
)
from cafenet.tasks.outputs import Outputs, arrays_in, class_dims, fitting_index
from cafenet.tasks.task import Calibration, Task
from cafenet.tasks.unlabelled import imitating_caller, lacks_labels
from supernet.routes import routed
from supernet.tensors import HALVES, Inputs, aliased, copied, named_tensors
from supernet.tracing.tracer import BATCH
from supernet.widened import Widened

_BATCHES_TRIED_IN_A_HURRY = 4
_LEAST_READING_SECONDS = 0.5
_NO_CLASSES = (
    "The batches to measure on have labels, but the outputs seem to be no class scores. Give "
    "metric=, leave the labels out, or shrink with shrink.outputs=logits."
)


def dry_run(
    model: nn.Module,
    train: Loader,
    val: Loader,
    given: UserData,
    *,
    calibration_examples: int,
    seed: int,
    is_trained: bool,
    trains: bool,
    deadline: float | None,
    ranks: Ranks,
    chooses_by_metric: bool = True,
    kind: str = "auto",
) -> Task:
    """`given` has the user's functions. `deadline` (a `perf_counter`) ends the calibration.

    `kind` is as `shrink.outputs`.
    """
    given.check()
    _check_model(model, trains)
    check_memory(model, train.device, trains)
    # Trying the model takes as long for any number of batches, so it does not use up their time.
    seconds = deadline and max(deadline - time.perf_counter(), _LEAST_READING_SECONDS)
    _prepare_loaders(train, val, None if trains else calibration_examples or 1, seconds)
    if _is_sharded(val, ranks) and not given.evaluate:
        raise InputError(
            "The ranks get different batches of `val`, so none would measure the whole set. Give "
            "it no DistributedSampler, or give evaluate=."
        )
    first, piece = upcast(train.first), None
    # The user's loss may couple the examples, and `evaluate` and other ranks may write to weights.
    is_by_example = given.loss is None or type(given.loss).__module__ == nn.MSELoss.__module__
    if is_by_example and not (trains or given.batch_loss or given.evaluate or ranks.size > 1):
        piece = examples_at_once(working_copy(model, train.device, shares=True), first)
    own, first = working_copy(model, train.device, shares=bool(piece)), pieces(first, piece)[0]
    for parameter in own.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    if not (given.loss or given.batch_loss) and lacks_labels(own, first):
        if not is_trained:
            raise InputError(
                "`train` has no labels, and from new weights there is no original whose outputs "
                "could stand in. Give labels or batch_loss=, or call `shrink` on a trained model."
            )
        caller = imitating_caller((aliased if piece else copied)(own), first, trains, kind)
    elif kind != "auto":
        raise InputError("With labels or a loss, shrink.outputs would go unused. Leave it unset.")
    else:
        batch_loss = given.batch_loss and past_own_loss(given.batch_loss, own, first)
        caller = Caller(given.loss and guarded(given.loss), batch_loss)
        caller = fitted_caller(caller, own, pieces(_with_labels(train), piece)[0], trains)
    caller = replace(caller, augments=_augments(caller, caller.outputs.eval_mode(own), first))
    example = caller.inputs(own, upcast(train.first))
    _check_batch_dimension(example, labels_of(train.first))
    count = math.ceil((calibration_examples or 1) / example.batch_size())
    calibration = Calibration(train, count, seed, seconds and time.perf_counter() + seconds)
    caller, loss = _tried_on_more(caller, own, calibration, piece)
    # Each rank has had other batches to judge by.
    caller = replace(caller, outputs=ranks.gathered(caller.outputs)[0])
    _warn_of_idle_heads(own, example)

    evaluator = _evaluator(caller, own, val, given)
    if caller.augments and (given.metric is not None or evaluator.is_accuracy):
        warnings.warn(
            "batch_loss changes the inputs at random, so the metric calls the model without "
            "it. If the inputs need its other steps, give evaluate=.",
            stacklevel=2,
        )
    task = Task(
        train, own, caller, evaluator, calibration, _is_sharded(train, ranks), seconds, loss
    )
    task = replace(task, dtype=_half_dtype(model), piece=piece)
    _warn_of_order(task)
    if trains:
        _check_training(task, ranks)
    if is_trained or task.has_own_metric:
        task, metric = _timed_metric(task, working_copy(model, train.device, False, bool(piece)))
        metric = ranks.gathered(metric)[0]
        if is_trained:
            check_finite(task, metric)
            task = replace(task, original_metric=metric)
        check_evaluate(task, metric)
    if task.has_own_metric:
        may_train = chooses_by_metric or deadline is None
        task = replace(task, higher_is_better=is_higher_better(task, ranks, may_train))
    task.eval_mode(own)
    return task


def _evaluator(caller: Caller, model: nn.Module, val: Loader, given: UserData) -> Evaluator:
    """`val` may have labels where `train` has none, and they are then what is measured."""
    evaluator = Evaluator(val, caller, given.metric, given.evaluate)
    if caller.outputs.has_labels:
        is_plain = not given.functions().keys() - {"optimizer"} and labels_of(val.first) is None
        if is_plain and lacks_labels(model, upcast(val.first)):
            raise InputError("`train` has labels, and `val` has none. Give it some, or evaluate=.")
        return evaluator
    if given.evaluate or (given.metric is None and lacks_labels(model, upcast(val.first))):
        return evaluator
    if given.metric is not None:
        return stored_evaluator(model, val, given, {})
    if caller.outputs.kind != "classes" and not isinstance(val.first, Mapping):
        raise InputError(_NO_CLASSES)
    labelled = fitted_caller(Caller(None, None), model, _with_labels(val), trains=False)
    return Evaluator(val, labelled, None, None)


def _timed_metric(task: Task, model: nn.Module) -> tuple[Task, float]:
    """A cut shortens only the model's own part of an evaluation, so that is timed apart."""
    seconds = 0.0

    def timed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal seconds
        seconds -= time.perf_counter()
        try:
            return forward(*args, **kwargs)
        finally:
            seconds += time.perf_counter()

    started = time.perf_counter()
    with routed(model, timed):
        metric = task.evaluate(model)
    rest = time.perf_counter() - started - seconds
    return replace(task, evaluation_seconds=(seconds, rest)), metric


def working_copy(
    model: nn.Module, device: torch.device, widened: bool = True, shares: bool = False
) -> nn.Module:
    """A copy to run at will: even a forward pass may change weights, as `max_norm` does."""
    widens = widened and _half_dtype(model) is not None

    def shared(matrix: torch.Tensor) -> torch.Tensor:
        return Widened(matrix.to(device)) if widens and matrix.dtype in HALVES else matrix

    own = (aliased(model, shared) if shares else copied(model)).to(device)
    return own.float() if widens else own


def _half_dtype(model: nn.Module) -> torch.dtype | None:
    return next((each.dtype for each in model.parameters() if each.dtype in HALVES), None)


# The model and the loaders


def _check_model(model: nn.Module, trains: bool) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("The model has lazy layers without a size. Run it once on an example.")
    if absent := [name for name, tensor in named_tensors(model).items() if tensor.is_meta]:
        raise InputError(
            f"{absent[0]} is on the meta device, as offloaded weights are, so it has no values. "
            "Load the whole model, without a device_map."
        )
    if trains and not any(each.requires_grad for each in model.parameters()):
        raise InputError(
            "No parameter has requires_grad, so nothing can train. Call model.requires_grad_(), "
            "or give epochs=0."
        )


def _prepare_loaders(
    train: Loader, val: Loader, enough_examples: int | None, seconds: float | None
) -> None:
    now = time.perf_counter()
    if train.is_one_shot:
        train.hold(enough_examples, seconds and now + seconds)
    # It is read at least twice, so a `val` that takes so long could never keep the time limit.
    too_late = seconds and now + 8 * seconds
    if val.is_one_shot:
        val.hold(deadline=too_late, whole=True)
    elif too_late and val.stated_length is None:
        val.counted(too_late)
    # Other integers are tokens or indices, which have no scale. A model may fill in for a NaN.
    check_values(
        {
            f"`{loader.name}`": first
            for loader in (train, val)
            for first in _inputs_of(loader)
            if (first.is_floating_point() or first.dtype == torch.uint8) and is_finite(first)
        }
    )


def _inputs_of(loader: Loader) -> list[torch.Tensor]:
    """One tensor, or none. In a mapping, the boxes may come before the images."""
    tensors = loader.plain_tensors()
    if isinstance(loader.first, Mapping):
        tensors.sort(key=lambda each: -each.ndim)
    return tensors[:1]


def _is_sharded(loader: Loader, ranks: Ranks) -> bool:
    """Whether the ranks get different batches from the same seed, as from a DistributedSampler."""
    if loader.is_sharded and loader.name == "train":
        return True
    fingerprints = set(ranks.gathered(loader.fingerprint)) if ranks.size > 1 else ()
    return len(fingerprints) > 1 or (None in fingerprints and loader.name == "train")


def _check_training(task: Task, ranks: Ranks) -> None:
    counts = set(ranks.gathered(task.batches_per_epoch(ranks.size)))
    if len(counts) > 1 or 0 in counts:
        raise InputError(
            f"Each rank needs as many batches of `train`, and at least one, but they get {counts}."
        )


def _warn_of_order(task: Task) -> None:
    labels = [labels_of(each) for each in task.calibration]
    has_classes = task.outputs.kind == "classes" and all(
        getattr(each, "ndim", 0) == 1 for each in labels
    )
    is_uniform = has_classes and len((own := torch.cat(labels)).unique()) == 1 < len(own) / 64
    if task.is_sorted or is_uniform:
        warnings.warn(
            "`train` is sorted by its labels, in batches that cannot be mixed or in a stream that "
            "is too long for that. The result may favour some of the labels. Shuffle it.",
            stacklevel=3,
        )


# The loss


def _with_labels(train: Loader) -> Batch:
    """The first batch, unless the loss may happen to ignore all of its labels."""
    batches = islice(train.epoch(), DRAWS) if may_be_void(labels_of(train.first)) else ()
    return upcast(next((b for b in batches if not may_be_void(labels_of(b))), train.first))


def _augments(caller: Caller, model: nn.Module, batch: Batch) -> bool:
    drawn = []
    for seed in range(DRAWS if caller.batch_loss else 0):
        with seeded(seed):
            drawn.append(caller.inputs(model, batch).tensors())
    return not all(all(map(torch.equal, drawn[0], each)) for each in drawn[1:])


@torch.no_grad()
def _tried_on_more(
    caller: Caller, model: nn.Module, calibration: Calibration, piece: int | None
) -> tuple[Caller, float]:
    """More batches may fail, or may tell where the classes are. Also gives the usual loss."""
    usual, deadline, outputs = calibration.batches, calibration.deadline, caller.outputs
    # A model for which batches must be split takes long over them.
    if deadline is not None or len(pieces(usual[0], piece)) > 1:
        usual = usual[:: math.ceil(len(usual) / _BATCHES_TRIED_IN_A_HURRY)]
        usual = [pieces(batch, piece)[0] for batch in usual]
    # The default loss goes by the shapes, and a sequence may be as long as there are classes.
    is_by_shape = not (caller.loss or caller.batch_loss or isinstance(usual[0], Mapping))
    is_by_shape &= outputs.has_labels
    trying = replace(caller, outputs=replace(outputs, class_dim=None)) if is_by_shape else caller
    losses, dims = list[float](), set[tuple[int, ...]]()
    for batch in [*usual, *upcast(calibration.train.odd_batches())]:
        with failing_on(batch), seeded(0):
            loss, result = trying.forward(outputs.eval_mode(model), batch)
        losses.append(finite_loss(loss, batch))
        if is_by_shape:
            dims.add(class_dims(outputs.prediction(result), labels_of(batch)))
        if is_past(deadline) and (not dims or min(map(len, dims)) == 1):
            break
    if is_by_shape:
        dim, *others = min(dims, key=len)
        if others:
            raise InputError(
                "The outputs have as many positions as classes, so it is not clear which "
                "dimension holds the classes. Give loss=."
            )
        outputs = replace(outputs, kind="classes", class_dim=dim, shift=0)
    return replace(caller, outputs=outputs), fmean(losses[: len(usual)])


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


@torch.no_grad()
def _warn_of_idle_heads(model: nn.Module, example: Inputs) -> None:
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
        cloned(example.with_batch_size(BATCH)).feed(model.eval())
    if idle:
        warnings.warn(
            f"The first images of `train` give {idle[0]} no region to work on, so FLOPs and "
            "latency leave out its head. Put typical images first, or budget the parameters.",
            stacklevel=2,
        )


# Stored runs


@torch.no_grad()
def stored_evaluator(
    model: nn.Module,
    batches: Loader,
    given: UserData,
    facts: Mapping[str, Any],
    original: Any = None,
) -> Evaluator:
    """`facts` is a card's `outputs`. It tells what gradients showed, which no file has.

    Batches without labels are measured against the `original`.
    """
    given.check()
    if batches.is_one_shot:
        batches.hold()
    outputs, batch = Outputs.from_stored(facts), batches.first
    may_agree = not given.functions() and (labels_of(batch) is None or not outputs.has_labels)
    if may_agree and isinstance(original, nn.Module):
        own = working_copy(original, batches.device)
        if lacks_labels(own, first := upcast(batch)):
            kind = {"classes": "logits", "features": "features"}.get(outputs.kind, "auto")
            return Evaluator(batches, imitating_caller(own, first, False, kind), None, None)
    elif may_agree and (is_bare(batch) or (not outputs.has_labels and labels_of(batch) is None)):
        raise InputError(
            "The batches have no labels, so they measure the agreement with the original. Give "
            "that as model= in Python: the trained module itself."
        )
    if not outputs.has_labels:
        if not (given.functions() or outputs.kind == "classes"):
            raise InputError(_NO_CLASSES)
        outputs, facts = Outputs(), {}
    if facts.get("needs_train_mode") and given.batch_loss:
        outputs = replace(outputs, mode="train")
    caller = Caller(given.loss and guarded(given.loss), given.batch_loss, outputs)
    if given.evaluate is None:
        with as_input_error("The model fails on the first batch", Exception):
            caller = replace(caller, augments=_augments(caller, outputs.eval_mode(model), batch))
            try:
                result = caller.result(caller.metric_mode(model), batch)
            except Exception:
                if not caller.augments:
                    raise
                result = caller.forward(model, batch).outputs  # As a denoiser needs its noise.
        caller = replace(caller, outputs=_by_shapes(outputs, facts, arrays_in(result), batch))
        try:
            _ = caller.loss and caller.forward(outputs.eval_mode(model), batch)
        except Exception:
            caller = replace(caller, loss_takes_prediction=True)
    return Evaluator(batches, caller, given.metric, given.evaluate)


def _by_shapes(
    outputs: Outputs, facts: Mapping[str, Any], arrays: list[torch.Tensor], batch: Batch
) -> Outputs:
    """An exported file may return fewer arrays, and a card of release 0.1 states less."""
    labels = labels_of(batch)
    stated = outputs.index_in(arrays) if "kind" in facts else facts.get("head", len(arrays))
    index = fitting_index(arrays, labels, [stated] if stated < len(arrays) else [])
    if "kind" in facts:
        return outputs if index == stated else replace(outputs, index=index, in_eval_mode=())
    dims: Any = facts.get("class_dims") or (class_dims(arrays[index], labels) if arrays else ())
    if not dims or not torch.is_tensor(labels):
        return replace(outputs, kind="values" if arrays else "none", index=index)
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    is_aligned = torch.is_tensor(tokens) and tokens.shape == labels.shape
    is_causal = is_aligned and bool((labels.eq(IGNORED_LABEL) | (labels == tokens)).all())
    return replace(outputs, kind="classes", index=index, class_dim=dims[-1], shift=int(is_causal))
