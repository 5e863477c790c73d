"""From a bundled name, a TOML file and overrides to a checked recipe.

Settings travel as flat dicts with dotted keys, so that layering them is a plain `|`.
"""

import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from cafenet.errors import InputError, as_input_error, did_you_mean
from cafenet.files import read_text, user_path
from cafenet.recipes.schema import (
    MAX_EPOCHS,
    OWN_LOADERS,
    SECTIONS,
    SHRINK_DEFAULTS,
    TRAINING_SECTIONS,
    LatencySettings,
    Recipe,
    keys_of,
)
from flops.budget import parse_budget
from supernet.variables import DIMENSIONS

BUNDLED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}

Flat = dict[str, Any]

_FROM_TRAINED_WEIGHTS = {
    "supernet.epochs": 10,
    # Much narrower draws destroy what the weights have learnt.
    "space.min_ratio": 0.25,
    "supernet.budget_share": 1.0,
    # With one stage, the uniform baseline inherits from the same supernet as the winner.
    "search.stages": 1,
    "retrain.inherit": True,
    "retrain.epochs": 15,
}
# What does nothing beside a key that has this value, unless the key is given along with it.
_UNUSED_BESIDE = {
    ("supernet.whole", True): (
        "supernet.budget_share",
        "supernet.pattern",
        "supernet.min_min_share",
    ),
    ("search.rank_by", "importance"): (
        "search.finalists",
        "search.generations",
        "search.metric",
        "search.population",
        "search.scorer",
        "space.offset",
    ),
}


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = _plain(value)
    return flat


def nested(settings: Flat) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    return tree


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


def renamed(settings: Flat) -> Flat:
    """With today's values for those that recipes and runs of 0.1 may hold."""
    rank_by, changes = settings.get("search.rank_by"), {}
    if rank_by == "trend" or (rank_by == "score" and settings.get("search.width_prior")):
        changes["search.rank_by"] = "law"
    if settings.get("supernet.step") == "fastest":
        changes["supernet.step"] = "auto"
    return settings | changes


def validate(settings: Flat, command: str = "run") -> Recipe:
    _check_keys(settings, command)
    defaults = (_defaults_of_shrink if command == "shrink" else _defaults_of_run)(settings)
    if settings.get("latency.precision") == "int8":
        defaults["latency.runtime"] = "onnxruntime"
    settings = {key: _listed(key, value) for key, value in renamed(defaults | settings).items()}
    try:
        recipe = Recipe.model_validate(nested(settings))
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][: 2 if problem["loc"][0] in SECTIONS else 1]))
        rule = problem["msg"].removeprefix("Input ").removeprefix("String ")
        rule = rule.removeprefix("Value error, ")
        raise InputError(f"The setting {key} {rule}, but is {problem['input']!r}.") from error
    with as_input_error():
        for budget in recipe.budgets:
            parse_budget(budget)
    if command != "shrink" and (recipe.budget is None or isinstance(recipe.budget, list)):
        raise InputError(f'`{command}` takes one budget, such as "50%", and not {recipe.budget}.')
    _check_combinations(recipe)
    if command == "run":
        _check_importance(recipe)
    return recipe


def refuse_unused(settings: Flat, given: Collection[str]) -> None:
    """A recipe may hold such settings for a front. Given on top of it, they would be ignored."""
    for (key, value), unused in _UNUSED_BESIDE.items():
        ignored = [each for each in unused if each in given]
        if ignored and settings.get(key) == value and key not in given:
            way_out = "search.rank_by=score" + " and supernet.whole=false" * (value is True)
            raise InputError(
                f"The recipe has {key}={str(value).lower()}, so {ignored[0]} would go unused. "
                f"Also set {way_out}."
            )


def _defaults_of_shrink(settings: Flat) -> Flat:
    is_timed = settings.get("shrink.time_limit") is not None
    return SHRINK_DEFAULTS | ({"shrink.epochs": MAX_EPOCHS} if is_timed else {})


