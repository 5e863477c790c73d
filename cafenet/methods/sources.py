"""From what a request names to a model with its starting weights, and its loaders."""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.data import IterableDataset

from cafenet.engine.hardware import Runtime
from cafenet.engine.writer import RunWriter, Tensors
from cafenet.errors import InputError, as_input_error
from cafenet.methods.request import Request
from cafenet.recipes.reading import Flat, is_users_data, validate
from cafenet.recipes.schema import (
    IMAGE_KEYS,
    OWN_LOADERS,
    TRAINING_SECTIONS,
    Recipe,
    TrainingSettings,
)
from cafenet.runs.folder import CLASSIFIER
from cafenet.runs.tensor_files import checksum, require_storable
from cafenet.seeding import seeded
from cafenet.tasks.batch import Batch, is_bare, mixed
from cafenet.tasks.data_file import UserData, read_data_file
from cafenet.tasks.datasets import is_dataset
from cafenet.tasks.images.batches import Batcher, downscaled
from cafenet.tasks.images.linear_probe import fit_on_features, probed_images
from cafenet.tasks.images.loaders import ImageLoaders
from cafenet.tasks.images.loading import DataSource
from cafenet.tasks.images.sets import Data
from cafenet.tasks.images.settings import read_images
from cafenet.tasks.loader import Loader, are_sorted
from cafenet.tasks.task import Task
from cafenet.zoo.classifier import fit_classifier
from cafenet.zoo.resetting import reset_parameters
from cafenet.zoo.sources import (
    ModelSource,
    build_model,
    describe,
    is_from_hub,
    is_hugging_face,
    is_trained,
    is_users_code,
    new_model,
)
from cafenet.zoo.trained import (
    RunNetwork,
    network_of_run,
    sized_by_weights,
    warn_if_untrained,
    weights_to_load,
)
from cafenet.zoo.weights import PRETRAINED, hub_resizing, load_weights
from supernet.tensors import Inputs, throwaway

_KEYS_OF_OUR_OPTIMIZER = ("shrink.lr", "shrink.kernel_lr", "shrink.weight_decay")
_HOLD_OUT_KEYS = ("images.validation_share", "images.max_validation")


class Phases(Protocol):
    """The data of the trainings and searches of `run`."""

    def for_training(
        self, task: Task, settings: TrainingSettings, seed: int, holds_out: bool
    ) -> Task:
        """If it `holds_out`, the task does not train on the examples that score candidates."""

    def held_out(self, batch_size: int) -> Sequence[Batch]: ...


@dataclass(frozen=True)
class OwnLoaders:
    """The user's batches keep their size in all phases."""

    train: Loader
    val: Loader | None
    """Without it, a part of `train` is held out to score the candidates."""
    recipe: Recipe

    def for_training(
        self, task: Task, settings: TrainingSettings, seed: int, holds_out: bool
    ) -> Task:
        return task.on(self._splits[0] if holds_out else None, None, settings.label_smoothing)

    def held_out(self, batch_size: int) -> Sequence[Batch]:
        return self._splits[1]

    @cached_property
    def _splits(self) -> tuple[Loader, list[Batch]]:
        share, most = self.recipe.images.validation_share, self.recipe.images.max_validation
        rest, seed = self.train, self.recipe.seed
        if val := self.val:
            with val.borrowed():
                batches = val.spread(math.ceil(most / Inputs.of([val.first]).batch_size()), seed)
        else:
            rest, held_out = self.train.split(share, most, seed)
            batches = list(held_out)
        if not (val or self.train).has_own_order and are_sorted(batches):
            # A candidate is screened on the first few, each with statistics of its own.
            batches = list(mixed(batches, len(batches), torch.Generator().manual_seed(seed)))
        return rest, batches


@dataclass(frozen=True)
class Sources:
    settings: Flat
    """The request's, over the defaults that follow from the data."""
    model: nn.Module
    weights: int | None
    """The checksum of those that it came with, if it is trained and a folder must know them."""
    own: UserData
    """With the loaders, whoever made them."""
    new_model: Callable[[], nn.Module | None]
    started: float
    """When the data had been read, by `time.perf_counter`. A time limit counts from there."""
    images: ImageLoaders | None = None
    card: dict[str, Any] = field(default_factory=dict)
    """What the loaders cannot tell of the model: its classes and its preprocessing."""
    classifier: Tensors = field(default_factory=dict)
    """The last layer, where it was fitted to new classes."""
    held_out: Loader | None = None
    """The user's `val`, where `run` has their `test` in its place."""


