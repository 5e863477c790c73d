"""The result of `shrink`, with its export."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from cafenet.errors import InputError
from cafenet.exporting.examples import few_calls, given_example, save_examples
from cafenet.exporting.exporting import Export, export_network
from cafenet.exporting.named_result import complete
from cafenet.exporting.stored import Card, Finished, task_facts
from cafenet.files import user_path
from cafenet.methods.results import card_for
from cafenet.methods.shrinking.named import Named
from cafenet.methods.shrinking.result import ShrinkResult
from cafenet.methods.shrinking.shrinker import Shrinker
from cafenet.methods.shrinking.storing import card_of
from cafenet.runs.folder import EXAMPLES
from supernet.tensors import Inputs


class ExportableResult(ShrinkResult):
    def __init__(
        self,
        stored: dict[str, Any],
        networks: Mapping[str, nn.Module],
        cards: Mapping[str, Card],
        calls: list[Inputs],
    ) -> None:
        super().__init__(stored, networks)
        self._cards, self._calls = cards, calls

    def export(
        self, path: str | os.PathLike[str], *, network: str = "searched", example: Any = None
    ) -> Export:
        """Write the small model to a file, and check that file against PyTorch.

        Args:
            path: Its ending chooses the format: .onnx, .pt2 or .safetensors.
            network: "searched" for the small model, or "uniform" for the baseline.
            example: Inputs to trace in place of those of `train`: a tensor, a tuple of arguments
                or a dict of keyword arguments.
        """
        if network == "base" or network not in self.networks:
            raise InputError(
                f'The result has no network {network!r}. It has "searched", and "uniform" '
                "after baseline=True."
            )
        calls = self._calls if example is None else given_example(example)
        finished = Finished(
            self.networks[network], self._cards[network], calls, self.original.model
        )
        return export_network(finished, user_path(path))


def exportable(result: ShrinkResult, shrinker: Shrinker, named: Named | None) -> ExportableResult:
    """A run folder gets the same examples and cards, so that it can be exported later."""
    task, writer, example = shrinker.descent.task, shrinker.writer, shrinker.example
    others = (task.caller.inputs(task.model, batch) for batch in task.sample)
    calls, facts = few_calls(example, others), task_facts(task)
    if writer and not writer.has(EXAMPLES):
        writer.ranks.from_leader(partial(save_examples, writer.path / EXAMPLES, calls, facts))
    card = card_of(shrinker.original, example) | facts | (named.card if named else {})
    cards = {
        role: card_for(card, shrinker.descent.net, result.stored[role]["widths"], example)
        for role in result.networks
    }
    stored = complete(named, result.networks, cards, writer) if named and writer else result.stored
    return ExportableResult(stored, result.networks, cards, calls)
