"""Settings that cannot work on the data as it is, and a summary of that data."""

import warnings

import torch

from cafenet.errors import InputError
from cafenet.recipes.schema import ImageSettings, Recipe
from cafenet.tasks.batch import value_range
from cafenet.tasks.images.sets import Data, Split

_LARGEST_STD = 2
_NAMED_CLASSES = 10


def check_settings(recipe: Recipe, data: Data) -> None:
    augment, images = recipe.augment, recipe.images
    moving = [f"augment.{key}" for key in ("crop", "flip", "resized_crop") if getattr(augment, key)]
    labels = data.train.sample(1)[1]
    if not data.split_by_us and images.test_share != ImageSettings().test_share:
        warnings.warn("The data has a test set, so images.test_share goes unused.", stacklevel=2)
    if not data.has_pixels:
        if images.channels not in (None, data.shape[0]):
            warnings.warn(
                "Float inputs pass as they are, so images.channels goes unused.", stacklevel=2
            )
        if unused := [*moving, *["augment.cutout"] * bool(augment.cutout)]:
            warnings.warn(
                f"Float inputs pass as they are, so {', '.join(unused)} goes unused. Give uint8 "
                "pixels, or augment in your data set.",
                stacklevel=2,
            )
        return
    if moving and labels[0].numel() > 1:
        problem = f"{moving[0]} moves the images, but not their labels."
        if labels.ndim > 2:
            raise InputError(f"{problem} Turn it off, and move both in your data set.")
        warnings.warn(f"{problem} Turn it off if they hold positions.", stacklevel=2)
    if max(map(abs, images.mean or [0])) > 1 or max(images.std or [0]) > _LARGEST_STD:
        raise InputError(
            f"images.mean and images.std are of pixels / 255, but are {images.mean} and "
            f"{images.std}. Divide them by 255."
        )


def summary(data: Data) -> str:
    """The splits, the classes and their counts, the shape, the values, and what was left out."""
    origin = ", set aside from the same data" if data.split_by_us else ""
    lines = [
        f"Read {len(data.train):,} training examples and {len(data.test):,} test examples{origin}, "
        f"of shape {'x'.join(map(str, data.shape))}; {value_range(data.train.sample(64)[0])}."
    ]
    if count := len(data.classes):
        counts = zip(
            data.classes, _counts(data.train, count), _counts(data.test, count), strict=True
        )
        named = [f"{name} {train:,}+{test:,}" for name, train, test in counts]
        more = ", ..." if count > _NAMED_CLASSES else "."
        lines.append(f"{count:,} classes: {', '.join(named[:_NAMED_CLASSES])}{more}")
    return "\n".join([*lines, *data.notes])


def _counts(split: Split, classes: int) -> list[int]:
    return torch.bincount(split.strata, minlength=classes).tolist()
