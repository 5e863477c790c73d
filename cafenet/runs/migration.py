"""What a stored recipe means today, whatever the defaults and bundled recipes have become."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cafenet.recipes.reading import Flat, flatten

_FORMAT_1 = json.loads(Path(__file__).with_name("format_1.json").read_text(encoding="utf-8"))
_ADDED_TO_SHRINK = {"shrink.epochs_without_dropout": 0, "shrink.block_weight": 0.0}


def completed(recipe: Mapping[str, Any]) -> Flat:
    """A setting that is newer than a stored recipe gets the value that behaves as before it."""
    return _FORMAT_1["defaults"] | _FORMAT_1["added"] | flatten(recipe)


def completed_for_shrink(recipe: Mapping[str, Any]) -> Flat:
    stored = _ADDED_TO_SHRINK | flatten(recipe)
    if "shrink.preset" not in stored:
        stored["shrink.stages"] = stored.get("shrink.stages") or "auto"
        stored["shrink.distill_on"] = stored.get("shrink.distill_on") or "all"
        # The blocks' error was added to the loss, and is now part of the distilled share.
        stored["shrink.block_weight"] /= stored.get("shrink.distill") or 1
    return stored


def was_begun_with(manifest: Mapping[str, Any], bundled: str, given: Flat) -> bool:
    """The first runs did not store their recipe's name, so it is the one that they fit best."""
    if "bundled" in manifest:
        return manifest["bundled"] == bundled
    stored, recipes = flatten(manifest["recipe"]), _FORMAT_1["recipes"]

    def misfit(name: str) -> float:
        keys = recipes[name].keys() - given.keys()
        return sum(stored.get(key) != recipes[name][key] for key in keys) / max(1, len(keys))

    identity = {"model", "data", "budget"} & (recipes.get(bundled, {}).keys() - given.keys())
    is_same_job = bundled in recipes and all(
        stored[key] == recipes[bundled][key] for key in identity
    )
    return is_same_job and misfit(bundled) == min(map(misfit, recipes))
