"""From the model and the data that `cafenet shrink` names to the arguments of `shrink`."""

import time
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cafenet.engine.hardware import Runtime
from cafenet.engine.writer import Tensors
from cafenet.errors import InputError
from cafenet.methods.request import Request
from cafenet.methods.shrinking.arguments import Arguments
from cafenet.methods.shrinking.begun import Begun, settings_as_begun
from cafenet.progress import Progress
from cafenet.recipes.reading import Flat, flatten, validate_as
from cafenet.recipes.schema import Recipe, ShrinkRecipe
from cafenet.runs.folder import IMAGE_SECTIONS, RunFolder, default_out
from cafenet.tasks.data_file import UserData, is_data_file, read_data_file
from cafenet.tasks.images.linear_probe import fit_on_features
from cafenet.tasks.images.loaders import PlainBatches, TrainingBatches
from cafenet.tasks.images.preparing import recipe_and_data, starting_model
from cafenet.tasks.images.sets import Data, Split
from cafenet.tasks.images.task import ImageTasks
from cafenet.tasks.loader import Loader
from cafenet.tasks.objective import Objective
from cafenet.zoo.classifier import fit_classifier
from cafenet.zoo.sources import describe, is_from_hub, is_users_code
from cafenet.zoo.trained import (
    RunNetwork,
    network_of_run,
    sized_by_weights,
    warn_if_untrained,
    weights_to_load,
)
from cafenet.zoo.weights import PRETRAINED, hub_resizing

_USUAL_BATCH_SIZE = 64
_PROBED_IMAGES = 5_000
_PROBED_IMAGES_PER_CLASS = 20


@dataclass(frozen=True)
class Named:
    arguments: Arguments
    data: UserData
    card: dict[str, Any]
    """What `shrink` cannot see of the model and its inputs: its name, classes and preprocessing."""
    folder: RunFolder
    classifier: Tensors = field(default_factory=dict)
    """The last layer, where it was fitted to new classes."""


def named_arguments(given: Flat, progress: Progress, out: Path | None = None) -> Named:
    """`given` has `model`, `weights` and `data`, beside the settings of images and of `shrink`."""
    settings = dict(given)
    model, weights, source = (settings.pop(key, None) for key in ("model", "weights", "data"))
    if not model:
        raise InputError("Give --model: a finished run, or a model's name beside --weights.")
    of_images = {key: settings.pop(key) for key in given if key.startswith(IMAGE_SECTIONS)}
    asked = validate_as(ShrinkRecipe, settings)
    run = network_of_run(str(model), weights and str(weights))
    if run and "resized_from" in run.card["input"] and not _resizes(run, source):
        warnings.warn(
            f"The model of {run.folder.path} takes inputs of shape {run.card['input']['shape']}. "
            "Yours are used as they are.",
            stacklevel=2,
        )
    weights = PRETRAINED if run else weights_to_load(str(model), weights and str(weights))
    if source is None and not (source := run and run.folder.images().get("data")):
        raise InputError("Give --data: images, or a file.py:function that returns your loaders.")
    usual = default_out(None, source)
    folder = RunFolder(out or usual.with_name(f"{usual.name}-shrink"))
    if not is_data_file(str(source)):
        of_images |= {"data": source, "weights": weights}
        runtime = Runtime.start(asked.device, asked.precision, quiet=True)
        runtime = replace(runtime, progress=progress)
        return _on_images(str(model), run, of_images, settings, folder, runtime)
    if of_images:
        raise InputError(f"Your loaders are used as they are, so {min(of_images)} would go unused.")
    if run:
        network, card = run.network, {key: run.card[key] for key in ("model", "classes")}
    else:
        network, classes = sized_by_weights(str(model), weights)
        card = {"model": describe(model), "classes": list(map(str, range(classes)))}
    data = _with_lasting_test(read_data_file(str(source)), asked.shrink.batch_size)
    return Named(_arguments(network, data, settings), data, card, folder)


def _with_lasting_test(data: UserData, batch_size: int | None) -> UserData:
    """Each network reads it, so a generator is held."""
    if data.test is None:
        return data
    test = Loader(data.test, "test", torch.device("cpu"), batch_size)
    if test.is_one_shot:
        test.hold()
    return replace(data, test=test.given)


def _resizes(run: RunNetwork, source: Any) -> bool:
    """Whether CafeNet reads the images at the size that the run's network takes."""
    _, height, width = run.card["input"]["shape"]
    return _read_pixels(run) and height == width and not is_data_file(str(source))


def _read_pixels(run: RunNetwork) -> bool:
    return run.card.get("data", {}).get("has_pixels", False)


