"""Judge whole networks by training each briefly."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePath

from torch import nn

from cafenet.engine.hardware import Runtime
from cafenet.engine.steps import PlainStep
from cafenet.engine.trainer import Trainer
from cafenet.engine.writer import RunWriter
from cafenet.errors import InputError, TrainingDiverged
from cafenet.methods.footprint import footprint
from cafenet.methods.replay import Record, ReplayLog
from cafenet.methods.request import Request, open_run
from cafenet.progress import Advance, Progress
from cafenet.recipes.reading import validate
from cafenet.recipes.schema import Recipe, SearchSettings
from cafenet.runs.folder import CANDIDATES, RunFolder
from cafenet.runs.manifest import new_manifest
from cafenet.seeding import derive_seed, seeded
from cafenet.tasks.images.defaults import KEYS_OF_THE_SIZE
from cafenet.tasks.images.sets import Data
from cafenet.tasks.images.task import ImageTask, ImageTasks
from cafenet.zoo import create_model
from cafenet.zoo.names import parse_name
from cafenet.zoo.sources import is_users_code


def trial_score(
    name: str,
    model: nn.Module,
    task: ImageTask,
    seed: int,
    runtime: Runtime,
    writer: RunWriter | None = None,
) -> float:
    trainer = Trainer(name, model, task, task.settings, seed, runtime, writer)
    trainer.train(PlainStep(model, task))
    trainer.recalibrate_batch_norm(model)
    # The ranks must agree on the winner, and their rounding may differ.
    with seeded(seed):
        return runtime.ranks.from_leader(lambda: task.evaluate(model.eval()))


class Trials:
    """Of the zoo's models, by name. Each rank trains its own."""

    def __init__(
        self, request: Request, recipe: Recipe, data: Data, runtime: Runtime, writer: RunWriter
    ) -> None:
        self.recipe, self.data, self.writer, self.progress = recipe, data, writer, runtime.progress
        self._request, self._alone = request, Runtime(runtime.hardware)
        self._log = ReplayLog(
            writer, runtime.ranks, PurePath(CANDIDATES), lambda line: line["model"]
        )
        self._tasks: dict[int | None, ImageTasks] = {}

    def judge(self, names: Sequence[str], advance: Advance) -> list[Record]:
        """Each model's cost, and its accuracy on validation images as `score`."""
        known = self._log.known
        for _ in self._log.records(names, self._trial):
            advance(len(known), f"best {max(each['score'] for each in known.values()):.2f}%")
        return [known[name] for name in names]

    def accuracy(self, name: str, task: ImageTask, seed: int) -> float:
        """A diverged model gets 0."""
        with seeded(seed):
            model = self.create(name)
        try:
            return round(trial_score(name, model, task, seed, self._alone), 4)
        except TrainingDiverged:
            return 0.0

    def tasks_for(self, name: str) -> ImageTasks:
        """At the resolution that `name` gives. Only the last one is kept in memory."""
        parsed, request, hardware = parse_name(name), self._request, self._alone.hardware
        # A resolution in the base model's name may have yielded to images.size.
        has_own_side = "resolution" in name.removeprefix(self.recipe.model).lower()
        if (side := parsed.resolution if parsed and has_own_side else None) not in self._tasks:
            recipe, data, self._tasks = self.recipe, self.data, {}
            if side:
                stored = {
                    key: request.stored[key] for key in request.stored.keys() - KEYS_OF_THE_SIZE
                }
                given = request.given | {"images.size": side}
                request = replace(request, given=given, model=name, stored=stored, manifest={})
                recipe, data = request.load(Progress(quiet=True))
            self._tasks[side] = ImageTasks(
                data, recipe, request.objective, hardware.device, hardware.memory_format
            )
        return self._tasks[side]

    def create(self, name: str) -> nn.Module:
        return create_model(name, len(self.data.classes), in_channels=self.data.shape[0])

    def _trial(self, name: str) -> Record:
        started, tasks = time.perf_counter(), self.tasks_for(name)
        by_accuracy = SearchSettings(metric="accuracy", batch_size=tasks.recipe.search.batch_size)
        task = tasks.for_search(self.recipe.trial, by_accuracy)
        score = self.accuracy(name, task, derive_seed(self.recipe.seed, "trial"))
        costs = footprint(self.create(name), tasks.data.shape, self.recipe.retrain.batch_size)
        return {"model": name, **costs, "score": score, "seconds": time.perf_counter() - started}


@contextmanager
def open_trials(
    command: str, request: Request, folder: RunFolder, quiet: bool = False
) -> Iterator[Trials]:
    with open_run(command, request, folder, quiet) as (request, runtime, writer):
        asked = validate(request.settings())
        if asked.weights:
            raise InputError(f"`cafenet {command}` trains from scratch, and takes no weights.")
        if parse_name(asked.model) is None:
            if not is_users_code(asked.model):
                create_model(asked.model)  # Its message for a mistyped name has the nearest one.
            raise InputError(
                f"`cafenet {command}` takes the zoo's models and their searches, not {asked.model}."
            )
        recipe, data = request.load(runtime.progress)
        if not data.has_pixels:
            raise InputError(f"`cafenet {command}` needs pictures, and the data holds floats.")
        if command == "scale" and data.shape[1] != data.shape[2]:
            raise InputError("`cafenet scale` scales square pictures. Set images.size.")
        model = create_model(recipe.model, len(data.classes), in_channels=data.shape[0])
        base = footprint(model, data.shape, recipe.retrain.batch_size)
        manifest = new_manifest(
            command, recipe, {"model": recipe.model, "data": data.fingerprint}, base
        )
        writer.claim(
            manifest
            | request.origin()
            | {"classes": data.classes, "hardware": str(runtime.hardware)}
        )
        runtime.progress.say(f"{recipe.model}: {runtime.hardware}; writing to {folder.path}")
        yield Trials(request, recipe, data, runtime, writer)