def _defaults_of_run(settings: Flat) -> Flat:
    """Those that follow from other settings."""
    defaults: Flat = {"search.metric": "accuracy"} if settings.get("search.flops_exponent") else {}
    has_weights = bool(settings.get("weights"))
    # Trained weights keep the luck of their slices, and an accuracy is too noisy to show a slope.
    is_accuracy = (defaults | settings).get("search.metric") == "accuracy"
    if has_weights or settings.get("supernet.whole") or is_accuracy:
        defaults["search.rank_by"] = "score"
    if settings.get("supernet.sandwich"):
        defaults["supernet.min_min_share"] = 1.0  # Or its three draws would need eight graphs.
    for section in TRAINING_SECTIONS:
        is_fine_tuned = has_weights and section != "trial"
        # SGD's rate suits new convolutional networks. AdamW's suits any scale of weights.
        usual = "adamw" if is_fine_tuned or is_users_data(str(settings.get("data"))) else "sgd"
        if settings.get(f"{section}.optimizer", usual) == "adamw":
            defaults |= flatten({section: {"optimizer": "adamw", "lr": 1e-3, "weight_decay": 0.01}})
        elif is_fine_tuned:
            defaults[f"{section}.lr"] = 0.02
    return defaults | (_FROM_TRAINED_WEIGHTS if has_weights else {})


def is_users_data(data: str) -> bool:
    """Whether only the user may supply it: a stored run must never start their code."""
    return data == OWN_LOADERS or bool(re.search(r"\.py(:|$)", data))


def _check_keys(settings: Flat, command: str) -> None:
    keys, other = keys_of(command), "run" if command == "shrink" else "shrink"
    for key in (each for each in settings if each not in keys):
        namesakes = [known for known in keys if known.endswith(f".{key.rpartition('.')[2]}")]
        fault = f"Only `{other}` takes the" if key in keys_of(other) else "Unknown"
        raise InputError(f"{fault} setting {key!r}. {did_you_mean(key, namesakes or keys)}")


def _listed(key: str, value: Any) -> Any:
    if key in ("space.freeze", "space.dimensions") and isinstance(value, str):
        value = [each.strip() for each in value.split(",")]
    if key == "budget" and isinstance(value, list) and len(value) == 1:
        return value[0]
    if key == "space.dimensions" and isinstance(value, list):
        # In one order, so that a run knows them however they were listed.
        return sorted(dict.fromkeys(map(str, value)), key=(*DIMENSIONS, *map(str, value)).index)
    return value


def _check_combinations(recipe: Recipe) -> None:
    if recipe.latency.runtime == "onnxruntime" and recipe.latency.device != "cpu":
        raise InputError("ONNX Runtime is timed on the CPU only, so latency.device must be cpu.")
    precision, is_onnx = recipe.latency.precision, recipe.latency.runtime == "onnxruntime"
    if precision != "fp32" and (precision == "int8") != is_onnx:
        raise InputError(
            f"latency.runtime={recipe.latency.runtime} is not timed in {precision}. ONNX Runtime "
            "takes fp32 and int8, and PyTorch all but int8."
        )
    if recipe.search.flops_exponent and recipe.search.metric != "accuracy":
        raise InputError("search.flops_exponent weighs an accuracy. Set search.metric=accuracy.")
    if recipe.retrain.distill and not recipe.weights:
        raise InputError("retrain.distill needs a trained original to learn from. Give `weights`.")
    if recipe.supernet.step == "masked" and {"depth", "resolution"} & {*recipe.space.dimensions}:
        raise InputError(
            "A mask only hides channels. Depth and resolution need supernet.step=sliced."
        )
    if recipe.search.trained_finalists and recipe.retrain.inherit:
        raise InputError(
            "search.trained_finalists trains from scratch, so it needs retrain.inherit=false."
        )


def _check_importance(recipe: Recipe) -> None:
    supernet, search = recipe.supernet, recipe.search
    if supernet.whole and supernet.sandwich:
        raise InputError("supernet.sandwich draws widths, so it needs supernet.whole=false.")
    if search.rank_by != "importance":
        return
    if not supernet.whole:
        raise InputError(
            "search.rank_by=importance needs a run with supernet.whole=true. To score drawn "
            "widths, set search.rank_by=score."
        )
    for key in ("strategy", "flops_exponent", "trained_finalists", "width_prior"):
        if getattr(search, key) not in (0, type(search).model_fields[key].default):
            raise InputError(
                f"The cut by importance has no use for search.{key}. Set search.rank_by=score."
            )
