"""Measure a run's network or an exported file, on images that we read or on the user's batches."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from cafenet.engine.hardware import Hardware
from cafenet.errors import InputError
from cafenet.exporting.export import Exportable
from cafenet.exporting.formats import Runner, open_export
from cafenet.progress import Progress
from cafenet.recipes.reading import validate
from cafenet.runs.card import ModelCard
from cafenet.runs.folder import RunFolder
from cafenet.runs.tensor_files import checksum
from cafenet.tasks.data_file import UserData, is_data_file, read_data_file
from cafenet.tasks.dry_run import stored_evaluator
from cafenet.tasks.images.batches import Batcher
from cafenet.tasks.images.loaders import PlainBatches
from cafenet.tasks.images.loading import DataSource, load_data
from cafenet.tasks.images.pictures import ResizeTransform
from cafenet.tasks.images.sets import Batch, Data
from cafenet.tasks.loader import Loader
from cafenet.zoo.network_files import resizing_for
from cafenet.zoo.sources import ModelSource
from supernet.tensors import Inputs

_IMAGES_IN_A_BATCH = 128
# A folder's images come class by class, so a sample of them takes many small batches.
_IMAGES_IN_A_SAMPLE = 4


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
        stored = Exportable.read(folder, network, model)
        runner, card = stored.network.to(device), stored.card
        if isinstance(model, nn.Module) and (card.outputs or {}).get("has_labels") is False:
            # Any module of its class loads the network, but only the original has its targets.
            is_original = checksum(model.state_dict()) == folder.manifest()["identity"]["weights"]
            model = model if is_original else None
        if data is None:
            data = folder.images().get("data")
    if data is None:
        raise InputError(
            f"{target} does not know where its data is. Give --data, or the batches in Python."
        )
    if not isinstance(data, str | os.PathLike):
        return score_on_batches(runner, card, given, device, model)
    if is_data_file(data):
        own = replace(read_data_file(os.fspath(data)).tested(), **given.functions())
        return score_on_batches(runner, card, own, device, model)
    images = images_of(card, data, device)[1]
    score = score_on_batches(runner, card, replace(given, val=images), device)
    return score._replace(measured_on=f"{sum(len(part.split) for part in images.parts)} images")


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
    runner: Runner, card: ModelCard, given: UserData, device: torch.device, original: Any = None
) -> Score:
    if isinstance(given.val, _Relabelled) and not given.functions():
        # Whatever the run's own loss made of the outputs, images in classes give an accuracy.
        is_known = (card.outputs or {}).get("kind") == "classes"
        card = card.model_copy(
            update={"outputs": card.outputs if is_known else None, "own_functions": []}
        )
    is_module = isinstance(runner, nn.Module)
    # The user's own functions may call other methods of their own class.
    is_as_it_was = is_module and not card.input.resized_from
    model: Any = runner if is_as_it_was else _AtItsSize(runner, card)
    batches = Loader(given.val, "data", device)
    with batches.borrowed():
        evaluator = stored_evaluator(model, batches, given, card.outputs or {}, original)
        is_no_loss = evaluator.is_accuracy or evaluator.is_agreement
        needs_its_loss = evaluator.is_default and not is_no_loss
        has_loss = is_module or given.loss or given.batch_loss
        if needs_its_loss and (card.signature or {}).get("kwargs") and not has_loss:
            raise InputError(
                "The file takes no labels, so it returns no loss. Give metric=, loss= or evaluate=."
            )
        _warn_of_omitted(card.own_functions, given, needs_its_loss)
        value = evaluator(model)
        return Score(value, evaluator.name, evaluator.is_accuracy, f"{len(batches)} batches")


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


@dataclass(frozen=True)
class _Relabelled:
    """Batches of images, with the network's own index for each class."""

    parts: list[PlainBatches]
    indices: torch.Tensor

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __iter__(self) -> Iterator[Batch]:
        return ((inputs, self.indices[labels]) for part in self.parts for inputs, labels in part)


def images_of(
    card: ModelCard, source: DataSource, device: torch.device
) -> tuple[PlainBatches, _Relabelled]:
    """The training images and the test images, read as in the run.

    Other data than the run's, with no test part, is tested whole.
    """
    if not (stored := card.data):
        raise InputError(
            "This network was made on your own batches, whose preprocessing only you know. Give "
            "such batches in Python, or as --data file.py:function."
        )
    shape, resize = tuple(card.input.resized_from or card.input.shape), None
    if len(shape) == 3:
        resize = ResizeTransform.of(shape, stored.resized_crop, stored.interpolation)
    recipe = validate({"seed": stored.seed, "images.test_share": stored.test_share})
    data = load_data(source, recipe, Progress(), resize)
    if data.shape != shape:
        raise InputError(
            f"The network takes inputs of shape {shape}, and the data has {data.shape}."
        )
    if data.has_pixels and not stored.has_pixels:
        raise InputError("The network was trained on float tensors, whose preprocessing is yours.")
    if stored.has_pixels and not data.has_pixels:
        raise InputError(
            "The network was trained on pixels, and floats do not say how they were scaled. "
            "Give the images as uint8."
        )
    is_foreign = data.split_by_us and data.fingerprint != stored.fingerprint
    if is_foreign:
        Progress().say(
            "This is not the run's data, so all of it is scored, seen in training or not."
        )
    batcher = Batcher(card.input.mean or [], card.input.std or [], device)
    splits = [data.train, data.test] if is_foreign else [data.test]
    parts = [PlainBatches(split, batcher, _IMAGES_IN_A_BATCH) for split in splits]
    train = PlainBatches(data.train, batcher, _IMAGES_IN_A_SAMPLE)
    return train, _Relabelled(parts, _class_indices(data, card.classes).to(device))


def _class_indices(data: Data, known: list[str]) -> torch.Tensor:
    """By name, so that data with only some of the classes keeps the network's labels."""
    if not known:
        raise InputError("This network was not trained on classes, so it has no accuracy.")
    if set(data.classes) <= set(known):
        return torch.tensor([known.index(name) for name in data.classes])
    if all(name.isdecimal() and int(name) < len(known) for name in data.classes):
        return torch.tensor([int(name) for name in data.classes])
    stranger = next(name for name in data.classes if name not in known)
    raise InputError(f"The data has the class {stranger!r}, which the network was not trained on.")
