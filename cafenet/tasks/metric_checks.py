"""Find out by trial whether a user's metric measures the model, and which way is better."""

import math
import warnings
from contextlib import suppress
from itertools import cycle, islice
from typing import Any, Protocol, TypeVar

import torch
from torch import nn

from cafenet.errors import InputError
from cafenet.seeding import seeded
from cafenet.tasks.batch import (
    is_finite,
    upcast,
)
from cafenet.tasks.output_inference import (
    not_finite,
    with_prediction,
)
from cafenet.tasks.outputs import arrays_in
from cafenet.tasks.task import Task
from supernet.tensors import copied

_DAMAGES_TRIED = 8
_BATCHES_TO_LEARN = 4
_MOST_LEARNING_STEPS = 100
_LEARNING_RATE = 1e-3
_CLEAR_LEARNING = 3

T = TypeVar("T")


class Ranks(Protocol):
    @property
    def size(self) -> int: ...

    def gathered(self, own: T) -> list[T]: ...


@torch.no_grad()
def check_finite(task: Task, metric: float) -> None:
    if not math.isfinite(metric):
        raise not_finite("The original's metric on `val`", metric, "val", task.val)
    # An argmax would hide it.
    if not (task.evaluator.evaluate or is_finite(first := upcast(task.val.first))):
        result = task.evaluator.caller.result(task.caller.metric_mode(task.model), first)
        if any(each.isnan().any() for each in arrays_in(result)):
            raise not_finite("The original's output on `val`", math.nan, "val", [first])


def is_higher_better(task: Task, ranks: Ranks, may_train: bool) -> bool:
    """The first trial that moves the metric decides. If none does, higher is better."""
    own = task.evaluator.evaluate or task.evaluator.metric
    if (stated := getattr(own, "higher_is_better", None)) is not None:
        return bool(stated)
    trials = [_prefers_right_answers, _falls_with_damage]
    if task.outputs.kind == "values":
        trials.reverse()  # Such labels need not be the right outputs.
    if may_train:
        trials.append(_rises_with_learning)
    found = (trial(task, ranks) for trial in trials)
    return next((each for each in found if each is not None), True)


def _is_above(first: float, second: float) -> bool | None:
    return first > second if first > second or first < second else None


@torch.no_grad()
def _prefers_right_answers(task: Task, ranks: Ranks) -> bool | None:
    """Whether a metric of outputs rates the labels themselves above wrong answers."""
    caller, batch = task.evaluator.caller, upcast(task.val.first)
    outputs = caller.outputs
    if task.evaluator.evaluate or (labels := outputs.labels(batch)) is None:
        return None
    good = bad = math.nan
    # It may fail on so few examples, or on labels that are nothing like the outputs.
    with suppress(Exception), seeded(0), warnings.catch_warnings(action="ignore"):
        result = caller.result(caller.metric_mode(task.model), batch)
        real = outputs.prediction(result)
        if outputs.class_dim is None:
            right = labels.reshape(real.shape).to(real.dtype)
            right = 8 * right - 4 if outputs.kind == "binary" else right
            answers = [right, -right - 1]
        else:
            classes, own = real.shape[outputs.class_dim], labels.unsqueeze(outputs.class_dim)
            answers = [
                torch.zeros_like(real).scatter(outputs.class_dim, each % classes, 8.0)
                for each in (own, own + 1)
            ]
            if real.min() >= 0:
                answers = [each.softmax(outputs.class_dim) for each in answers]
        good, bad = (
            float(task.evaluator.of([(with_prediction(result, real, each), batch)]))
            for each in answers
        )
    return ranks.gathered(_is_above(good, bad))[0]


def _falls_with_damage(task: Task, ranks: Ranks) -> bool | None:
    """Several are tried, since a model that always says yes still has a perfect recall."""
    if (original := task.original_metric) is None:
        return None
    for seed in range(_DAMAGES_TRIED):
        wreck, value = task.damaged(seed), math.nan
        if ranks.gathered(wreck is None)[0]:
            return None
        with suppress(InputError):  # A detector that finds nothing may have no mAP.
            value = task.evaluate(task.model if wreck is None else wreck)
        if (value := ranks.gathered(value)[0]) != original:
            return _is_above(original, value)
    if original:
        raise _unmoved(task, original, "with shuffled weights")
    return None


def _rises_with_learning(task: Task, ranks: Ranks) -> bool | None:
    """Weights that have little to lose learn a few batches of `val` by heart, in a copy."""
    model, batches = copied(task.model), upcast(list(islice(task.val, _BATCHES_TO_LEARN)))
    before = after = math.nan
    unlearns = False
    # The batches of `val` need not suit the loss.
    with suppress(Exception), seeded(0), torch.enable_grad():
        before, losses = task.metric_on(model.eval(), batches), []
        # An `evaluate` that reads a set of its own would not gain from that, but it can lose.
        unlearns = before == task.original_metric and len(batches) == _BATCHES_TO_LEARN
        optimizer = torch.optim.Adam(model.parameters(), _LEARNING_RATE, maximize=unlearns)
        for batch in islice(cycle(batches), _MOST_LEARNING_STEPS):
            (loss := task.forward(model.train(), batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            # Of the same batch, before the first step and now.
            first, now = losses[(len(losses) - 1) % len(batches)], losses[-1]
            if 0 < _CLEAR_LEARNING * min(first, now) < max(first, now):
                break
        task.recalibrate(model, batches)
        after = task.metric_on(model.eval(), batches)
    before, after, unlearns = ranks.gathered((before, after, unlearns))[0]
    # A function of such outputs has also rated right and wrong answers alike.
    is_shown = task.outputs.kind != "values" and not task.evaluator.evaluate
    if before == after != 0 and is_shown and task.original_metric is None:
        raise _unmoved(task, before, "that has learnt the answers")
    return _is_above(before, after) if unlearns else _is_above(after, before)


class _Unusable(nn.Linear):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def check_evaluate(task: Task, original: float) -> None:
    """Damage shows this too, but only if the model has learnt something."""
    if task.evaluator.evaluate:
        value = None
        with suppress(InputError), seeded(0):
            value = task.evaluate(_Unusable(1, 1, device=task.train.device))
        if value == original:
            raise _unmoved(task, original, "that cannot be called")


def _unmoved(task: Task, value: float, how: str) -> InputError:
    what = "evaluate(model, batches)" if task.evaluator.evaluate else "metric(outputs, labels)"
    return InputError(
        f"{what} gives {value:.4g} for the original, and also for a model {how}. It must measure "
        "what it is given, and not a model from an enclosing scope."
    )
