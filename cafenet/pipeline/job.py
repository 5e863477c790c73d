"""A checked setup together with its locked run folder and its hardware."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import Any

import torch

from cafenet.data.sets import Part
from cafenet.errors import InputError
from cafenet.latency.profile import Profile, find_profile
from cafenet.pipeline.setup import (
    Request,
    Setup,
    named_settings,
    search_split,
    set_up,
)
from cafenet.progress import Progress
from cafenet.recipes.reading import stored_settings, validate
from cafenet.recipes.schema import Recipe
from cafenet.runs.folder import MANIFEST, PROFILE, RunFolder
from cafenet.runs.manifest import refuse_other_run
from cafenet.runs.network_files import model_to_use
from cafenet.runs.writer import RunWriter
from cafenet.training.hardware import Hardware, is_available
from cafenet.training.loop import Trainer
from cafenet.training.ranks import Ranks, is_leader
from flops.budget import format_costs, format_count
from supernet.network import Supernet


@dataclass(frozen=True)
class Job:
    setup: Setup
    trainer: Trainer
    writer: RunWriter

    @cached_property
    def search_parts(self) -> tuple[Part, Part]:
        """The supernet's training images, and the validation images."""
        train, validation = search_split(self.setup.recipe, self.setup.data)
        return train, validation.in_memory().to(self.trainer.hardware.device)


@contextmanager
def open_run(asked: Recipe, folder: RunFolder) -> Iterator[tuple[Hardware, Ranks, RunWriter]]:
    """The folder is not yet locked or written to."""
    hardware = Hardware.choose(asked.device, asked.precision)
    with (
        closing(Ranks.joined(hardware.device)) as ranks,
        closing(RunWriter(folder, ranks)) as writer,
    ):
        writer.refuse_foreign()
        yield hardware, ranks, writer


@contextmanager
def open_job(request: Request, folder: RunFolder, quiet: bool = False) -> Iterator[Job]:
    """Nothing is written until the whole request has proved good."""
    asked, progress = validate(named_settings(request)), Progress(quiet or not is_leader())
    with open_run(asked, folder) as (hardware, ranks, writer):

        def profile_of(
            manifest: dict[str, Any], recipe: Recipe, net: Supernet, example: torch.Tensor
        ) -> Profile | None:
            # Checked again under the lock; now, so that no profile is measured in vain.
            writer.read(lambda folder: refuse_other_run(folder, manifest))
            stored = folder.path / PROFILE
            return ranks.from_leader(lambda: find_profile(stored, recipe, net, example, progress))

        begun = writer.read(lambda folder: folder.manifest() if folder.exists() else {})
        setup = set_up(request, progress, begun, profile_of)
        recipe, manifest, data = setup.recipe, setup.manifest, setup.data
        trainings = (recipe.supernet, recipe.retrain, recipe.trial)
        least_batch = min(*(each.batch_size for each in trainings), len(data.train) // 2)
        if least_batch < 2 * ranks.size:
            raise InputError(f"Batches of {least_batch} leave fewer than 2 images for each rank.")

        writer.claim(manifest, recipe.tensorboard)
        for module in (setup.model, setup.net) if ranks.size > 1 else ():
            # A module of the user's may hold other random weights on each rank.
            module.load_state_dict(ranks.from_leader(module.state_dict))
        hardware = hardware.suited_to(setup.model, setup.example)
        if not writer.read(RunFolder.result):
            writer.write_json(MANIFEST, manifest | {"hardware": str(hardware)})
        if setup.goal.profile and not writer.has(PROFILE):
            writer.write_json(PROFILE, setup.goal.profile.model_dump())
        setup = replace(setup, data=replace(data, train=data.train.to(hardware.device)))
        progress.say(
            f"{recipe.model}: {format_count(manifest['base']['flops'])} FLOPs (multiply-adds), "
            f"budget {format_costs(setup.goal.limits)}, {len(setup.net.groups)} width groups; "
            f"{len(data.train):,} training examples; {hardware}; writing to {folder.path}"
        )
        yield Job(setup, Trainer.of(recipe, hardware, ranks, progress, writer), writer)


def reopen_job(
    path: str | PathLike[str], request: Request, quiet: bool = False
) -> AbstractContextManager[Job]:
    folder = RunFolder(path)
    return open_job(continuing(folder, request), folder, quiet)


def continuing(folder: RunFolder, request: Request) -> Request:
    """The stored run's settings, under those of `request`. The device is chosen anew."""
    stored = stored_settings(folder.width_run()["recipe"])
    settings = {
        key: value
        for key, value in stored.items()
        if key != "device" and (key != "latency.device" or is_available(value))
    } | request.settings
    given = request.settings.get("model") if request.model is None else request.model
    return replace(request, settings=settings, model=model_to_use(stored["model"], given))
