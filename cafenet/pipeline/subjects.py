"""Which widths a retraining is about: the run's winner, a further search's, or a file's."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cafenet.data.sources import digest
from cafenet.errors import InputError, as_input_error, did_you_mean
from cafenet.latency.profile import read_profile
from cafenet.pipeline.goal import Goal
from cafenet.pipeline.job import Job
from cafenet.pipeline.spaces import named
from cafenet.runs.folder import PROFILE, RunFolder, search_home
from cafenet.runs.widths_file import read_widths
from flops.budget import format_costs
from supernet.network import Widths


@dataclass(frozen=True)
class Subject:
    name: str
    widths: dict[str, int]
    goal: Goal
    origin: str
    """`stages`, `budget`, `front` or `file`."""


def searched_subjects(job: Job) -> list[Subject]:
    """Everything that a search of this run has found, its own winner first."""
    setup, stages = job.setup, job.writer.read(RunFolder.stages)
    subjects = []
    if len(stages) == setup.recipe.search.stages:
        subjects.append(Subject("winner", stages[-1]["widths"], setup.goal, "stages"))
    for search, record in job.writer.read(RunFolder.searches).items():
        profile, path = None, job.writer.path / search_home(search) / PROFILE
        if record["networks"] and "latency" in record["budget"]:
            profile = job.trainer.ranks.from_leader(
                partial(read_profile, path, setup.net, setup.example)
            )
        origin = "front" if record["identity"]["front"] else "budget"
        for name, found in record["networks"].items():
            subjects.append(
                Subject(name, found["widths"], Goal.of(setup.net, found["budget"], profile), origin)
            )
    return subjects


def chosen_subjects(job: Job, network: str | None, widths: Widths | Path | None) -> list[Subject]:
    """With neither given: the winner of each budget that was searched."""
    searched, path = searched_subjects(job), job.writer.path
    if network and widths is not None:
        raise InputError("Give either --network or --widths, not both.")
    if widths is not None:
        edited = _edited(job, widths)
        return [next((each for each in searched if each.widths == edited.widths), edited)]
    if network == "searched":
        network = (job.writer.read(RunFolder.result) or {}).get("name", "winner")
    names = [each.name for each in searched]
    if network and network not in names:
        raise InputError(
            f"No search of {path} has found {network!r}. {did_you_mean(network, names)}"
        )
    chosen = [
        each for each in searched if (each.name == network if network else each.origin != "front")
    ]
    if not chosen:
        point = f" Or pick a point of the front: --network {names[0]}" if names else ""
        raise InputError(f"{path} has no winner yet. First run `cafenet search {path}`.{point}")
    return chosen


def _edited(job: Job, given: Widths | Path) -> Subject:
    net, goal = job.setup.net, job.setup.goal
    widths, place = (read_widths(given), given) if isinstance(given, Path) else (given, "widths=")
    with as_input_error(f"In {place}"):
        sizes = net._checked(widths)
    if goal.load(sizes) > 1:
        job.trainer.progress.say(
            f"Warning: the widths in {place} take {goal.load(sizes):.1%} of the run's budget of "
            f"{format_costs(goal.limits)}."
        )
    widths = named(net, tuple(sizes))
    return Subject(f"edited-{digest(widths)[:8]}", widths, goal, "file")
