"""The stages: bin, train the supernet, search, narrow. Finished work is read back, not redone."""

import copy
from dataclasses import dataclass
from pathlib import PurePath

from cafenet.pipeline.job import Job
from cafenet.pipeline.searching import Found, Search
from cafenet.pipeline.spaces import binned_space, named, plan_stages, width_sampler
from cafenet.runs import FORMAT
from cafenet.runs.folder import STAGES, WIDTHS, RunFolder
from cafenet.seeding import derive_seed
from cafenet.training.supernet_steps import supernet_step
from search.stages import Stage
from supernet.network import Supernet

_SORTING_IMAGES = 384
_SORTING_BATCH = 8


@dataclass(frozen=True)
class Searched:
    winners: list[Found]
    net: Supernet
    """The last stage's, in which the winner was scored."""


def first_supernet(job: Job) -> Supernet:
    stage = _schedule(job)[0]
    net = copy.deepcopy(job.setup.net)
    net._rebin(stage.bin_size)
    # A checkpoint brings its own order.
    if job.setup.recipe.weights and not job.writer.read(
        lambda folder: folder.checkpoint_path("supernet-1").exists()
    ):
        _sort_channels(job, net)
    _train(job, net, stage)
    return net


def search_widths(job: Job) -> Searched:
    winners: list[Found] = job.writer.read(RunFolder.stages)
    net, settings = first_supernet(job), job.setup.recipe.search
    for stage in _schedule(job):
        starts = [job.setup.net.uniform(1.0)]
        if stage.number > 1:
            last = winners[stage.number - 2]
            starts.append(last["widths"])
            net = net._narrowed_around(last["widths"], last["pattern"], stage.bin_size)
            _train(job, net, stage)
        if stage.number > len(winners):
            goal, is_final = job.setup.goal.within(stage.budget), stage.number == settings.stages
            search = Search(job, net, net.groups, goal, settings, PurePath(), stage.number)
            found = search.winner(f"Searching stage {stage.number}", starts, is_final)
            bins = {group.name: group.bin for group in net.groups}
            winners.append(
                {"budget": stage.budget, "bin_size": stage.bin_size, "bins": bins, **found}
            )
            if is_final:
                job.writer.write_json(WIDTHS, found["widths"])
            job.writer.write_json(STAGES, {"format": FORMAT, "stages": winners})
    return Searched(winners, net)


def _sort_channels(job: Job, net: Supernet) -> None:
    """All ranks take the first one's order, since their rounding may differ."""
    trainer, images = job.trainer, job.search_parts[0].drawn(_SORTING_IMAGES)
    with trainer.progress.task("Sorting channels by importance", 1):
        net.to(trainer.hardware.device).sort_channels(trainer.batcher.plain(images, _SORTING_BATCH))
    net.set_extra_state(trainer.ranks.from_leader(net.get_extra_state))


def _schedule(job: Job) -> list[Stage]:
    return plan_stages(job.setup.net, job.setup.recipe, job.setup.goal)


def _train(job: Job, net: Supernet, stage: Stage) -> None:
    recipe, trainer = job.setup.recipe, job.trainer
    settings = recipe.supernet
    if stage.number > 1:
        settings = settings.model_copy(update={"epochs": settings.later_epochs})
    space = binned_space(net.groups, recipe.space.min_ratio, job.setup.goal.within(stage.budget))
    step = supernet_step(
        trainer.hardware.place(net),
        job.setup.objective,
        width_sampler(net, space, settings.budget_share),
        named(net, space.candidate(0 * space.top)),
        trainer.ranks,
        settings,
    )
    name = f"supernet-{stage.number}"
    seed = derive_seed(recipe.seed, name)
    trainer.train(name, net, step, job.search_parts[0], settings, seed, settings.decay_unused)
