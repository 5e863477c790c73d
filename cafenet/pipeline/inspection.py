"""A supernet to look at or to time, which needs no data."""

from pathlib import Path
from typing import Any

import torch

from cafenet.pipeline.setup import Request, build_supernet, named_settings, recipe_and_data
from cafenet.progress import Progress
from cafenet.recipes.reading import Flat, validate
from cafenet.recipes.schema import Recipe
from cafenet.zoo.classifier import fit_classifier
from cafenet.zoo.names import parse_name
from cafenet.zoo.sources import build_model, is_from_hub
from supernet.network import Supernet


def inspected_supernet(
    settings: Flat, manifest: dict[str, Any] | None = None, needs_data: bool = False
) -> tuple[Supernet, Recipe, torch.Tensor]:
    """For the input of a run or of the data. With neither, for the model's usual one."""
    settings = named_settings(Request(settings))
    recipe = validate(settings)
    from_hub = is_from_hub(recipe.model)
    if from_hub:
        recipe = validate({"images.channels": 3} | settings)
    # Reading all of a large set is not worth it where the recipe states the size anyway.
    names_data = "data" in settings and (recipe.data == "digits" or Path(recipe.data).exists())
    if manifest:
        shape, classes = tuple(manifest["input"]["shape"]), len(manifest["classes"])
    elif needs_data or (names_data and not recipe.images.size):
        recipe, data = recipe_and_data(Request(settings), Progress())
        shape, classes = data.shape, len(data.classes)
    else:
        zoo = parse_name(recipe.model)
        side = recipe.images.size or (zoo.usual_resolution if zoo else 224 if from_hub else 32)
        shape, classes = (recipe.images.channels or 3, side, side), 0
    model = build_model(recipe.model, classes or (1000 if from_hub else 10), shape[0])
    example = torch.zeros(2, *shape)
    fit_classifier(model, recipe.model, example, classes)
    frozen = (manifest or {}).get("frozen", {})
    return build_supernet(model, example, recipe, frozen), recipe, example
