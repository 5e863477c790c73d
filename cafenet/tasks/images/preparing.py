"""Fit the settings to the images, and the model to both. Bad input of these is refused here."""

import warnings

import torch
from torch import nn

from cafenet.errors import InputError, as_input_error
from cafenet.progress import Progress
from cafenet.recipes.reading import Flat, validate
from cafenet.recipes.schema import Recipe, TrainingSettings
from cafenet.seeding import seeded
from cafenet.tasks.calls import guarded
from cafenet.tasks.images.batches import downscaled
from cafenet.tasks.images.checks import check_settings, summary
from cafenet.tasks.images.defaults import suited_defaults
from cafenet.tasks.images.loading import DataSource, load_data, pixel_statistics
from cafenet.tasks.images.sets import Data
from cafenet.tasks.images.task import classifies
from cafenet.tasks.objective import Objective
from cafenet.zoo.classifier import fit_classifier
from cafenet.zoo.names import parse_name
from cafenet.zoo.resetting import holds_loaded_weights, rebuilt, reset_parameters
from cafenet.zoo.sources import ModelSource, build_model, describe, is_from_hub, is_users_code
from cafenet.zoo.weights import hub_normalisation, load_weights
from supernet.tensors import map_tensors, throwaway

_LEAST_EXAMPLES = 8


def recipe_and_data(
    settings: Flat, source: DataSource | None, progress: Progress, expected: str | None = None
) -> tuple[Recipe, Data]:
    """`expected` is the fingerprint of the data that the settings' statistics are from."""
    if is_from_hub(validate(settings).model):
        settings = {"images.channels": 3} | settings
    recipe = validate(settings)
    source, zoo = recipe.data if source is None else source, parse_name(recipe.model)
    data = load_data(source, recipe, progress, usual_size=zoo.usual_resolution if zoo else None)
    if len(data.train) < _LEAST_EXAMPLES:
        raise InputError(f"A run needs {_LEAST_EXAMPLES} training examples, not {len(data.train)}.")
    if len(data.classes) == 1:
        raise InputError(
            f"The data has only the class {data.classes[0]!r}, and needs at least two."
        )

    settings = suited_defaults(data, settings) | settings
    recipe = validate(settings)
    if is_from_hub(recipe.model) and data.has_pixels and not recipe.images.channels:
        # Only the data could tell that the default model is a hub's, which takes RGB.
        settings["images.channels"] = 3
        recipe = validate(settings)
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
    recipe = validate(settings)
    check_settings(recipe, data)
    progress.say(summary(data))
    return recipe, data


def starting_model(
    source: ModelSource, recipe: Recipe, data: Data, objective: Objective, example: torch.Tensor
) -> tuple[nn.Module, bool]:
    """The model with its starting weights, and whether its classifier is new."""
    if not data.classes and not objective.own_loss:
        raise InputError("The labels are no class indices, so the run needs your own loss=.")
    smoothings = {
        getattr(recipe, each).label_smoothing for each in ("supernet", "retrain", "trial")
    }
    if objective.own_loss and smoothings - {0, TrainingSettings().label_smoothing}:
        warnings.warn("With your own loss=, label_smoothing goes unused.", stacklevel=2)
    # With their own loss, only the user knows what the outputs mean.
    classes = 0 if objective.own_loss else len(data.classes)
    with seeded(recipe.seed, "model"):
        model = build_model(source, len(data.classes), data.shape[0])
        if dtypes := {each.dtype for each in model.parameters() if each.is_floating_point()} - {
            torch.float32
        }:
            warnings.warn(
                f"The model is {dtypes.pop()}. `run` trains and stores it in float32.", stacklevel=2
            )
            model.float()
        if not recipe.weights and (
            isinstance(source, nn.Module) or _is_trained(source, model, data)
        ):
            warnings.warn(
                "`run` draws this model's weights anew. To make a trained model cheaper, call "
                '`cafenet.shrink`. To start this run from its weights, give weights="pretrained".',
                stacklevel=2,
            )
        if isinstance(source, nn.Module) and not recipe.weights:
            reset_parameters(model, new_model(source, data))
        classifier, is_new = fit_classifier(model, recipe.model, example, classes)
        if recipe.weights:
            loaded = load_weights(model, recipe.model, recipe.weights, classifier)
            is_new = is_new if loaded is None else not loaded
    _check_fit(throwaway(model).eval(), recipe, data, objective, example)
    if is_new:
        warnings.warn(
            f"The classifier {classifier} is new, for the data's {classes} classes.", stacklevel=2
        )
    return model, is_new


def new_model(source: ModelSource, data: Data) -> nn.Module | None:
    """As its own code initialises it. None where only its layers' methods can do that."""
    if isinstance(source, str) and parse_name(describe(source)):
        return None
    with seeded(torch.initial_seed(), "new model"):
        if isinstance(source, nn.Module):
            return rebuilt(source)
        first, second = (build_model(source, len(data.classes), data.shape[0]) for _ in range(2))
        return rebuilt(first) if holds_loaded_weights(first, second) else first


def _is_trained(source: ModelSource, model: nn.Module, data: Data) -> bool:
    """Whether a user's factory returns the same weights each time."""
    if isinstance(source, nn.Module) or not is_users_code(describe(source)):
        return False
    with seeded("another model"):
        return holds_loaded_weights(model, build_model(source, len(data.classes), data.shape[0]))


@torch.no_grad()
def _check_fit(
    model: nn.Module, recipe: Recipe, data: Data, objective: Objective, example: torch.Tensor
) -> None:
    outputs, labels = model(example.clone()), data.train.take(torch.arange(2)).sample(2)[1]
    for role, metric in (("loss", objective.own_loss), ("metric", objective.own_metric)):
        if metric is not None:
            problem = f"{role}(outputs, labels) must return one number, but fails"
            with as_input_error(problem, Exception):
                value = guarded(metric)(outputs, labels)
                float(value)
            if role == "loss" and not isinstance(value, torch.Tensor):
                raise InputError("loss(outputs, labels) must return a tensor, to have a gradient.")
    if objective.own_loss:
        with torch.enable_grad():
            tracked = map_tensors(
                lambda each: each.clone().requires_grad_(each.is_floating_point()).clone(), outputs
            )
            if not guarded(objective.own_loss)(tracked, labels).requires_grad:
                raise InputError(
                    "The loss has no gradient. It must not detach the outputs or take an argmax."
                )
    has_classes = classifies(model, example, data)
    if recipe.search.metric == "accuracy" and not (has_classes or objective.own_metric):
        raise InputError("These outputs have no accuracy. Give metric=, or search by loss.")
    if recipe.supernet.sandwich and (objective.own_loss or not has_classes):
        raise InputError("The sandwich distils class probabilities, so it takes no loss= of yours.")
    for section in ("supernet", "retrain", "trial"):
        if getattr(recipe, section).small_images:
            problem = f"{recipe.model} takes no smaller images, so set {section}.small_images=0"
            with as_input_error(problem, Exception):
                model(downscaled(example))
