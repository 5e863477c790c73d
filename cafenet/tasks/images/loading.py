"""From what `--data` or `data=` names to a training part and a test part."""

import os
import warnings
from typing import Any

import numpy as np
import torch

from cafenet.errors import InputError, as_input_error, did_you_mean
from cafenet.files import user_path
from cafenet.hashing import digest
from cafenet.progress import Progress
from cafenet.recipes.schema import MAX_IMAGE_SIZE, Recipe
from cafenet.tasks.batch import check_values
from cafenet.tasks.images.cifar import download_cifar, read_cifar
from cafenet.tasks.images.folder import read_folder
from cafenet.tasks.images.npz import read_npz
from cafenet.tasks.images.pictures import ResizeTransform
from cafenet.tasks.images.sets import Data
from cafenet.tasks.images.sources import Source, array_source, dataset_source

DataSource = str | os.PathLike[str] | tuple[Any, Any]

NAMES = ("digits", "cifar10", "cifar100")
OWN_SETS = "<data sets>"
_MAX_CLASSES = 1_000_000


def describe_data(source: DataSource) -> str:
    """What a run records. A path is absolute, so that the run continues from any folder."""
    if not isinstance(source, str | os.PathLike):
        return OWN_SETS
    return str(source if source in (*NAMES, OWN_SETS, "") else user_path(source).absolute())


def load_data(
    source: DataSource,
    recipe: Recipe,
    progress: Progress,
    resize: ResizeTransform | None = None,
    usual_size: int | None = None,
) -> Data:
    notes: list[str] = []
    train, test, classes = _read(source, progress, notes)
    if not train.sizes:
        resize = None
    elif resize is None:
        resize = ResizeTransform.choose(
            train.sizes, train.channels, recipe.images, recipe.augment.resized_crop, usual_size
        )
    if test and bool(test.sizes) != bool(train.sizes):
        raise InputError("The training and the test set must both hold pictures, or both floats.")
    train_part = train.part(resize, recipe.images)
    if test:
        test_part = test.part(resize, recipe.images)
    else:
        count = max(1, round(len(train_part) * recipe.images.test_share))
        # The digits keep one test set, so that their results compare across seeds.
        train_part, test_part = train_part.split(count, 0 if source == "digits" else recipe.seed)
    if not len(train_part):
        raise InputError("The data has too few examples to set a test part aside.")
    shape, test_shape = (tuple(part.sample(1)[0].shape[1:]) for part in (train_part, test_part))
    if shape != test_shape:
        raise InputError(f"Training inputs have shape {shape}, but test inputs {test_shape}.")
    if len(shape) == 3 and max(shape[1:]) > MAX_IMAGE_SIZE:
        raise InputError(f"Images of shape {shape} exceed the limit of {MAX_IMAGE_SIZE} pixels.")
    check_values(
        {"the training set": train_part.sample(64)[0], "the test set": test_part.sample(64)[0]}
    )
    if (
        resize
        and {*train.sizes} != {(resize.width, resize.height)}
        and train_part.sample(1)[1].numel() > 1
    ):
        warnings.warn(
            f"The images are resized and cropped to {resize.height}x{resize.width}, but not their "
            "labels. If those hold positions, resize both in your data set.",
            stacklevel=2,
        )
    fingerprint = digest(train.fingerprint, test and test.fingerprint)
    shape = resize.shape if resize else shape
    return Data(train_part, test_part, classes, shape, fingerprint, test is None, notes)


def pixel_statistics(data: Data) -> tuple[list[float], list[float]]:
    """Mean and standard deviation of the training pixels / 255. Floats get 0 and 1."""
    inputs = data.train.sample(max(16, 10**7 // int(np.prod(data.shape))))[0]
    if inputs.dtype != torch.uint8:
        return [0.0] * data.shape[0], [1.0] * data.shape[0]
    pixels = inputs.numpy().reshape(-1, data.shape[0]) / 255
    return pixels.mean(axis=0).round(4).tolist(), pixels.std(axis=0).clip(0.01).round(4).tolist()


def _read(
    source: DataSource, progress: Progress, notes: list[str]
) -> tuple[Source, Source | None, list[str]]:
    if not isinstance(source, str | os.PathLike):
        return _read_pair(source)
    if source == OWN_SETS:
        raise InputError("This run was given data sets in Python. Give the same data again.")
    if source == "digits":
        from sklearn.datasets import load_digits  # It takes half a second to import.

        digits = load_digits()
        pixels = (digits.images * 255 / 16).round().astype(np.uint8)
        return (
            array_source(pixels, digits.target),
            None,
            [str(name) for name in digits.target_names],
        )
    path = download_cifar(str(source)) if source in NAMES else user_path(source)
    if not path.exists():
        raise InputError(
            f"The data {os.fspath(source)!r} is neither a path that exists nor a known name "
            f"({', '.join(NAMES)}). {did_you_mean(path.name, NAMES, cutoff=0.7)}".rstrip()
        )
    if path.is_file():
        if path.suffix.lower() != ".npz":
            raise InputError(f"{path} is no .npz file. Unpack an archive, and give its folder.")
        return read_npz(path, notes)
    with as_input_error(f"Cannot read {path}", OSError):
        return read_cifar(path) or read_folder(path, progress, notes)


def _read_pair(pair: Any) -> tuple[Source, Source, list[str]]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise InputError("data must be a name, a path, or a pair of data sets: (train, test).")
    train, test = dataset_source(pair[0], "training"), dataset_source(pair[1], "test")
    if train.labels is None or test.labels is None:
        return train, test, []
    names, test_names = (list(map(str, getattr(part, "classes", []))) for part in pair)
    if names and test_names and names != test_names:
        raise InputError(
            "The training and the test set list different `classes`, so their labels do not "
            f"mean the same: {sorted(set(names) ^ set(test_names)) or 'the order differs'}."
        )
    count = max(len(names), max(train.labels) + 1)
    if min(*train.labels, *test.labels) < 0 or count > _MAX_CLASSES:
        raise InputError(f"Class labels must be from 0 to {_MAX_CLASSES - 1:,}.")
    if max(test.labels) >= count:
        raise InputError(f"Only the test set has the class {max(test.labels)}.")
    return train, test, names if len(names) == count else [str(label) for label in range(count)]
