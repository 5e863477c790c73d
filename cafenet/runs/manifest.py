"""What a run is, and whether a command may continue it."""

import math
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from cafenet.errors import InputError, as_input_error
from cafenet.files import PARTIAL
from cafenet.recipes.reading import Flat, flatten, nested
from cafenet.recipes.schema import Recipe, keys_of
from cafenet.runs import FORMAT
from cafenet.runs.folder import CANDIDATES, LOCK, RunFolder

MACHINE_KEYS = (
    "device",
    "precision",
    "capture",
    "tensorboard",
    "images.workers",
    "images.memory_gb",
    "latency.device",
    "retrain.compile",
)
"""Settings that may change when a run moves. They say how it runs, not what it is."""

CONTEXT = "context"
"""Among what a run `computes`: the other values compare only where this one is equal."""

_COMPARED_BY_CONTENT = ("model", "weights", "data", "budget", "latency.profile")
# These shape the first supernet as well as the search.
_SCHEDULE_KEYS = ("search.stages", "search.bins", "search.first_bin_size", "search.last_bin_size")
_HARMLESS = (LOCK, ".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep")
_LIBRARIES = ("cafenet", "torch", "torchvision", "numpy", "pymoo")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for library in _LIBRARIES:
        try:
            found[library] = version(library)
        except PackageNotFoundError:
            found[library] = "not installed"
    return found


def new_manifest(
    command: str, recipe: Recipe, identity: dict[str, Any], base: dict[str, Any]
) -> dict[str, Any]:
    """`identity` is what a continuing command must bring again, and `base` is of the model."""
    settings = flatten(recipe.model_dump())
    return {
        "format": FORMAT,
        "recipe": nested({key: settings[key] for key in keys_of(command)}),
        "identity": {"command": command, **identity},
        "base": base,
        "versions": versions(),
    }


def begun_run(folder: RunFolder, command: str) -> dict[str, Any]:
    """The manifest of the folder's run, or nothing where the folder is free for a new one."""
    with as_input_error(f"Cannot write a run to {folder.path}", OSError):
        is_other = folder.path.exists() and not folder.exists()
        names = sorted(path.name for path in folder.path.iterdir()) if is_other else []
    if foreign := [name for name in names if name not in _HARMLESS and PARTIAL not in name]:
        raise InputError(
            f"{folder.path} is no run folder and holds other files, such as {foreign[0]}. "
            "Give a new or empty folder as --out."
        )
    stored = folder.manifest() if folder.exists() else {}
    if stored and (other := stored["identity"]["command"]) != command:
        raise InputError(f"{folder.path} holds a run of `cafenet {other}`. Give another --out.")
    return stored


def refuse_other_run(folder: RunFolder, manifest: dict[str, Any]) -> None:
    """Settings of a phase that has stored nothing yet may still change."""
    if not (stored := begun_run(folder, manifest["identity"]["command"])):
        return
    now, before = flatten(manifest["recipe"]), flatten(stored["recipe"])
    # Where both runs know what a loss or a metric computes, its name does not count.
    ours, theirs = manifest.get("computes", {}), stored.get("computes", {})
    computed = {
        role: (values, theirs[role])
        for role, values in ours.items()
        if values and theirs.get(role) and ours.get(CONTEXT) == theirs.get(CONTEXT)
    }
    differences = [
        f"the {key} (there: {before.get(key, stored['identity'][key])}; "
        f"here: {_describe(now.get(key, value), before.get(key))})"
        for key, value in manifest["identity"].items()
        if value != stored["identity"].get(key, value)
        and not (computed.get(key) and key != "model")
    ]
    differences = differences or [
        f"what the {role} computes" for role, both in computed.items() if not _agree(*both)
    ]
    free = [*MACHINE_KEYS, *_COMPARED_BY_CONTENT, *_unstarted_keys(folder, now)]
    differences += [
        f"{key} (there: {before[key]}; here: {value})"
        for key, value in now.items()
        if key not in free and before.get(key, value) != value
    ]
    if not differences and stored["base"].get("widths") != manifest["base"].get("widths"):
        differences.append("the model's width groups, which another tracing rule has changed")
    if differences:
        # The seed decides our splits, and other data brings other defaults. Name the causes first.
        differences.sort(
            key=lambda difference: not difference.startswith(("seed", "the ", "what "))
        )
        raise InputError(
            f"{folder.path} holds a run that differs in {', '.join(differences[:4])}. "
            "Give another --out, or the same settings to continue that run."
        )


def _agree(now: list[float], before: list[float]) -> bool:
    """Another machine rounds otherwise."""
    return len(now) == len(before) and math.dist(now, before) <= 1e-3 * math.hypot(*before) + 1e-6


def _describe(value: Any, before: Any) -> str:
    return f"{value}, with other contents" if value == before else str(value)


def _unstarted_keys(folder: RunFolder, settings: Flat) -> list[str]:
    if folder.result():
        return []
    trained = {
        path.stem.partition("-")[0] for path in folder.checkpoint_path("any").parent.glob("[!.]*")
    }
    has_scores = bool(folder.stages() or folder.lines(CANDIDATES))
    started = {
        # Scores outlive a deleted checkpoint, and would pass for those of the next supernet.
        "supernet": "supernet" in trained or has_scores or bool(folder.searches()),
        "search": has_scores,
        "trial": "search" in trained or folder.manifest()["identity"]["command"] != "run",
        "retrain": "retrain" in trained,
    }
    return [
        key
        for key in settings
        if not started.get(key.partition(".")[0], True) and key not in _SCHEDULE_KEYS
    ]
