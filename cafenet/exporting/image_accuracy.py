"""The accuracy of a stored network on images that CafeNet reads and preprocesses."""

from typing import Any

import torch

from cafenet.errors import InputError
from cafenet.exporting.formats import Runner
from cafenet.progress import Progress
from cafenet.recipes.reading import validate
from cafenet.tasks.images.batches import Batcher
from cafenet.tasks.images.loading import DataSource, load_data
from cafenet.tasks.images.pictures import ResizeTransform
from cafenet.tasks.images.sets import Data
from cafenet.tasks.objective import accuracy, mean_over

_BATCH_SIZE = 128


def accuracy_on_images(
    runner: Runner, card: dict[str, Any], source: DataSource, device: torch.device
) -> tuple[float, int]:
    """The accuracy in percent, and the number of images.

    These are the test images. Other data than the run's, with no test part, is used whole.
    """
    if "data" not in card:
        raise InputError(
            "This network was shrunk on your own batches, whose preprocessing only you know. Give "
            "such batches in Python, or as --data file.py:function."
        )
    stored, shape = card["data"], tuple(card["input"].get("resized_from", card["input"]["shape"]))
    interpolation = stored.get("interpolation", "bilinear")
    recipe = validate({"seed": stored["seed"], "images.test_share": stored["test_share"]})
    resize = (
        ResizeTransform.of(shape, stored["resized_crop"], interpolation)
        if len(shape) == 3
        else None
    )
    data = load_data(source, recipe, Progress(), resize)
    if data.shape != shape:
        raise InputError(
            f"The network takes inputs of shape {shape}, and the data has {data.shape}."
        )
    if data.has_pixels and not stored["has_pixels"]:
        raise InputError("The network was trained on float tensors, whose preprocessing is yours.")
    if stored["has_pixels"] and not data.has_pixels:
        raise InputError(
            "The network was trained on pixels, and floats do not say how they were scaled. "
            "Give the images as uint8."
        )
    is_foreign = data.split_by_us and data.fingerprint != stored["fingerprint"]
    if is_foreign:
        Progress().say(
            "This is not the run's data, so all of it is scored, seen in training or not."
        )
    parts = [data.train, data.test] if is_foreign else [data.test]
    batcher = Batcher(card["input"]["mean"] or [], card["input"]["std"] or [], device)
    relabel = _class_indices(data, card["classes"]).to(device)
    batches = (
        (inputs, relabel[labels])
        for part in parts
        for inputs, labels in batcher.plain(part, _BATCH_SIZE)
    )
    return mean_over(runner, batches, accuracy), sum(map(len, parts))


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
