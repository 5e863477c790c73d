"""Checks of a result on training data, so that a ruined network is never handed back in silence."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from torch import nn

from cafenet.seeding import derive_seed, seeded
from cafenet.tasks.batch import Batch, labels_of
from cafenet.tasks.task import Task
from supernet.routes import routed
from supernet.tensors import Inputs

_LEAST_BATCHES = 2
_MOST_BATCHES = 16
# Of what the right inputs are worth to the original's loss. A network that gains less ignores them.
_LEAST_USE_OF_INPUTS = 0.05
# Of a network's own loss. One that gains more from its inputs is not compared with the original.
_CLEAR_USE_OF_INPUTS = 0.2


def has_improved(task: Task, start: nn.Module, trained: nn.Module) -> bool:
    """Not on the calibration batches, which flatter a network that was refitted to them."""
    gain = 0.0
    with seeded(0):
        for count, batch in enumerate(_other_batches(task, _MOST_BATCHES), start=1):
            gain += _loss(task, start, [batch]) - _loss(task, trained, [batch])
            if count >= _LEAST_BATCHES and gain > 0:
                break
    return gain >= 0


def has_collapsed(task: Task, original: nn.Module, small: nn.Module) -> bool:
    """Whether `small` does no better on an example's own inputs than on another example's."""
    batches = task.calibration[:_LEAST_BATCHES]
    loss = _loss(task, small, batches)
    gain = _mismatched_loss(task, small, batches) - loss
    if gain > _CLEAR_USE_OF_INPUTS * abs(loss):
        return False
    usual = _loss(task, original, batches)
    usual_gain = _mismatched_loss(task, original, batches) - usual
    has_learnt = usual_gain > _CLEAR_USE_OF_INPUTS * abs(usual)
    # In this form, a loss that is NaN counts as a collapse.
    return has_learnt and not gain >= _LEAST_USE_OF_INPUTS * min(usual_gain, 5 * abs(loss))


def _other_batches(task: Task, count: int) -> Iterator[Batch]:
    return islice(task.training_batches(derive_seed("safeguard"), 1, (0, 1)), count)


def _loss(task: Task, model: nn.Module, batches: Sequence[Batch]) -> float:
    with seeded(0):
        return task.loss_on(task.eval_mode(model), batches)


def _mismatched_loss(task: Task, model: nn.Module, batches: Sequence[Batch]) -> float:
    def with_inputs_rolled(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call, labels = Inputs(args, kwargs), labels_of(kwargs)
        rows = (call.batch_size(),)
        return call.map(
            lambda each: each.roll(1, 0) if each.shape[:1] == rows and each is not labels else each
        ).feed(forward)

    if task.inputs(model, batches[0]).is_listed():
        return _loss(task, model, batches)
    with routed(model, with_inputs_rolled):
        return _loss(task, model, batches)
