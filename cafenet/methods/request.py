"""What the user asked for, and how it meets the run that a folder already holds."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from cafenet.engine.hardware import Hardware, Runtime, is_available
from cafenet.engine.writer import RunWriter
from cafenet.files import user_path
from cafenet.progress import Progress
from cafenet.recipes.reading import BUNDLED, Flat, read_recipe, stored_settings, validate
from cafenet.recipes.schema import Recipe
from cafenet.recipes.yielding import overridden
from cafenet.runs.folder import RunFolder
from cafenet.runs.manifest import begun_run
from cafenet.runs.migration import completed, was_begun_with
from cafenet.tasks.images.loading import DataSource, describe_data
from cafenet.tasks.images.preparing import recipe_and_data
from cafenet.tasks.images.sets import Data
from cafenet.tasks.objective import Objective
from cafenet.zoo.names import parse_name
from cafenet.zoo.network_files import model_to_use
from cafenet.zoo.sources import ModelSource, describe
from cafenet.zoo.weights import PRETRAINED

# A new value of each key calls for the defaults that suit it, in place of the stored ones.
_DEPENDENT_KEYS = {"search.flops_exponent": ["search.metric"]} | {
    f"{section}.optimizer": [f"{section}.lr", f"{section}.weight_decay"]
    for section in ("supernet", "retrain", "trial")
}


@dataclass(frozen=True)
class Request:
    given: Flat
    """The user's own settings. `model` and `data`, where set, win over them."""
    model: ModelSource | None = None
    data: DataSource | None = None
    objective: Objective = field(default_factory=Objective)
    bundled: str | None = None
    """The bundled recipe that the user named."""
    preset: Flat = field(default_factory=dict)
    """What a bundled recipe or the command supplies. A begun run's `stored` settings replace it."""
    stored: Flat = field(default_factory=dict)
    manifest: dict[str, Any] = field(default_factory=dict)
    """Of the run that is continued."""

    def with_recipe(self, recipe: str | os.PathLike[str] | None) -> "Request":
        """Without a recipe, only the digits get the digits' one."""
        if recipe is None:
            data = self.given.get("data", "digits") if self.data is None else self.data
            is_digits = isinstance(data, str) and data == "digits"
            return replace(self, preset=read_recipe("digits") | self.preset) if is_digits else self
        if os.fspath(recipe) in BUNDLED:
            preset = self.preset | read_recipe(recipe)
            if self.given.get("search.trained_finalists"):
                preset.pop("retrain.inherit", None)  # They are trained from scratch.
            return replace(self, bundled=os.fspath(recipe), preset=preset)
        own = read_recipe(recipe)
        if _resolution_in(self.given.get("model") if self.model is None else self.model):
            own.pop("images.size", None)  # An option wins over a recipe.
        return replace(self, given=own | self.given)

    def continuing(self, manifest: dict[str, Any]) -> "Request":
        """With the stored run's settings under the user's own. The device is chosen anew."""
        given, before = self.given, completed(manifest["recipe"])
        if self.bundled and not was_begun_with(manifest, self.bundled, self._named(given)):
            given = overridden(self.preset, given)
        stale = ["device", *([] if is_available(before["latency.device"]) else ["latency.device"])]
        for key, dependents in _DEPENDENT_KEYS.items():
            stale += dependents if given.get(key, before[key]) != before[key] else []
        model = model_to_use(
            before["model"], given.get("model") if self.model is None else self.model
        )
        if _resolution_in(model) not in (None, _resolution_in(before["model"])):
            stale.append("images.size")
        stored = {key: value for key, value in stored_settings(before).items() if key not in stale}
        return replace(self, given=given, model=model, stored=stored, manifest=manifest)

    def settings(self) -> Flat:
        return self._named(overridden(self.preset | self.stored, self.given))

    def load(self, progress: Progress) -> tuple[Recipe, Data]:
        expected = self.manifest.get("identity", {}).get("data")
        return recipe_and_data(self.settings(), self.data, progress, expected)

    def origin(self) -> Flat:
        """What a manifest records of the recipe that its run began with."""
        if self.manifest:
            return {key: self.manifest[key] for key in self.manifest.keys() & {"bundled"}}
        return {"bundled": self.bundled or ("digits" if "data" in self.preset else None)}

    def _named(self, settings: Flat) -> Flat:
        """With the names that a run records for the model, the data and other files."""
        settings = dict(settings)
        for key, source, name in (
            ("model", self.model, describe),
            ("data", self.data, describe_data),
        ):
            if source is not None or isinstance(settings.get(key), str):
                settings[key] = name(settings[key] if source is None else source)  # type: ignore[arg-type]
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
    command: str, request: Request, folder: RunFolder, quiet: bool, must_exist: bool = False
) -> Iterator[tuple[Request, Runtime, RunWriter]]:
    """The request, as it continues the folder's run. The folder is not yet locked or written to."""
    asked = validate({key: request.settings().get(key, "auto") for key in ("device", "precision")})
    runtime = Runtime.start(asked.device, asked.precision, quiet)
    with closing(RunWriter(folder, runtime.ranks)) as writer:
        if must_exist:
            writer.read(RunFolder.width_run)
        if manifest := writer.read(lambda folder: begun_run(folder, command)):
            request = request.continuing(manifest)
        asked = validate(request.settings())
        hardware = Hardware.choose(asked.device, asked.precision)
        yield request, replace(runtime, hardware=hardware), writer
