"""Resolve a request into data, a model and a supernet. All bad input is refused here."""

import copy
import glob
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cafenet.data.batches import Batcher, shrunk
from cafenet.data.loading import DataSource, describe_data, load_data, pixel_statistics
from cafenet.data.sets import Data, Part
from cafenet.data.sources import digest
from cafenet.errors import InputError, as_input_error
from cafenet.latency.profile import Profile
from cafenet.latency.timing import prepare
from cafenet.pipeline.goal import Goal, resolve_goal
from cafenet.progress import Progress
from cafenet.recipes.defaults import suited_defaults
from cafenet.recipes.reading import Flat, validate
from cafenet.recipes.schema import Recipe
from cafenet.runs import FORMAT
from cafenet.runs.manifest import versions
from cafenet.runs.tensor_files import checksum
from cafenet.seeding import seeded
from cafenet.training.objective import Objective, guarded
from cafenet.zoo.classifier import fit_classifier, logits_of
from cafenet.zoo.names import parse_name
from cafenet.zoo.resetting import reset_parameters
from cafenet.zoo.sources import ModelSource, build_model, describe, is_from_hub
from cafenet.zoo.structure import model_structure
from cafenet.zoo.weights import PRETRAINED, hub_normalisation, load_weights
from flops.budget import parse_budget
from supernet.network import Supernet
from supernet.tracing import throwaway

_LEAST_EXAMPLES = 8


@dataclass(frozen=True)
class Request:
    """What the user asked for. `model` and `data`, where given, win over the settings."""

    settings: Flat
    model: ModelSource | None = None
    data: DataSource | None = None
    objective: Objective = field(default_factory=Objective)


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    objective: Objective
    data: Data
    model: nn.Module
    has_new_classifier: bool
    classifies: bool
    """Whether the first output has one logit for each class, so that accuracy is defined."""
    net: Supernet
    """The first supernet, untrained. Each phase works on a copy."""
    example: torch.Tensor
    goal: Goal
    manifest: dict[str, Any]


def search_split(recipe: Recipe, data: Data) -> tuple[Part, Part]:
    """The images that a search trains on, and those that score its candidates."""
    count = min(
        recipe.images.max_validation, round(len(data.train) * recipe.images.validation_share)
    )
    return data.train.split(max(2, count), recipe.seed)


def named_settings(request: Request) -> Flat:
    settings = dict(request.settings)
    if request.model is not None:
        settings["model"] = describe(request.model)
    elif isinstance(settings.get("model"), str):
        settings["model"] = describe(settings["model"])
    if (
        isinstance(name := settings.get("model"), str)
        and (zoo := parse_name(name))
        and zoo.resolution
    ):
        settings["images.size"] = zoo.resolution
    if request.data is not None:
        settings["data"] = describe_data(request.data)
    elif isinstance(settings.get("data"), str):
        settings["data"] = describe_data(settings["data"])
    for key in ("weights", "latency.profile"):
        if isinstance(path := settings.get(key), str) and path != PRETRAINED:
            settings[key] = str(Path(path).expanduser().absolute())
    return settings


def set_up(
    request: Request,
    progress: Progress,
    stored: dict[str, Any],
    profile_of: Callable[[dict[str, Any], Recipe, Supernet, torch.Tensor], Profile | None],
) -> Setup:
    """`stored` is the manifest of the run to continue, and empty for a new one."""
    recipe, data = recipe_and_data(request, progress)
    batcher = Batcher(recipe.images.mean or [], recipe.images.std or [], torch.device("cpu"))
    inputs, labels = data.train.take(torch.arange(2)).sample(2)
    example = batcher.normalise(inputs)
    model, is_new = _model(request, recipe, data, example, progress)
    with torch.no_grad():
        outputs = throwaway(model).eval()(example.clone())
    classifies = logits_of(outputs).shape == (len(example), len(data.classes))
    _check_objective(request.objective, outputs, labels)
    if recipe.search.metric == "accuracy" and not (classifies or request.objective.own_metric):
        raise InputError("These outputs have no accuracy. Give metric=, or search by loss.")
    _check_small_images(recipe, model, example)
    prepare(model, example, recipe.latency)
    net = build_supernet(model, example, recipe, stored.get("frozen", {}))
    require_groups(net, recipe)
    _check_backward(net, example)
    mixed = [group.name for group in net.groups if group.mixed]
    if mixed and recipe.supernet.step != "sliced":
        raise InputError(
            f"A layer normalises or reduces across the channels of {mixed[0]}, so a mask is no "
            "slice of them. Set supernet.step=sliced."
        )
    if recipe.supernet.sandwich and (request.objective.own_loss or not classifies):
        raise InputError("The sandwich distils class probabilities, so it takes no loss= of yours.")
    if recipe.supernet.sandwich and recipe.supernet.step != "sliced":
        raise InputError("The sandwich runs four networks a step, and needs supernet.step=sliced.")
    manifest = _manifest(recipe, request.objective, data, model, net)
    goal = resolve_goal(net, recipe, profile_of(manifest, recipe, net, example))
    net._rebin(recipe.search.last_bin_size, goal.bin_prices(recipe.search.bins))
    manifest["budget"] = goal.limits
    return Setup(
        recipe, request.objective, data, model, is_new, classifies, net, example, goal, manifest
    )


def require_groups(net: Supernet, recipe: Recipe) -> None:
    if not any(len(group.legal_widths()) > 1 for group in net.groups):
        reasons = "".join(f"\n  {layer}: {why}" for layer, why in list(net.frozen.items())[:10])
        raise InputError(f"{recipe.model} has nothing to search: no width can change.{reasons}")