def _on_images(
    model: str,
    run: RunNetwork | None,
    of_images: Flat,
    settings: Flat,
    folder: RunFolder,
    runtime: Runtime,
) -> Named:
    begun, progress = Begun.read(folder, runtime.ranks), runtime.progress
    asked = validate_as(ShrinkRecipe, settings_as_begun(begun.manifest) | settings)
    usual: Flat = {"model": model, "seed": asked.seed}
    if run:
        usual |= _as_trained(run)
    elif is_from_hub(model) and (resizing := hub_resizing(model)):
        usual |= dict(zip(("images.size", "images.interpolation"), resizing, strict=True))
    of_images = begun.image_settings() | of_images
    request = Request(usual | of_images).with_recipe(None)
    fingerprint = begun.reading.get("fingerprint")
    recipe, data = recipe_and_data(request.settings(), None, progress, fingerprint)
    knows_its_scale = is_from_hub(model) or "images.mean" in of_images
    if data.has_pixels and not (knows_its_scale or (run and _read_pixels(run))):
        warnings.warn(
            "The images are normalised by their own mean and deviation. If the model was trained "
            "with others, set images.mean and images.std.",
            stacklevel=2,
        )
    tasks = ImageTasks(data, recipe, Objective(), torch.device("cpu"))
    batcher, train, val, test = tasks.batcher, data.train, data.test, None
    if asked.shrink.max_drop is not None:
        # The original may know its training images by heart, so they would show too large a drop.
        test, val = data.test.split(len(data.test) // 2, recipe.seed)
        progress.say(f"max_drop is judged on {len(val)} test images. The others test the result.")
    size = asked.shrink.batch_size or begun.reading.get("batch_size")
    size = size or min(_USUAL_BATCH_SIZE, recipe.retrain.batch_size)
    network, new_classifier = _fitting_model(run, recipe, data, batcher.example(train))
    started, classifier = time.perf_counter(), {}
    if new_classifier:
        probed = PlainBatches(_probed(data), batcher, size)
        classifier = _fitted(network, new_classifier, probed, begun, runtime)
    seconds = time.perf_counter() - started
    loaders = UserData(
        TrainingBatches(train, batcher, size, recipe.augment, asked.seed),
        PlainBatches(val, batcher, size),
        None if test is None else PlainBatches(test, batcher, size),
    )
    card = {"model": recipe.model, **tasks.card()}
    if not data.has_pixels:
        card["input"] |= {"mean": None, "std": None}
    used = {key: each for key, each in flatten(recipe.model_dump()).items() if _is_of_images(key)}
    settings = {key: value for key, value in settings.items() if key != "shrink.batch_size"}
    reading = {"settings": used, "batch_size": size, "fingerprint": data.fingerprint}
    arguments = _arguments(network, loaders, settings, reading=reading, seconds_spent=seconds)
    return Named(arguments, loaders, card, folder, classifier)


def _probed(data: Data) -> Split:
    count = max(_PROBED_IMAGES, _PROBED_IMAGES_PER_CLASS * len(data.classes))
    order = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(0))
    return data.train.take(order[:count])


def _fitted(
    network: nn.Module, classifier: str, batches: PlainBatches, begun: Begun, runtime: Runtime
) -> Tensors:
    layer = network.get_submodule(classifier)
    if begun.has_fitted(layer):
        layer.load_state_dict(begun.classifier)
    else:
        title = f"Fitting {classifier} to the features of the training images"
        with runtime.progress.task(title, 1):
            fit_on_features(network, classifier, batches, runtime.hardware.device)
    return layer.state_dict()


def _is_of_images(key: str) -> bool:
    return key.startswith(IMAGE_SECTIONS) or key == "data"


def _as_trained(run: RunNetwork) -> Flat:
    """The run's seed keeps its test images out of this training too."""
    settings = run.folder.images() | {"model": run.card["model"]}
    if "data" not in run.card:
        return settings
    shape = run.card["input"]["shape"]
    if not _read_pixels(run):
        # Its floats passed as they were, which says nothing of how to scale pixels.
        settings = {key: settings[key] for key in settings.keys() - {"images.mean", "images.std"}}
    elif shape[1] == shape[2]:
        settings["images.size"] = shape[1]
    return settings | {"seed": run.card["data"]["seed"]}


def _fitting_model(
    run: RunNetwork | None, recipe: Recipe, data: Data, example: torch.Tensor
) -> tuple[nn.Module, str | None]:
    """And the name of its classifier, if that is new."""
    classes = len(data.classes)
    if run:
        if "data" in run.card and run.card["classes"] != data.classes:
            raise InputError(
                f"{run.folder.path} was trained on the classes {run.card['classes'][:5]}, and the "
                f"data has {data.classes[:5]}. Give data with the same classes."
            )
        classifier, is_new = fit_classifier(run.network, recipe.model, example, classes)
        if is_new:
            warnings.warn(
                f"The classifier {classifier} is new, for {classes} classes.", stacklevel=2
            )
        return run.network, classifier if is_new else None
    model, is_new = starting_model(recipe.model, recipe, data, Objective(), example)
    if recipe.weights == PRETRAINED and is_users_code(recipe.model):
        warn_if_untrained(model, recipe.model, num_classes=classes, in_channels=data.shape[0])
    return model, fit_classifier(model, recipe.model, example, classes)[0] if is_new else None


def _arguments(model: nn.Module, data: UserData, settings: Flat, **more: Any) -> Arguments:
    functions = (data.loss, data.metric, data.batch_loss, data.evaluate, data.optimizer)
    return Arguments(model, data.train, data.val, *functions, settings, **more)
