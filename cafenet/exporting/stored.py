"""A finished network, with all that its export and its evaluation need to know."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from cafenet.exporting.examples import load_examples
from cafenet.runs.folder import EXAMPLES, RunFolder
from cafenet.tasks.task import Task
from cafenet.zoo.network_files import example_input, load_network
from cafenet.zoo.sources import ModelSource
from supernet.tensors import Inputs

Card = dict[str, Any]


@dataclass(frozen=True)
class Finished:
    network: nn.Module
    card: Card
    calls: list[Inputs]
    """As the original was called. Empty where none could be stored."""
    original: ModelSource | None
    """What `load` needs besides a file."""


def finished_in(folder: RunFolder, name: str, model: ModelSource | None) -> Finished:
    network, card = load_network(folder.finished_network(name), model)
    if (folder.path / EXAMPLES).exists():
        calls, facts = load_examples(folder.path / EXAMPLES)
        return Finished(network, card | facts, calls, model)
    is_known = card.get("takes_one_float_tensor", True)
    return Finished(network, card, [Inputs.of(example_input(card, 3))] if is_known else [], model)


def task_facts(task: Task) -> Card:
    """What `shrink` found out about the outputs, so that an evaluation reads them alike."""
    caller = task.caller
    return {
        "task": {
            "head": caller.head.index,
            "class_dims": list(caller.head.class_dims),
            "needs_train_mode": caller.needs_train_mode,
            "has_own_metric": not task.evaluator.is_default,
            "has_own_loss": caller.loss is not None,
            "has_batch_loss": caller.batch_loss is not None,
        }
    }