def build_supernet(
    model: nn.Module, example: torch.Tensor, recipe: Recipe, once_frozen: Mapping[str, str]
) -> Supernet:
    """What a run began with frozen stays so, even where a newer rule could search it."""
    space, bin_size = recipe.space, recipe.search.last_bin_size
    build = partial(
        Supernet, model, example, space.offset, space.align, space.widen, bin_size=bin_size
    )
    with as_input_error():
        net = build(freeze=space.freeze)
        thawed = [layer for group in net.groups for layer in group.layers if layer in once_frozen]
        if thawed:
            net = build(freeze=[*space.freeze, *map(glob.escape, thawed)])
            net.frozen |= {layer: once_frozen[layer] for layer in thawed}
    return net


def recipe_and_data(request: Request, progress: Progress) -> tuple[Recipe, Data]:
    settings = named_settings(request)
    if is_from_hub(validate(settings).model):
        settings.setdefault("images.channels", 3)
    recipe = validate(settings)
    source, zoo = recipe.data if request.data is None else request.data, parse_name(recipe.model)
    data = load_data(source, recipe, progress, usual_size=zoo.usual_resolution if zoo else None)
    if len(data.train) < _LEAST_EXAMPLES:
        raise InputError(f"A run needs {_LEAST_EXAMPLES} training examples, not {len(data.train)}.")
    if not data.classes and not request.objective.own_loss:
        raise InputError("The labels are no class indices, so the run needs your own loss=.")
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
        if len(settings.setdefault(key, measured)) != data.shape[0]:
            raise InputError(f"{key} needs {data.shape[0]} values, one for each channel.")
        if not data.has_pixels and settings[key] != measured:
            raise InputError(f"Float inputs pass as they are, so {key} would go unused.")
    if not data.has_pixels and (side := recipe.images.size) and data.shape[-2:] != (side, side):
        raise InputError(
            f"Float inputs pass as they are, so those of shape {data.shape} cannot take "
            f"images.size={side}."
        )
    return validate(settings), data


def _model(
    request: Request, recipe: Recipe, data: Data, example: torch.Tensor, progress: Progress
) -> tuple[nn.Module, bool]:
    """The model with its starting weights, and whether its classifier is new."""
    source = recipe.model if request.model is None else request.model
    # With their own loss, only the user knows what the outputs mean.
    classes = 0 if request.objective.own_loss else len(data.classes)
    with seeded(recipe.seed, "model"):
        model = build_model(source, len(data.classes), data.shape[0])
        if isinstance(source, nn.Module) and not recipe.weights:
            progress.say(
                'Starting from new weights. To keep the model\'s, give weights="pretrained".'
            )
            reset_parameters(model)
        classifier, is_new = fit_classifier(model, recipe.model, example, classes)
        if recipe.weights:
            loaded = load_weights(model, recipe.model, recipe.weights, classifier)
            is_new = is_new if loaded is None else not loaded
    if is_new:
        progress.say(
            f"The classifier {classifier} is new, for the data's {len(data.classes)} classes."
        )
    return model, is_new


def _check_objective(objective: Objective, outputs: Any, labels: torch.Tensor) -> None:
    for role, measure in (("loss", objective.own_loss), ("metric", objective.own_metric)):
        if measure is not None:
            problem = f"{role}(outputs, labels) must return one number, but fails"
            with as_input_error(problem, Exception), torch.no_grad():
                value = guarded(measure)(outputs, labels)
                float(value)
            if role == "loss" and not isinstance(value, torch.Tensor):
                raise InputError("loss(outputs, labels) must return a tensor, to have a gradient.")


def _check_backward(net: Supernet, example: torch.Tensor) -> None:
    problem = "A narrowed model cannot be trained (gradient checkpointing does that). It fails with"
    with as_input_error(problem, RuntimeError), seeded(0), torch.enable_grad():
        logits_of(copy.deepcopy(net).train()(example.clone(), net.uniform(0.5))).sum().backward()


def _check_small_images(recipe: Recipe, model: nn.Module, example: torch.Tensor) -> None:
    for section in ("supernet", "retrain", "trial"):
        if getattr(recipe, section).small_images:
            problem = f"{recipe.model} takes no smaller images, so set {section}.small_images=0"
            with as_input_error(problem, Exception), torch.no_grad():
                throwaway(model).eval()(shrunk(example))


def _manifest(
    recipe: Recipe, objective: Objective, data: Data, model: nn.Module, net: Supernet
) -> dict[str, Any]:
    whole, state = net.uniform(1.0), model.state_dict()
    base: dict[str, Any] = {"widths": whole, "flops": net.flops(whole), "params": net.params(whole)}
    # A latency is as typed, because its milliseconds are measured.
    budget = {
        name: each.limit(base[name]) if name in base else str(each)
        for name, each in parse_budget(recipe.budget).items()
    }
    return {
        "format": FORMAT,
        "recipe": recipe.model_dump(),
        "identity": {
            "command": "run",
            "model": digest(*model_structure(recipe.model, model), base["flops"]),
            "weights": checksum(state) if recipe.weights else None,
            "data": data.fingerprint,
            "budget": budget,
            "loss": objective.own_loss and describe(objective.own_loss),
            "metric": objective.own_metric and describe(objective.own_metric),
        },
        "input": {"shape": list(data.shape), "mean": recipe.images.mean, "std": recipe.images.std},
        "classes": data.classes,
        "test_images": len(data.test),
        "base": base,
        "frozen": net.frozen,
        "versions": versions(),
    }
