"""The result of `shrink`, with its export."""

import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from cafenet.errors import InputError
from cafenet.exporting.export import Export, Exportable, export_network
from cafenet.exporting.named_result import complete
from cafenet.files import user_path
from cafenet.methods.shrinking.named import Named
from cafenet.methods.shrinking.result import ShrinkResult
from cafenet.methods.shrinking.shrinker import Shrinker
from cafenet.methods.shrinking.storing import card_of
from cafenet.runs.card import ModelCard
from cafenet.runs.examples import example_calls
from cafenet.zoo.network_files import narrowed_card
from supernet.tensors import Inputs


class ExportableResult(ShrinkResult):
    def __init__(
        self,
        stored: dict[str, Any],
        networks: Mapping[str, nn.Module],
        cards: Mapping[str, ModelCard],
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
        card, original = self._cards[network], self.original.model
        exportable = Exportable(self.networks[network], card, self._calls, original)
        return export_network(exportable, user_path(path), example)


def exportable(result: ShrinkResult, shrinker: Shrinker, named: Named | None) -> ExportableResult:
    """A run folder gets the same examples and cards, so that it can be exported later."""
    task, writer, example = shrinker.descent.task, shrinker.writer, shrinker.example
    calls = example_calls(example, (task.inputs(task.model, each) for each in task.calibration))
    if writer:
        writer.save_examples(calls)
    caller = task.caller
    own = {
        "metric": task.has_own_metric,
        "loss": caller.loss,
        "batch_loss": caller.batch_loss,
    }
    card = ModelCard(
        **card_of(shrinker.original, example) | (named.card if named else {}),
        outputs=task.facts(),
        own_functions=[name for name in own if own[name]],
    )
    cards = {
        role: narrowed_card(card, shrinker.descent.net, result.stored[role]["widths"], example)
        for role in result.networks
    }
    stored = complete(named, result.networks, cards, writer) if named and writer else result.stored
    return ExportableResult(stored, result.networks, cards, calls)