def own_or_images(data: Any, functions: UserData) -> tuple[UserData, DataSource | None]:
    """The `data` of `run` is read as images if it is a name, a path, or sets of (input, label)."""
    if not (isinstance(data, tuple | list) and len(data) == 2) or _has_examples(data[0], functions):
        return functions, data
    return replace(functions, train=data[0], val=data[1]), None


def _has_examples(source: Any, functions: UserData) -> bool:
    if not (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
        return not isinstance(source, Iterable)
    if isinstance(source, IterableDataset):
        return False
    with suppress(Exception):  # Reading it as images names the cause.
        if isinstance(first := source[0], Mapping) or is_bare(first):
            return False
        inputs, labels = first[:2]
        if torch.is_tensor(inputs) and inputs.dtype == torch.long:
            return False
        # Real numbers may be one example's soft label, unless the user has a loss for them.
        is_known = functions.loss or functions.batch_loss or not labels.is_floating_point()
        is_batch = is_known and len(labels) == len(inputs)
        return is_dataset(source) or not is_batch
    return True


def trained_model_request(given: Flat) -> Request:
    """Of `cafenet shrink`, whose `model` or `weights` may be a finished run."""
    model, weights, data = (given.get(key) for key in ("model", "weights", "data"))
    if not model:
        raise InputError("Give --model: a finished run, or a model's name beside --weights.")
    model, weights, defaults = str(model), weights and str(weights), Flat()
    if run := network_of_run(model, weights):
        model, weights, defaults = run.card.model, PRETRAINED, _as_trained(run)
    else:
        weights = weights_to_load(model, weights)
        if is_from_hub(model) and (resizing := hub_resizing(model)):
            defaults = dict(zip(("images.size", "images.interpolation"), resizing, strict=True))
    if not (data := data or defaults.get("data")):
        raise InputError("Give --data: images, or a file.py:function that returns your loaders.")
    given = given | {"model": model, "weights": weights, "data": data}
    if run and run.card.input.resized_from and (is_users_data(data) or not _keeps_size(run)):
        warnings.warn(
            f"The model of {run.folder.path} takes inputs of shape {run.card.input.shape}. "
            "Yours are used as they are.",
            stacklevel=2,
        )
    defaults = {} if is_users_data(data) else defaults
    return Request(given, "shrink", network=run, defaults=defaults).with_recipe(None)


def load_sources(request: Request, runtime: Runtime, writer: RunWriter | None) -> Sources:
    if is_users_data(request.recipe().data):
        return _on_own_loaders(request, runtime, writer)
    if is_hugging_face(name := request.recipe().model):
        raise InputError(
            f"{name} needs the batches of its own tokenizer or processor. Give --data "
            "file.py:function, which returns your loaders."
        )
    return _on_images(request, runtime, writer)


def load_images(request: Request, runtime: Runtime) -> tuple[Flat, ImageLoaders]:
    """And the request's settings, over the defaults that follow from them."""
    expected, device = request.manifest.get("identity", {}).get("data"), runtime.hardware.device
    # A finished run's test images stay out of the training, whatever this call's seed.
    reading = request.network and request.network.card.data
    settings = request.settings() | ({"seed": reading.seed} if reading else {})
    settings, data = read_images(
        settings, request.command, request.images, runtime.progress, expected
    )
    recipe, ranks = validate(settings, request.command), runtime.ranks
    batcher = Batcher(recipe.images.mean or [], recipe.images.std or [], device)
    data = replace(data, train=data.train.to(device))
    images = ImageLoaders(data, recipe, batcher, (ranks.rank, ranks.size))
    return settings | {"seed": request.recipe().seed}, images


def _on_own_loaders(request: Request, runtime: Runtime, writer: RunWriter | None) -> Sources:
    recipe, own, classes, held_out = request.recipe(), request.own, list[str](), None
    if recipe.data != OWN_LOADERS:
        own = replace(read_data_file(recipe.data), **own.functions())
    _refuse_image_settings(request, own)
    if own.optimizer and (unused := request.given.keys() & _KEYS_OF_OUR_OPTIMIZER):
        raise InputError(f"With `optimizer`, {min(unused)} would go unused. Set it there.")
    if request.command != "shrink":
        if own.optimizer:
            raise InputError(
                "`run` takes no `optimizer`. Set supernet.optimizer and retrain.optimizer."
            )
        if own.test is not None and own.val is not None:
            held_out = Loader(own.val, "val", runtime.hardware.device, recipe.supernet.batch_size)
        own = replace(own.tested(), test=None)
    started = time.perf_counter()
    source = recipe.model if request.model is None else request.model
    if request.network:
        model, classes = request.network.network, request.network.card.classes
    elif request.command == "shrink" and isinstance(source, nn.Module):
        model = source
    elif isinstance(source, str) and recipe.weights:
        model, count = sized_by_weights(source, recipe.weights)
        classes = list(map(str, range(count)))
    elif isinstance(source, str) and not is_users_code(source):
        raise InputError(
            f"Your loaders do not tell {source} its classes and channels. Give a model that you "
            "have built, such as cafenet.create_model(name, num_classes)."
        )
    else:
        model = _built(source, recipe, request.command, None, None)[0]
    fresh = partial(new_model, source)
    weights = _checksum(model) if recipe.weights and writer else None
    return Sources(
        request.settings(),
        model,
        weights,
        own,
        fresh,
        started,
        card={"classes": classes},
        held_out=held_out,
    )


def _refuse_image_settings(request: Request, own: UserData) -> None:
    batched = ["shrink.batch_size", "supernet.batch_size"] * any(
        map(is_dataset, (own.train, own.val))
    )
    used = [*batched, *_HOLD_OUT_KEYS * (request.command == "run"), "latency.batch_size"]
    for key in sorted(request.given.keys() - used):
        if key.startswith(IMAGE_KEYS) or key.endswith((".batch_size", ".small_images")):
            raise InputError(f"Your loaders are used as they are, so {key} would go unused.")


def _on_images(request: Request, runtime: Runtime, writer: RunWriter | None) -> Sources:
    settings, images = load_images(request, runtime)
    recipe, data, own, run = images.recipe, images.data, request.own, request.network
    started = time.perf_counter()
    smoothings = {getattr(recipe, each).label_smoothing for each in TRAINING_SECTIONS}
    if own.loss and smoothings - {0, TrainingSettings().label_smoothing}:
        warnings.warn("With your own loss=, label_smoothing goes unused.", stacklevel=2)
    if not (data.classes or own.loss or own.batch_loss):
        raise InputError("The labels are no class indices, so the run needs your own loss=.")
    source = recipe.model if request.model is None else request.model
    example = images.batcher.example(data.train).cpu()
    # With their own loss, only the user knows what the outputs mean.
    classes = 0 if own.loss or own.batch_loss else len(data.classes)
    if run and run.card.data and run.card.classes != data.classes:
        raise InputError(
            f"{run.folder.path} was trained on the classes {run.card.classes[:5]}, and the "
            f"data has {data.classes[:5]}. Give data with the same classes."
        )
    if run:
        model = run.network
        classifier, is_new = fit_classifier(model, recipe.model, example, classes)
    else:
        model, classifier, is_new = _built(source, recipe, request.command, data, example, classes)
    weights, fitted = _checksum(model) if recipe.weights else None, Tensors()
    if is_new:
        warnings.warn(
            f"The classifier {classifier} is new, for the data's {classes} classes.", stacklevel=2
        )
    if is_new and classifier and classes and recipe.weights:
        fitted = _fit_new_classifier(model, classifier, images, runtime, writer)
    if request.command == "shrink":
        own = _loaders_of_shrink(request, images, runtime)
    else:
        _check_small_images(model, recipe, example)
        train = images.training(recipe.supernet.batch_size, recipe.seed)
        own = replace(own, train=train, val=images.plain(data.test, recipe.search.batch_size))
    fresh = partial(new_model, source, num_classes=len(data.classes), in_channels=data.shape[0])
    return Sources(settings, model, weights, own, fresh, started, images, images.card(), fitted)


def _built(
    source: ModelSource,
    recipe: Recipe,
    command: str,
    data: Data | None,
    example: torch.Tensor | None,
    classes: int = 0,
) -> tuple[nn.Module, str | None, bool]:
    """The model with its starting weights, its classifier's name, and whether that is new."""
    sizes = {"num_classes": len(data.classes), "in_channels": data.shape[0]} if data else {}
    classifier, is_new = None, False
    with seeded(recipe.seed, "model"):
        model = build_model(source, **sizes)
        dtypes = {each.dtype for each in model.parameters() if each.is_floating_point()}
        if others := dtypes - {torch.float32}:
            warnings.warn(
                f"The model is {others.pop()}. `{command}` trains and stores it in float32.",
                stacklevel=2,
            )
            model.float()
        if not recipe.weights and is_users_code(describe(source)):
            if is_trained(model, source, **sizes):
                warnings.warn(
                    "`run` draws this model's weights anew. To make a trained model cheaper, call "
                    '`cafenet.shrink`. To start this run from them, give weights="pretrained".',
                    stacklevel=2,
                )
            if isinstance(source, nn.Module):
                reset_parameters(model, new_model(source, **sizes))
        elif recipe.weights == PRETRAINED and isinstance(source, str) and is_users_code(source):
            warn_if_untrained(model, source, **sizes)
        if example is not None:
            classifier, is_new = fit_classifier(model, recipe.model, example, classes)
        if recipe.weights:
            loaded = load_weights(model, recipe.model, recipe.weights, classifier)
            is_new = is_new if loaded is None else not loaded
    return model, classifier, is_new


def _checksum(model: nn.Module) -> int:
    require_storable(state := model.state_dict())
    return checksum(state)


def _fit_new_classifier(
    model: nn.Module, name: str, images: ImageLoaders, runtime: Runtime, writer: RunWriter | None
) -> Tensors:
    """So that the model has an accuracy to keep, and something to teach."""
    layer, stored = (
        model.get_submodule(name),
        writer.load_checkpoint(CLASSIFIER)[0] if writer else {},
    )
    shapes = [
        {key: each.shape for key, each in own.items()} for own in (layer.state_dict(), stored)
    ]
    if shapes[0] == shapes[1]:
        layer.load_state_dict(stored)
    else:
        batches = images.plain(probed_images(images.data), images.recipe.search.batch_size)
        with runtime.progress.task(f"Fitting {name} to the features of the training images", 1):
            fit_on_features(model, name, batches, runtime.hardware.device)
    return layer.state_dict()


def _loaders_of_shrink(request: Request, images: ImageLoaders, runtime: Runtime) -> UserData:
    recipe, data, run = images.recipe, images.data, request.network
    knows_its_scale = is_from_hub(recipe.model) or "images.mean" in request.settings()
    if data.has_pixels and not (knows_its_scale or (run and _read_pixels(run))):
        warnings.warn(
            "The images are normalised by their own mean and deviation. If the model was trained "
            "with others, set images.mean and images.std.",
            stacklevel=2,
        )
    size = recipe.shrink.batch_size or 1
    train = images.training(size * runtime.ranks.size, request.recipe().seed)
    if recipe.shrink.max_drop is None:
        return UserData(train, images.plain(data.test, size))
    # The original may know its training images by heart, so they would show too large a drop.
    test, val = data.test.split(len(data.test) // 2, recipe.seed)
    runtime.progress.say(
        f"max_drop is judged on {len(val)} test images. The others test the result."
    )
    return UserData(train, images.plain(val, size), images.plain(test, size))


@torch.no_grad()
def _check_small_images(model: nn.Module, recipe: Recipe, example: torch.Tensor) -> None:
    for section in (each for each in TRAINING_SECTIONS if getattr(recipe, each).small_images):
        problem = f"{recipe.model} takes no smaller images, so set {section}.small_images=0"
        with as_input_error(problem, Exception):
            throwaway(model).eval()(downscaled(example))


def _as_trained(run: RunNetwork) -> Flat:
    settings = run.folder.images()
    if not run.card.data:
        return settings
    if not _read_pixels(run):
        # Its floats passed as they were, which says nothing of how to scale pixels.
        settings = {key: settings[key] for key in settings.keys() - {"images.mean", "images.std"}}
    elif _keeps_size(run):
        settings["images.size"] = run.card.input.shape[1]
    return settings


def _read_pixels(run: RunNetwork) -> bool:
    return bool(run.card.data and run.card.data.has_pixels)


def _keeps_size(run: RunNetwork) -> bool:
    """Whether CafeNet can read images at the size that the run's network takes."""
    return _read_pixels(run) and run.card.input.shape[1] == run.card.input.shape[2]
