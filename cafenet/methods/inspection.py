"""A supernet to look at or to time, which needs no data."""

import torch

from cafenet.errors import InputError
from cafenet.methods.budgets import traced
from cafenet.methods.request import Request
from cafenet.progress import Progress
from cafenet.recipes.reading import is_users_data, validate
from cafenet.recipes.schema import Recipe
from cafenet.tasks.images.settings import read_images
from cafenet.zoo.classifier import fit_classifier
from cafenet.zoo.hugging_face import example_inputs
from cafenet.zoo.names import parse_name
from cafenet.zoo.sources import build_model, is_from_hub, is_hugging_face
from supernet.network import Supernet
from supernet.tensors import Inputs


def inspected_supernet(request: Request, needs_data: bool) -> tuple[Supernet, Recipe, Inputs]:
    """For the input of a run or of the data. With neither, for the model's usual one."""
    settings, manifest = request.settings(), request.manifest
    from_hub = is_from_hub(validate(settings).model)
    recipe = validate(({"images.channels": 3} if from_hub else {}) | settings)
    if is_hugging_face(recipe.model):
        if needs_data:
            raise InputError(f"{recipe.model} gets made-up inputs here, so --data would go unused.")
        call = example_inputs(model := build_model(recipe.model))
        return traced(model, call, recipe, manifest), recipe, call
    if is_users_data(recipe.data):
        raise InputError(
            f"This command takes images, and not your loaders ({recipe.data}). In Python, "
            "cafenet.Supernet(model, batch) has the groups and the frozen layers."
        )
    # Reading all of a large set is not worth it where the recipe states the size anyway.
    names_data = "data" in settings and recipe.data not in ("cifar10", "cifar100")
    if manifest:
        shape, classes = tuple(manifest["input"]["shape"]), len(manifest["classes"])
    elif needs_data or (names_data and not recipe.images.size):
        settings, data = read_images(settings, "run", None, Progress())
        recipe = validate(settings)
        shape, classes = data.shape, len(data.classes)
    else:
        zoo = parse_name(recipe.model)
        side = recipe.images.size or (zoo.usual_resolution if zoo else 224 if from_hub else 32)
        shape, classes = (recipe.images.channels or 3, side, side), 0
    model = build_model(
        recipe.model, num_classes=classes or (1000 if from_hub else 10), in_channels=shape[0]
    )
    example = torch.zeros(2, *shape)
    fit_classifier(model, recipe.model, example, classes)
    return traced(model, Inputs.of(example), recipe, manifest), recipe, Inputs.of(example)
