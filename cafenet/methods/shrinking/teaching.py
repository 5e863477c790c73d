"""How much the original has to teach, and the defaults of distillation that follow from that."""

import torch

from cafenet.errors import InputError
from cafenet.methods.shrinking.settings import has_batch_norm
from cafenet.recipes.reading import Flat
from cafenet.recipes.schema import ShrinkSettings
from cafenet.tasks.distillation import is_class
from cafenet.tasks.loaders.calls import labels_of
from cafenet.tasks.loaders.head import arrays_in
from cafenet.tasks.loaders.task import LoaderTask
from supernet.network import Supernet

USUAL_DISTILLATION = 0.5
BLOCK_WEIGHT = 100.0

_LEARNT_SHARE = 0.75
_ENOUGH_LABELS = 100


def suited_teaching(
    net: Supernet, task: LoaderTask, asked: ShrinkSettings, has_optimizer: bool
) -> Flat:
    """The blocks' error outweighs the loss by far, which a user's SGD would not survive."""
    if asked.block_weight and not net.found.block_outputs:
        raise InputError(
            "The model has no residual block in an nn.Sequential or nn.ModuleList, so "
            "shrink.block_weight would do nothing. Leave it unset."
        )
    share = USUAL_DISTILLATION * _can_distil(task) if asked.distill is None else asked.distill
    weight = asked.block_weight
    if weight is None:
        is_suited = net.found.block_outputs and not (has_optimizer or has_batch_norm(net))
        weight = BLOCK_WEIGHT * bool(asked.epochs and share and is_suited and has_learnt(task))
    settings: Flat = {"shrink.distill": share, "shrink.block_weight": weight}
    if weight:
        # The original runs without dropout, so with it the student could never match its blocks.
        settings["shrink.epochs_without_dropout"] = asked.epochs
        return settings | {"shrink.feature_weight": 0.0}
    return settings | ({"shrink.distill_on": "behind"} if asked.distill is None else {})


@torch.no_grad()
def has_learnt(task: LoaderTask) -> bool:
    """Whether the original names the class of most labels. Else training may take it further."""
    head, hits = task.caller.head, list[torch.Tensor]()
    for batch in task.sample:
        labels = labels_of(batch)
        if head.class_dim is None or not torch.is_tensor(labels) or labels.is_floating_point():
            return False
        logits = head.of(task.forward(task.caller.at_rest(task.model), batch).outputs)
        is_right = logits.argmax(head.class_dim) == labels
        hits.append(is_right[is_class(labels, logits.shape[head.class_dim])])
        if sum(map(len, hits)) >= _ENOUGH_LABELS:
            break
    return bool(torch.cat(hits).float().mean() >= _LEARNT_SHARE)


@torch.no_grad()
def _can_distil(task: LoaderTask) -> bool:
    """Without labels, nothing tells what the outputs mean or which of them are padding."""
    batch, model = task.sample[0], task.caller.at_rest(task.model)
    has_meaning = torch.is_tensor(labels_of(batch)) and len(task.caller.head.class_dims) < 2
    return has_meaning and bool(arrays_in(task.forward(model, batch).outputs))
