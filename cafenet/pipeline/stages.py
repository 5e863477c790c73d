"""The stages: bin, train the supernet, search, narrow. Finished work is read back, not redone."""

import copy
from dataclasses import dataclass
from typing import Any

from cafenet.pipeline.job import Job
from cafenet.pipeline.searching import search_stage
from cafenet.pipeline.spaces import binned_space, plan_stages, width_sampler
from cafenet.runs import FORMAT
from cafenet.runs.folder import STAGES, WIDTHS, RunFolder
from cafenet.seeding import derive_seed
from cafenet.training.steps import MinMinStep
from flops.budget import format_count
from search.space import BAND, Space
from search.stages import Stage
from supernet.network import Supernet


@dataclass(frozen=True)
class Found:
    stages: list[dict[str, Any]]
    net: Supernet
    """The last stage's, in which the winner was scored."""


def first_supernet(job: Job) -> Supernet:
    stage = _schedule(job)[0]
    net = copy.deepcopy(job.setup.net)
    net._rebin(stage.bin_size)
    _train(job, net, stage)
    return net


def search_widths(job: Job) -> Found:
    winners: list[dict[str, Any]] = job.writer.read(RunFolder.stages)
    net = first_supernet(job)
    for stage in _schedule(job):
        starts = [job.setup.net.uniform(1.0)]
        if stage.number > 1:
            last = winners[stage.number - 2]
            starts.append(last["widths"])
            net = net._narrowed_around(last["widths"], last["pattern"], stage.bin_size)
            _train(job, net, stage)
        if stage.number > len(winners):
            widths, score = search_stage(job, net, _space(job, net, stage), stage.number, starts)
            winners.append(
                {
                    "budget": {"flops": stage.budget},
                    "bin_size": stage.bin_size,
                    "bins": {group.name: group.bin for group in net.groups},
                    "widths": widths,
                    "flops": net.flops(widths),
                    "pattern": score.pattern,
                    "score": score.value,
                }
            )
            if stage.number == job.setup.recipe.search.stages:
                job.writer.write_json(WIDTHS, widths)
            job.writer.write_json(STAGES, {"format": FORMAT, "stages": winners})
            _announce(job, stage, net.flops(widths))
    return Found(winners, net)


def _schedule(job: Job) -> list[Stage]:
    return plan_stages(job.setup.net, job.setup.recipe, job.setup.budget)


def _space(job: Job, net: Supernet, stage: Stage) -> Space:
    return binned_space(net, job.setup.recipe.space.min_ratio, stage.budget)


def _train(job: Job, net: Supernet, stage: Stage) -> None:
    recipe, trainer = job.setup.recipe, job.trainer
    settings = recipe.supernet
    if stage.number > 1:
        settings = settings.model_copy(update={"epochs": settings.later_epochs})
    step = MinMinStep(
        trainer.hardware.place(net),
        job.setup.objective.loss(settings.label_smoothing),
        width_sampler(net, _space(job, net, stage), settings.budget_share),
        trainer.ranks,
    )
    name = f"supernet-{stage.number}"
    seed = derive_seed(recipe.seed, name)
    trainer.train(name, net, step, job.search_parts[0], settings, seed, settings.decay_unused)


def _announce(job: Job, stage: Stage, flops: int) -> None:
    shortfall = (
        " The steps allow no more; a lower space.align may." if flops < BAND * stage.budget else ""
    )
    job.trainer.progress.say(
        f"Stage {stage.number}: the winner has {format_count(flops)} FLOPs, "
        f"{flops / stage.budget:.1%} of {format_count(stage.budget)}.{shortfall}"
    )
