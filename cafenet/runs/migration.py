"""What an earlier release stored, as today's code reads it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cafenet.recipes.reading import Flat, flatten, nested, renamed
from cafenet.recipes.schema import OWN_LOADERS

# Frozen, so that today's defaults may change.
_DEFAULTS_OF_FORMAT_1 = json.loads(Path(__file__).with_name("format_1.json").read_bytes())


def completed(recipe: Mapping[str, Any]) -> Flat:
    """A setting that is newer than a stored recipe gets the value that behaves as before it."""
    return renamed(_DEFAULTS_OF_FORMAT_1 | flatten(recipe))


def migrated_manifest(manifest: dict[str, Any], has_fitted_classifier: bool) -> dict[str, Any]:
    """What a manifest lacks of its `identity` or its `recipe` is not compared with a new call's."""
    if manifest["format"] > 1:
        return manifest
    manifest = manifest | {"within_heads": True}  # Some attention was cut so, and not by heads.
    identity, reading = dict(manifest["identity"]), manifest.get("reading", {})
    if identity["command"] != "shrink":
        return manifest | {"recipe": nested(completed(manifest["recipe"]))}
    recipe = {"model": manifest["model"], "data": OWN_LOADERS} | _as_shrunk(manifest["recipe"])
    if reading:
        recipe |= reading["settings"] | {"shrink.batch_size": reading["batch_size"]}
        identity["data"] = reading["fingerprint"]
    else:
        identity["calibration data"] = identity.pop("data")
    if has_fitted_classifier:
        del identity["weights"]  # They were of the fitted layer, and now are of the one before.
    return manifest | {"recipe": nested(recipe), "identity": identity}


def _as_shrunk(recipe: Mapping[str, Any]) -> Flat:
    stored = {"shrink.epochs_without_dropout": 0, "shrink.block_weight": 0.0} | flatten(recipe)
    return stored | {
        "shrink.stages": stored["shrink.stages"] or "auto",
        "shrink.distill_on": stored.get("shrink.distill_on") or "all",
        # The blocks' error was added to the loss, and is now part of the distilled share.
        "shrink.block_weight": stored["shrink.block_weight"] / (stored["shrink.distill"] or 1),
    }
