"""From a bundled name, a TOML file and overrides to a checked recipe.

Settings travel as flat dicts with dotted keys, so that layering them is a plain `|`.
"""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from cafenet.errors import InputError, as_input_error, did_you_mean
from cafenet.files import read_text, user_path
from cafenet.recipes.schema import KEYS, BaseRecipe, LatencySettings, Recipe, keys_of, sections_of
from flops.budget import parse_budget
from supernet.variables import DIMENSIONS

BUNDLED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}

Flat = dict[str, Any]
RecipeT = TypeVar("RecipeT", bound=BaseRecipe)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = _plain(value)
    return flat


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def stored_settings(recipe: Mapping[str, Any]) -> Flat:
    """Without the latency's defaults, which would pass for demands on a profile."""
    defaults = flatten(LatencySettings().model_dump(), "latency.").items()
    return dict(item for item in flatten(recipe).items() if item not in defaults)


def read_recipe(source: str | os.PathLike[str]) -> Flat:
    path = BUNDLED.get(os.fspath(source), user_path(source))
    if not path.is_file():
        raise InputError(
            f"The recipe {os.fspath(source)!r} is neither a file nor a bundled name. "
            f"{did_you_mean(path.stem, BUNDLED)} Bundled: {', '.join(BUNDLED)}."
        )
    text = read_text(path)
    if not text.strip():
        raise InputError(f"The recipe {path} is empty.")
    try:
        return flatten(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = " Put a path with backslashes in 'single quotes'." if "\\" in text else ""
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from error


def parse_assignment(assignment: str) -> Flat:
    """`KEY=VALUE` from the command line. A value that is not TOML is a string."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, such as retrain.epochs=20, not {assignment!r}.")
    try:
        literal = text.lower() if text.lower() in ("true", "false") else text
        return flatten({key: tomllib.loads(f"value = {literal}")["value"]})
    except tomllib.TOMLDecodeError:
        return {key: text}


def validate_as(schema: type[RecipeT], settings: Flat) -> RecipeT:
    sections, keys = sections_of(schema), keys_of(schema)
    nested: dict[str, Any] = {section: {} for section in sections}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        if key not in keys:
            namesakes = [known for known in keys if known.endswith(f".{name}")]
            fault = (
                f"Only `run` takes the setting {key!r}"
                if key in KEYS
                else f"Unknown setting {key!r}"
            )
            raise InputError(f"{fault}. {did_you_mean(key, namesakes or keys)}")
        if key in ("space.freeze", "space.dimensions") and isinstance(value, str):
            value = [each.strip() for each in value.split(",")]
        if key == "space.dimensions" and isinstance(value, list):
            # In one order, so that a run knows them however they were listed.
            value = sorted(
                dict.fromkeys(map(str, value)), key=(*DIMENSIONS, *map(str, value)).index
            )
        (nested[section] if section else nested)[name] = value
    try:
        recipe = schema.model_validate(nested)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][: 2 if problem["loc"][0] in sections else 1]))
        rule = problem["msg"].removeprefix("Input ").removeprefix("String ")
        rule = rule.removeprefix("Value error, ")
        raise InputError(f"The setting {key} {rule}, but is {problem['input']!r}.") from error
    with as_input_error():
        if recipe.budget is not None:
            parse_budget(recipe.budget)
    if recipe.latency.runtime == "onnxruntime" and recipe.latency.device != "cpu":
        raise InputError("ONNX Runtime is timed on the CPU only, so latency.device must be cpu.")
    return recipe


def validate(settings: Flat) -> Recipe:
    if settings.get("search.flops_exponent"):
        settings = {"search.metric": "accuracy"} | settings
    recipe = validate_as(Recipe, settings)
    _check_importance(recipe)
    if recipe.search.flops_exponent and recipe.search.metric != "accuracy":
        raise InputError("search.flops_exponent weighs an accuracy. Set search.metric=accuracy.")
    if recipe.retrain.distill and not recipe.weights:
        raise InputError("retrain.distill needs a trained original to learn from. Give `weights`.")
    if recipe.supernet.step != "sliced" and {"depth", "resolution"} & {*recipe.space.dimensions}:
        raise InputError(
            "A mask only hides channels. Depth and resolution need supernet.step=sliced."
        )
    if recipe.search.trained_finalists and recipe.retrain.inherit:
        raise InputError(
            "search.trained_finalists trains from scratch, so it needs retrain.inherit=false."
        )
    return recipe


def _check_importance(recipe: Recipe) -> None:
    supernet, search = recipe.supernet, recipe.search
    if supernet.whole and supernet.sandwich:
        raise InputError("supernet.sandwich draws widths, so it needs supernet.whole=false.")
    if search.rank_by != "importance":
        return
    if not supernet.whole:
        raise InputError("search.rank_by=importance needs a run with supernet.whole=true.")
    for key in ("strategy", "flops_exponent", "trained_finalists", "width_prior"):
        if getattr(search, key) != type(search).model_fields[key].default:
            raise InputError(
                f"The cut by importance has no use for search.{key}. Set search.rank_by=score."
            )
