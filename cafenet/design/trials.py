"""Judge whole networks by training each briefly. The ranks take turns; a resumed run replays."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import PurePath
from typing import Any

from torch import nn

from cafenet.data.sets import Data, Part
from cafenet.design.footprint import footprint
from cafenet.errors import InputError, TrainingDiverged
from cafenet.pipeline.job import open_run
from cafenet.pipeline.setup import Request, named_settings, recipe_and_data, search_split
from cafenet.progress import Advance, Progress
from cafenet.recipes.reading import validate
from cafenet.runs import FORMAT
from cafenet.runs.folder import CANDIDATES, MANIFEST, RunFolder
from cafenet.runs.manifest import versions
from cafenet.runs.writer import RunWriter
from cafenet.seeding import derive_seed, seeded
from cafenet.training.hardware import Hardware
from cafenet.training.loop import NoJournal, Trainer
from cafenet.training.objective import accuracy, mean_over
from cafenet.training.ranks import Ranks, is_leader
from cafenet.training.steps import PlainStep
from cafenet.zoo import create_model
from cafenet.zoo.names import parse_name
from cafenet.zoo.sources import is_users_code

Record = dict[str, Any]


class Trials:
    def __init__(
        self,
        request: Request,
        hardware: Hardware,
        ranks: Ranks,
        writer: RunWriter,
        progress: Progress,
    ) -> None:
        self._request, self._hardware, self._ranks = request, hardware, ranks
        self.writer, self.progress = writer, progress
        self.recipe, self.data = self._loaded = recipe_and_data(request, progress)
        self._resolution: int | None = None

    @cached_property
    def _known(self) -> dict[str, Record]:
        lines = self.writer.read(lambda folder: folder.lines(CANDIDATES))
        return {line["model"]: line for line in lines}

    def judge(self, names: Sequence[str], advance: Advance) -> list[Record]:
        """Each model's cost, and its accuracy on validation images as `score`."""
        missing = [name for name in dict.fromkeys(names) if name not in self._known]
        for records in self._ranks.in_turns(self._trial, missing):
            self.writer.append_lines(PurePath(CANDIDATES), records)
            self._known.update({record["model"]: record for record in records})
            advance(
                len(self._known), f"best {max(each['score'] for each in self._known.values()):.2f}%"
            )
        return [self._known[name] for name in names]

    def accuracy(self, name: str, train: Part, test: Part, seed: int) -> float:
        """After training by the `trial` settings, on this rank alone. A diverged model gets 0."""
        recipe, hardware = self._loaded[0], self._hardware
        with seeded(seed):
            model: nn.Module = hardware.place(self.create(name))
        trainer = Trainer.of(recipe, hardware, Ranks(), Progress(quiet=True), NoJournal())
        step = PlainStep(model, self._request.objective.loss(recipe.trial.label_smoothing))
        try:
            trainer.train(name, model, step, train.to(hardware.device), recipe.trial, seed)
        except TrainingDiverged:
            return 0.0
        trainer.settle_statistics(model, train, recipe.trial)
        batches = trainer.batcher.plain(test, recipe.search.batch_size)
        return round(mean_over(model.eval(), batches, accuracy), 4)

    def data_for(self, name: str) -> Data:
        """At the resolution that `name` gives. Only the last one is kept in memory."""
        parsed = parse_name(name)
        if parsed and parsed.resolution not in (None, self._resolution):
            request = replace(self._request, settings=self._request.settings | {"model": name})
            self._loaded, self._resolution = (
                recipe_and_data(request, Progress(quiet=True)),
                parsed.resolution,
            )
        return self._loaded[1]

    def create(self, name: str) -> nn.Module:
        return create_model(name, len(self.data.classes), in_channels=self.data.shape[0])

    def _trial(self, name: str) -> Record:
        started, data = time.perf_counter(), self.data_for(name)
        score = self.accuracy(
            name, *search_split(self.recipe, data), derive_seed(self.recipe.seed, "trial")
        )
        costs = footprint(self.create(name), data.shape, self.recipe.retrain.batch_size)
        return {"model": name, **costs, "score": score, "seconds": time.perf_counter() - started}


@contextmanager
def open_trials(
    command: str, request: Request, folder: RunFolder, quiet: bool = False
) -> Iterator[Trials]:
    request, progress = (
        replace(request, settings=named_settings(request)),
        Progress(quiet or not is_leader()),
    )
    asked = validate(request.settings)
    if asked.weights:
        raise InputError(f"`cafenet {command}` trains from scratch, and takes no weights.")
    if parse_name(asked.model) is None:
        if not is_users_code(asked.model):
            create_model(asked.model)  # Its message for a mistyped name has the nearest one.
        raise InputError(
            f"`cafenet {command}` takes the zoo's models and their searches, not {asked.model}."
        )
    with open_run(asked, folder) as (hardware, ranks, writer):
        trials = Trials(request, hardware, ranks, writer, progress)
        recipe, data = trials.recipe, trials.data
        if not data.has_pixels:
            raise InputError(f"`cafenet {command}` needs pictures, and the data holds floats.")
        if command == "scale" and data.shape[1] != data.shape[2]:
            raise InputError("`cafenet scale` scales square pictures. Set images.size.")
        manifest = {
            "format": FORMAT,
            "recipe": recipe.model_dump(),
            "identity": {"command": command, "model": recipe.model, "data": data.fingerprint},
            "classes": data.classes,
            "base": footprint(trials.create(recipe.model), data.shape, recipe.retrain.batch_size),
            "hardware": str(hardware),
            "versions": versions(),
        }
        writer.claim(manifest)
        writer.write_json(MANIFEST, manifest)
        progress.say(
            f"{recipe.model}: {len(data.train):,} training examples of {recipe.data}, at "
            f"{data.shape[1]} by {data.shape[2]} pixels; {hardware}; writing to {folder.path}"
        )
        yield trials
