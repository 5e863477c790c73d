"""Checks of a result on training data, so that a ruined network is never handed back in silence."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from cafenet.tasks.batch import Batch, labels_of
from cafenet.tasks.loader import is_past
from cafenet.tasks.task import LEAST_CHECKED, MOST_CHECKED, Task
from supernet.routes import routed
from supernet.tensors import Inputs

# Of the loss. Where time allows only a few batches, a smaller rise may be their noise.
_CLEAR_HARM = 0.1
# Of what the right inputs are worth to the original's loss. A network that gains less ignores them.
_LEAST_USE_OF_INPUTS = 0.05
# Of a network's own loss. One that gains more from its inputs is not compared with the original.
_CLEAR_USE_OF_INPUTS = 0.2
CHECKING_PASSES = 4 * LEAST_CHECKED
"""The least that both checks take."""


def pass_seconds(task: Task) -> float:
    """Of the original over one batch."""
    started = time.perf_counter()
    task.eval_loss(task.model, task.calibration[:1])
    return time.perf_counter() - started


def has_improved(task: Task, start: nn.Module, trained: nn.Module) -> bool:
    """It stops as soon as the batches so far show a gain, or when its time is up."""
    batches, deadline = task.check_batches, task.look_deadline()
    before = after = doubt = 0.0
    for count, batch in enumerate(batches, start=1):
        # A batch that no label counts in, or that holds a NaN, tells nothing.
        if math.isnan(loss := task.eval_loss(start, [batch])):
            continue
        before, after = before + loss, after + task.eval_loss(trained, [batch])
        doubt = _CLEAR_HARM * abs(before) * (1 - count / MOST_CHECKED) if deadline else 0
        if count >= LEAST_CHECKED and (after < before or is_past(deadline)):
            break
    return after <= before + doubt


def has_collapsed(task: Task, original: nn.Module, small: nn.Module) -> bool:
    """Whether `small` does no better on an example's own inputs than on another example's."""
    batches = task.calibration[:LEAST_CHECKED]
    loss = task.eval_loss(small, batches)
    gain = _mismatched_loss(task, small, batches) - loss
    if gain > _CLEAR_USE_OF_INPUTS * abs(loss):
        return False
    usual = task.eval_loss(original, batches)
    usual_gain = _mismatched_loss(task, original, batches) - usual
    has_learnt = usual_gain > _CLEAR_USE_OF_INPUTS * abs(usual)
    # In this form, a loss that is NaN counts as a collapse.
    return has_learnt and not gain >= _LEAST_USE_OF_INPUTS * min(usual_gain, 5 * abs(loss))


def _mismatched_loss(task: Task, model: nn.Module, batches: Sequence[Batch]) -> float:
    generator = torch.Generator().manual_seed(0)

    def with_inputs_swapped(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Anew in each call, or the two views of a contrastive loss would still match."""
        call, labels = Inputs(args, kwargs), labels_of(kwargs)
        order = torch.randperm(call.batch_size(), generator=generator)
        others = order.roll(1)[order.argsort()]
        return call.map(
            lambda t: t[others] if t.shape[:1] == others.shape and t is not labels else t
        ).feed(forward)

    if task.inputs(model, batches[0]).is_listed():
        return task.eval_loss(model, batches)
    with routed(model, with_inputs_swapped):
        return task.eval_loss(model, batches)
