"""How much the original has to teach, and the defaults of distillation that follow from that."""

from contextlib import suppress

import torch

from cafenet.errors import InputError
from cafenet.methods.presets import has_batch_norm
from cafenet.methods.shrinking.arguments import working_copy
from cafenet.recipes.reading import Flat
from cafenet.recipes.schema import ShrinkSettings
from cafenet.seeding import seeded
from cafenet.tasks.calls import labels_of
from cafenet.tasks.distillation import is_class
from cafenet.tasks.head import arrays_in
from cafenet.tasks.task import Task
from supernet.block_outputs import noted_outputs
from supernet.network import Supernet
from supernet.tensors import device_of

USUAL_DISTILLATION = 0.5
BLOCK_WEIGHT = 100.0

# Of the errors that it would make by always naming the commonest class.
_MOST_ERRORS = 1 / 3
_ENOUGH_LABELS = 100


def suited_teaching(net: Supernet, task: Task, asked: ShrinkSettings, has_optimizer: bool) -> Flat:
    """The blocks' error outweighs the loss by far, which a user's SGD would not survive."""
    if asked.block_weight and not net.found.block_outputs:
        raise InputError(
            "The model has no residual block in an nn.Sequential or nn.ModuleList, so "
            "shrink.block_weight would do nothing. Leave it unset."
        )
    share = USUAL_DISTILLATION * _can_distil(task) if asked.distill is None else asked.distill
    weight = asked.block_weight
    if weight is None:
        is_wanted = asked.epochs and share and not (has_optimizer or has_batch_norm(net))
        weight = BLOCK_WEIGHT * bool(
            is_wanted and _blocks_can_learn(net, task) and _has_learnt(task)
        )
    settings: Flat = {"shrink.distill": share, "shrink.block_weight": weight}
    if weight:
        # The original runs without dropout, so with it the student could never match its blocks.
        settings["shrink.epochs_without_dropout"] = asked.epochs
        return settings | {"shrink.feature_weight": 0.0}
    return settings | ({"shrink.distill_on": "behind"} if asked.distill is None else {})


def _blocks_can_learn(net: Supernet, task: Task) -> bool:
    """Not if they are frozen or checkpointed reentrantly, or if their maps may change in size."""
    if net.found.block_outputs and not net.resolution.variables:
        model = working_copy(net.model, device_of(net)).train()
        noting = noted_outputs(model, net.found.block_outputs)
        # The trial of a training step reports what fails here.
        with suppress(Exception), torch.enable_grad(), seeded(0), noting as seen:
            task.forward(model, task.sample[0])
            return any(each.requires_grad for each in seen.values())
    return False


@torch.no_grad()
def _has_learnt(task: Task) -> bool:
    """If the original has not learnt the labels, training may take the student beyond it."""
    head, classes, errors = task.caller.head, list[torch.Tensor](), 0
    for batch in task.sample:
        labels = labels_of(batch)
        if head.class_dim is None or not torch.is_tensor(labels) or labels.is_floating_point():
            return False
        logits = head.of(task.forward(task.caller.eval_mode(task.model), batch).outputs)
        counted = is_class(labels, logits.shape[head.class_dim])
        classes.append(labels[counted].long())
        errors += int((logits.argmax(head.class_dim) != labels)[counted].sum())
        if sum(map(len, classes)) >= _ENOUGH_LABELS:
            break
    counts = torch.cat(classes).bincount(minlength=1)
    return errors < _MOST_ERRORS * int(counts.sum() - counts.max())


@torch.no_grad()
def _can_distil(task: Task) -> bool:
    """Without labels, nothing tells what the outputs mean or which of them are padding."""
    batch, model = task.sample[0], task.caller.eval_mode(task.model)
    has_meaning = torch.is_tensor(labels_of(batch)) and len(task.caller.head.class_dims) < 2
    return has_meaning and bool(arrays_in(task.forward(model, batch).outputs))
