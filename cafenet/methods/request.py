"""What the user asked for, and how it meets the run that a folder already holds."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from cafenet.engine.hardware import Runtime, is_available
from cafenet.engine.writer import RunWriter
from cafenet.errors import InputError
from cafenet.files import user_path
from cafenet.recipes.reading import (
    BUNDLED,
    Flat,
    flatten,
    is_users_data,
    read_recipe,
    refuse_unused,
    stored_settings,
    validate,
)
from cafenet.recipes.schema import OWN_LOADERS, TRAINING_SECTIONS, Recipe, keys_of
from cafenet.runs.folder import RunFolder
from cafenet.runs.manifest import begun_run
from cafenet.seeding import seeded
from cafenet.tasks.data_file import UserData
from cafenet.tasks.images.loading import DataSource, describe_data
from cafenet.zoo.names import parse_name
from cafenet.zoo.network_files import model_to_use
from cafenet.zoo.sources import ModelSource, describe
from cafenet.zoo.trained import RunNetwork
from cafenet.zoo.weights import PRETRAINED

# A new value of each key calls for the defaults that suit it, in place of the stored ones.
_DEPENDENT_KEYS = {"search.flops_exponent": ["search.metric"]} | {
    f"{section}.optimizer": [f"{section}.lr", f"{section}.weight_decay"]
    for section in TRAINING_SECTIONS
}


@dataclass(frozen=True)
class Request:
    """Its settings are the `defaults`, then those that a begun run has `stored`, then `given`."""

    given: Flat
    """The user's own settings. `model` and `images`, where set, win over them."""
    command: str = "run"
    model: ModelSource | None = None
    images: DataSource | None = None
    own: UserData = field(default_factory=UserData)
    """The user's loaders and functions."""
    network: RunNetwork | None = None
    """A finished run's, which takes the place of the model that the settings name."""
    bundled: str | None = None
    """The bundled recipe that the user named."""
    defaults: Flat = field(default_factory=dict)
    stored: Flat = field(default_factory=dict)
    manifest: dict[str, Any] = field(default_factory=dict)
    """Of the run that is continued."""

    def with_recipe(self, recipe: str | os.PathLike[str] | None) -> "Request":
        """Without a recipe, only the digits get the digits' one."""
        if recipe is None:
            if self.settings().get("data", "digits") != "digits":
                return self
            digits = read_recipe("digits")
            if self.command == "shrink":
                digits = {key: digits[key] for key in digits if key.startswith("augment.")}
            return replace(self, defaults=digits | self.defaults)
        if os.fspath(recipe) in BUNDLED:
            defaults = self.defaults | read_recipe(recipe)
            return replace(self, bundled=os.fspath(recipe), defaults=defaults)
        own = read_recipe(recipe)
        if _resolution_in(self.given.get("model") if self.model is None else self.model):
            own.pop("images.size", None)  # An option wins over a recipe.
        return replace(self, given=own | self.given)

    def continuing(self, manifest: dict[str, Any]) -> "Request":
        """With the stored run's settings under the user's own. The device is chosen anew."""
        given, before = self.given, flatten(manifest["recipe"])
        if self.bundled not in (None, manifest.get("bundled")):
            given = self.defaults | given  # So that what it sets otherwise is refused.
        stale = ["device", *([] if is_available(before["latency.device"]) else ["latency.device"])]
        for key, dependents in _DEPENDENT_KEYS.items():
            stale += dependents if key in given and given[key] != before.get(key) else []
        model = model_to_use(
            before["model"], given.get("model") if self.model is None else self.model
        )
        if _resolution_in(model) not in (None, _resolution_in(before["model"])):
            stale.append("images.size")
        if is_users_data(before["data"]) and "data" not in self._named(given):
            raise InputError(
                f"The data of this run is your own ({before['data']}), and CafeNet runs no code "
                "that only a run names. Give it again: --data FILE.py:NAME, or data= in Python."
            )
        kept = set(keys_of(self.command)).difference(stale)
        stored = {key: value for key, value in stored_settings(before).items() if key in kept}
        return replace(self, given=given, model=model, stored=stored, manifest=manifest)

    def settings(self) -> Flat:
        return self._named(self.defaults | self.stored | self.given)

    def recipe(self) -> Recipe:
        return validate(self.settings(), self.command)

    def origin(self) -> Flat:
        """What a manifest records of the recipe that its run began with."""
        if self.manifest:
            return {"bundled": self.manifest.get("bundled")}
        return {"bundled": self.bundled or ("digits" if "data" in self.defaults else None)}

    def _named(self, settings: Flat) -> Flat:
        """With the names that a run records for the model, the data and other files."""
        settings = dict(settings)
        if self.model is not None or isinstance(settings.get("model"), str):
            settings["model"] = describe(settings["model"] if self.model is None else self.model)
        if self.own.train is not None:
            settings["data"] = OWN_LOADERS
        elif self.images is not None:
            settings["data"] = describe_data(self.images)
        elif isinstance(data := settings.get("data"), str) and not is_users_data(data):
            settings["data"] = describe_data(data)
        is_set = (self.stored | self.given).get("images.size")
        if not is_set and (resolution := _resolution_in(settings.get("model"))):
            settings["images.size"] = resolution
        for key in ("weights", "latency.profile"):
            if isinstance(path := settings.get(key), str) and path != PRETRAINED:
                settings[key] = str(user_path(path).absolute())
        return settings


def _resolution_in(model: ModelSource | None) -> int | None:
    zoo = parse_name(describe(model)) if isinstance(model, str) else None
    return zoo.resolution if zoo else None


@contextmanager
def open_run(
    request: Request, folder: RunFolder | None, quiet: bool, must_exist: bool = False
) -> Iterator[tuple[Request, Runtime, RunWriter | None]]:
    """The request, as it continues the folder's run. The folder is not yet locked or written to.

    The caller's random streams, gradient mode and current device are as before when the block ends.
    """
    asked = validate({"device": request.settings().get("device", "auto")})
    runtime = Runtime.start(asked.device, asked.precision, quiet)
    with ExitStack() as stack:
        writer = stack.enter_context(closing(RunWriter(folder, runtime.ranks))) if folder else None
        if writer and must_exist:
            writer.read(RunFolder.width_run)
        if writer and (manifest := writer.read(lambda folder: begun_run(folder, request.command))):
            request = request.continuing(manifest)
        asked = request.recipe()
        refuse_unused(request.settings(), request.given)
        if asked.tensorboard and not folder:
            raise InputError("tensorboard=true writes into the run folder, so it needs `out`.")
        runtime = Runtime.start(asked.device, asked.precision, quiet, asked.capture)
        stack.enter_context(runtime.hardware.as_current())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(seeded(asked.seed))
        yield request, runtime, writer
