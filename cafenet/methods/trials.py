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
from cafenet.methods.scoring import score_of
from cafenet.methods.sources import Phases, load_images
from cafenet.progress import Advance
from cafenet.recipes.reading import is_users_data
from cafenet.recipes.schema import Recipe, SearchSettings
from cafenet.runs.folder import CANDIDATES, RunFolder
from cafenet.runs.manifest import new_manifest
from cafenet.seeding import derive_seed, seeded
from cafenet.tasks.data_file import UserData
from cafenet.tasks.dry_run import dry_run
from cafenet.tasks.images.loaders import ImageLoaders
from cafenet.tasks.images.settings import KEYS_OF_THE_SIZE
from cafenet.tasks.loader import Loader
from cafenet.tasks.task import Task
from cafenet.zoo import create_model
from cafenet.zoo.names import parse_name
from cafenet.zoo.sources import is_users_code


def trial_score(
    name: str,
    model: nn.Module,
    task: Task,
    phases: Phases,
    recipe: Recipe,
    seed: int,
    runtime: Runtime,
    writer: RunWriter | None = None,
) -> float:
    """Trained by the recipe's `trial` settings, and scored by those of its `search`."""
    task = phases.for_training(task, recipe.trial, seed, holds_out=True)
    trainer = Trainer(name, model, task, recipe.trial, seed, runtime, writer)
    trainer.train(PlainStep(model, task))
    trainer.recalibrate_batch_norm(model)
    held_out = phases.held_out(recipe.search.batch_size)
    # The ranks must agree on the winner, and their rounding may differ.
    with seeded(seed):
        return runtime.ranks.from_leader(
            lambda: score_of(task.eval_mode(model), task, held_out, recipe.search)
        )


class Trials:
    """Of the zoo's models, by name. Each rank trains its own."""

    def __init__(
        self, request: Request, images: ImageLoaders, runtime: Runtime, writer: RunWriter
    ) -> None:
        self.recipe, self.data, self.writer = images.recipe, images.data, writer
        self.progress, self._request, self._alone = (
            runtime.progress,
            request,
            Runtime(runtime.hardware),
        )
        self._log = ReplayLog(
            writer, runtime.ranks, PurePath(CANDIDATES), lambda line: line["model"]
        )
        self._images = replace(images, shard=(0, 1))
        self._resized: dict[int, ImageLoaders] = {}

    def judge(self, names: Sequence[str], advance: Advance) -> list[Record]:
        """Each model's cost, and its accuracy on validation images as `score`."""
        known = self._log.known
        for _ in self._log.records(names, self._trial):
            advance(len(known), f"best {max(each['score'] for each in known.values()):.2f}%")
        return [known[name] for name in names]

    def images_for(self, name: str) -> ImageLoaders:
        """At the resolution that `name` gives. Only the last one is kept in memory."""
        parsed, request = parse_name(name), self._request
        # A resolution in the base model's name may have yielded to images.size.
        has_own_side = "resolution" in name.removeprefix(self.recipe.model).lower()
        if not (side := parsed and has_own_side and parsed.resolution):
            return self._images
        if side not in self._resized:
            stored = {key: request.stored[key] for key in request.stored.keys() - KEYS_OF_THE_SIZE}
            given = request.given | {"images.size": side}
            request = replace(request, given=given, model=name, stored=stored, manifest={})
            self._resized = {side: load_images(request, self._alone)[1]}
        return self._resized[side]

    def create(self, name: str) -> nn.Module:
        return create_model(name, len(self.data.classes), in_channels=self.data.shape[0])

    def _trial(self, name: str) -> Record:
        """A diverged model gets an accuracy of 0."""
        started, images, runtime = time.perf_counter(), self.images_for(name), self._alone
        recipe, seed = images.recipe, derive_seed(self.recipe.seed, "trial")
        by_accuracy = SearchSettings(metric="accuracy", batch_size=recipe.search.batch_size)
        recipe = recipe.model_copy(update={"search": by_accuracy})
        with seeded(seed):
            model = self.create(name)
        batches = Loader(images.held_out(by_accuracy.batch_size), "val", runtime.hardware.device)
        task = dry_run(
            model,
            batches,
            batches,
            UserData(),
            calibration_examples=1,
            seed=seed,
            is_trained=False,
            trains=True,
            deadline=None,
            ranks=runtime.ranks,
        )
        try:
            score = round(trial_score(name, model, task, images, recipe, seed, runtime), 4)
        except TrainingDiverged:
            score = 0.0
        costs = footprint(self.create(name), images.data.shape, self.recipe.retrain.batch_size)
        return {"model": name, **costs, "score": score, "seconds": time.perf_counter() - started}


@contextmanager
def open_trials(request: Request, folder: RunFolder, quiet: bool = False) -> Iterator[Trials]:
    with open_run(request, folder, quiet) as (request, runtime, writer):
        asked, command = request.recipe(), request.command
        assert writer
        if asked.weights:
            raise InputError(f"`cafenet {command}` trains from scratch, and takes no weights.")
        if parse_name(asked.model) is None:
            if not is_users_code(asked.model):
                create_model(asked.model)  # Its message for a mistyped name has the nearest one.
            raise InputError(
                f"`cafenet {command}` takes the zoo's models and their searches, not {asked.model}."
            )
        if is_users_data(asked.data):
            raise InputError(f"`cafenet {command}` needs pictures that it reads itself.")
        images = load_images(request, runtime)[1]
        recipe, data = images.recipe, images.data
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
        yield Trials(request, images, runtime, writer)
