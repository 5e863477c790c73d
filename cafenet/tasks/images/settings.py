"""Read images by the settings, and fit the settings to them. Bad input of both is refused here."""

import warnings

import torch

from cafenet.errors import InputError
from cafenet.progress import Progress
from cafenet.recipes.reading import Flat, validate
from cafenet.recipes.schema import TRAINING_SECTIONS, ImageSettings, Recipe, keys_of
from cafenet.tasks.batch import value_range
from cafenet.tasks.images.loading import DataSource, load_data, pixel_statistics
from cafenet.tasks.images.sets import Data, Split
from cafenet.zoo.names import parse_name
from cafenet.zoo.sources import is_from_hub
from cafenet.zoo.weights import hub_normalisation

KEYS_OF_THE_SIZE = {"augment.crop", "search.batch_size", "images.mean", "images.std"}
"""Settings whose defaults follow the side of the images."""

_LEAST_EXAMPLES = 8
_SMALL_IMAGE = 64
_LEAST_STEPS_PER_EPOCH = 8
_LARGEST_STD = 2
_NAMED_CLASSES = 10


def read_images(
    settings: Flat,
    command: str,
    source: DataSource | None,
    progress: Progress,
    expected: str | None = None,
) -> tuple[Flat, Data]:
    """With the defaults that follow from them under the `settings`.

    `expected` is the fingerprint of the data that the settings' statistics are from.
    """
    if is_from_hub(validate(settings, command).model):
        settings = {"images.channels": 3} | settings
    recipe = validate(settings, command)
    source, zoo = recipe.data if source is None else source, parse_name(recipe.model)
    data = load_data(source, recipe, progress, usual_size=zoo.usual_resolution if zoo else None)
    if len(data.train) < _LEAST_EXAMPLES:
        raise InputError(f"A run needs {_LEAST_EXAMPLES} training examples, not {len(data.train)}.")
    if len(data.classes) == 1:
        raise InputError(
            f"The data has only the class {data.classes[0]!r}, and needs at least two."
        )

    defaults = _defaults(data)
    settings = {key: defaults[key] for key in keys_of(command) if key in defaults} | settings
    recipe = validate(settings, command)
    if is_from_hub(recipe.model) and data.has_pixels and not recipe.images.channels:
        # Only the data could tell that the default model is a hub's, which takes RGB.
        settings["images.channels"] = 3
        recipe = validate(settings, command)
        data = data if data.shape[0] == 3 else load_data(source, recipe, progress)
    mean, std = pixel_statistics(data)
    if data.has_pixels and recipe.weights and is_from_hub(recipe.model) and data.shape[0] == 3:
        mean, std = hub_normalisation(recipe.model) or (mean, std)
    for key, measured in (("images.mean", mean), ("images.std", std)):
        if expected not in (None, data.fingerprint):
            settings[key] = measured  # So that the refusal names the data, and not these.
        if len(settings.setdefault(key, measured)) != data.shape[0]:
            raise InputError(f"{key} needs {data.shape[0]} values, one for each channel.")
        if not data.has_pixels and settings[key] != measured:
            raise InputError(f"Float inputs pass as they are, so {key} would go unused.")
    if not data.has_pixels and (side := recipe.images.size) and data.shape[-2:] != (side, side):
        raise InputError(
            f"Float inputs pass as they are, so those of shape {data.shape} cannot take "
            f"images.size={side}."
        )
    _check_settings(validate(settings, command), data)
    progress.say(summary(data))
    return settings, data


def _defaults(data: Data) -> Flat:
    side = min(data.shape[-2:], default=1)
    batch_size = min(128, max(8, len(data.train) // _LEAST_STEPS_PER_EPOCH))
    defaults: Flat = {f"{section}.batch_size": batch_size for section in TRAINING_SECTIONS}
    defaults |= {"shrink.batch_size": min(64, batch_size), "augment.crop": side // 8}
    if not (data.classes and data.has_pixels):
        # Masks, boxes and keypoints would not move with their image, and floats pass as they are.
        defaults |= {"augment.crop": 0, "augment.flip": False}
    if side > _SMALL_IMAGE:
        defaults |= {"model": "torchvision:resnet18", "search.batch_size": 64}
    return defaults


def _check_settings(recipe: Recipe, data: Data) -> None:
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
