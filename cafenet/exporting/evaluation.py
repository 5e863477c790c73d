"""Measure a run's network or an exported file, on images that we read or on the user's batches."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from cafenet.engine.hardware import Hardware
from cafenet.errors import InputError
from cafenet.exporting.export import Exportable
from cafenet.exporting.formats import Runner, open_export
from cafenet.exporting.image_accuracy import accuracy_on_images
from cafenet.runs.card import ModelCard
from cafenet.runs.folder import RunFolder
from cafenet.tasks.data_file import UserData, is_data_file, read_data_file
from cafenet.tasks.dry_run import stored_evaluator
from cafenet.tasks.loader import Loader
from cafenet.zoo.network_files import resizing_for
from cafenet.zoo.sources import ModelSource
from supernet.tensors import Inputs


class Score(NamedTuple):
    value: float
    name: str
    is_accuracy: bool
    measured_on: str


def measure(target: Path, given: UserData, model: ModelSource | None, network: str) -> Score:
    """`given.val` is the batches, or names the data. Without it, a run's own data is read."""
    data = given.val
    if target.is_file():
        if network != "searched":
            raise InputError(f"{target} holds one network, so {network!r} would go unused.")
        (runner, card), device = open_export(target, model), torch.device("cpu")
    else:
        folder, device = RunFolder(target), Hardware.choose().device
        finished = Exportable.read(folder, network, model)
        runner, card = finished.network.to(device), finished.card
        if data is None:
            data = folder.images().get("data")
    if data is None:
        raise InputError(
            f"{target} does not know where its data is. Give --data, or the batches in Python."
        )
    if not isinstance(data, str | os.PathLike):
        return score_on_batches(runner, card, given, device)
    if is_data_file(data):
        own = read_data_file(os.fspath(data))
        return score_on_batches(runner, card, replace(own.tested(), **given.functions()), device)
    if unused := given.functions():
        raise InputError(
            f"Images that CafeNet reads give an accuracy, so `{min(unused)}` would go unused. "
            "Give your own batches."
        )
    value, count = accuracy_on_images(_AtItsSize(runner, card), card.as_json(), data, device)
    return Score(value, "accuracy", True, f"{count} images")


class _AtItsSize(nn.Module):
    """A module around any runner. It takes images of the original's size too."""

    def __init__(self, runner: Runner, card: ModelCard) -> None:
        super().__init__()
        self.runner, self._card = runner, card

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if resizing := resizing_for(Inputs(args, kwargs), self._card):
            return resizing(self.runner, *args, **kwargs)
        return self.runner(*args, **kwargs)


def score_on_batches(
    runner: Runner, card: ModelCard, given: UserData, device: torch.device
) -> Score:
    given.check()
    is_module = isinstance(runner, nn.Module)
    # The user's own functions may call other methods of their own class.
    is_as_it_was = is_module and not card.input.resized_from
    model: Any = runner if is_as_it_was else _AtItsSize(runner, card)
    batches = Loader(given.val, "data", device)
    with batches.borrowed():
        evaluator = stored_evaluator(model, batches, given, card.outputs or {})
        needs_its_loss = evaluator.is_default and evaluator.name != "accuracy"
        has_loss = is_module or given.loss or given.batch_loss
        if needs_its_loss and (card.signature or {}).get("kwargs") and not has_loss:
            raise InputError(
                "The file takes no labels, so it returns no loss. Give metric=, loss= or evaluate=."
            )
        _warn_of_omitted(card.own_functions, given, needs_its_loss)
        is_accuracy = evaluator.is_default and not needs_its_loss
        return Score(evaluator(model), evaluator.name, is_accuracy, f"{len(batches)} batches")


def _warn_of_omitted(own: list[str], given: UserData, is_a_loss: bool) -> None:
    omitted = {
        "metric": bool({"metric", "evaluate"} & set(own)) and given.metric is None,
        "loss": "loss" in own and is_a_loss and not (given.loss or given.batch_loss),
        # It may prepare the inputs, on which any metric depends.
        "batch_loss": "batch_loss" in own and not (given.loss or given.batch_loss),
    }
    if given.evaluate is None and (names := [name for name in omitted if omitted[name]]):
        warnings.warn(
            f"The model was shrunk with a {' and a '.join(names)} of your own. Give the same here, "
            "or this figure may not be comparable.",
            stacklevel=5,
        )
