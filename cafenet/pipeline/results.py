"""The last phase: retrain a winner and its rivals, and write the result and the report."""

from pathlib import PurePath
from typing import Any

from torch import nn

from cafenet.latency.timing import describe_target, prepare, resolve_target, time_in_turn
from cafenet.pipeline.job import Job
from cafenet.pipeline.retraining import Retrained, Retrainer
from cafenet.pipeline.spaces import in_order, uniform_rival
from cafenet.pipeline.subjects import Subject
from cafenet.report.page import report_page
from cafenet.runs import FORMAT
from cafenet.runs.folder import CANDIDATES, METRICS, REPORT, RESULT, RunFolder, search_home
from cafenet.runs.writer import RunWriter
from flops.budget import format_count
from supernet.network import Widths

_TIMING_SECONDS = 0.5


def retrain_subject(job: Job, subject: Subject) -> dict[str, Any]:
    """A run's first result stays its own. What is retrained after it goes under `others`."""
    result, say = job.writer.read(RunFolder.result), job.trainer.progress.say
    if result and subject.name in (result["name"], *result["others"]):
        say(f"The network {subject.name} is already retrained.")
    else:
        if result:
            result["others"][subject.name] = _compare(job, subject, subject.name)
            say(f"The first result is kept. To pick this one, give --network {subject.name}.")
        else:
            facts = {key: job.setup.manifest[key] for key in ("format", "input", "classes")}
            result = facts | {
                "model": job.setup.recipe.model,
                **_compare(job, subject, "searched"),
                "others": {},
            }
        result |= {
            "stages": job.writer.read(RunFolder.stages),
            "seconds": job.writer.read(_seconds),
        }
        # Removed first, so that a kill cannot leave the new result with the old report.
        job.writer.remove(REPORT)
        job.writer.write_json(RESULT, result)
    if not job.writer.has(REPORT):
        draw_report(job.writer)
    return result


def draw_report(writer: RunWriter) -> None:
    writer.write_bytes(REPORT, writer.read(lambda folder: report_page([folder])))


def _compare(job: Job, subject: Subject, stored_as: str) -> dict[str, Any]:
    setup, retrainer, goal = job.setup, Retrainer(job), subject.goal
    rival = uniform_rival(setup.net, goal, goal.load(in_order(setup.net, subject.widths)))
    rivals = {"searched": subject.widths, "uniform": rival}
    if setup.recipe.retrain.base:
        rivals["base"] = setup.manifest["base"]["widths"]
    names = {"searched": stored_as, "uniform": f"{stored_as}-uniform".removeprefix("searched-")}
    trained = {"base": Retrained(setup.model, setup.manifest["base"])}
    for role, widths in rivals.items():
        job.trainer.progress.say(
            f"Retraining the {role} network, {format_count(setup.net.flops(widths))} FLOPs."
        )
        trained[role] = retrainer.retrain(
            widths, subject.origin == "stages" and widths == subject.widths
        )
        job.writer.save_network(names.get(role, role), trained[role].network, _card(job, widths))
    networks = {role: each.network for role, each in trained.items()}
    timed = job.trainer.ranks.from_leader(lambda: _latencies(job, subject, networks))
    costs, profile = goal.costs(in_order(setup.net, subject.widths)), goal.profile
    is_timed = profile and profile.is_of_this_machine()
    if profile and is_timed:
        times = timed["latency_ms"]
        costs["latency"] = profile.base_ms * times["searched"] / times["base"]
    return {
        "name": subject.name,
        "widths_from": subject.origin,
        "budget": goal.limits,
        "budget_used": {name: round(costs[name] / limit, 4) for name, limit in goal.limits.items()},
        **{role: each.summary for role, each in trained.items()},
        **timed,
        "predicted_for": describe_target(profile.target) if profile and not is_timed else None,
    }


def _latencies(job: Job, subject: Subject, networks: dict[str, nn.Module]) -> dict[str, Any]:
    profile, target = subject.goal.profile, resolve_target(job.setup.recipe.latency)
    target = profile.target if profile and profile.is_of_this_machine() else target
    passes = [prepare(network, job.setup.example, target) for network in networks.values()]
    times = time_in_turn(passes, target, _TIMING_SECONDS * (6 if profile else 1))
    return {
        "latency_ms": {role: round(ms, 4) for role, ms in zip(networks, times, strict=True)},
        "timed_in": describe_target(target),
    }


def _card(job: Job, widths: Widths) -> dict[str, Any]:
    """All that a network's file must tell to be used without its run."""
    manifest, recipe = job.setup.manifest, job.setup.recipe
    return {
        "format": FORMAT,
        "model": recipe.model,
        "input": manifest["input"],
        "classes": manifest["classes"],
        "widths": dict(widths),
        "data": {
            "fingerprint": manifest["identity"]["data"],
            "has_pixels": job.setup.data.has_pixels,
            "seed": recipe.seed,
            "test_share": recipe.images.test_share,
            "resized_crop": recipe.augment.resized_crop,
        },
    }


def _seconds(folder: RunFolder) -> dict[str, float]:
    """Summed from the logs, so that they hold across interruptions."""
    seconds = {"supernet": 0.0, "search": 0.0, "retrain": 0.0}
    homes = [PurePath(), *map(search_home, folder.searches())]
    for log in (PurePath(METRICS), *(home / CANDIDATES for home in homes)):
        for line in folder.lines(log):
            seconds[line.get("phase", "search").partition("-")[0]] += line["seconds"]
    return {phase: round(total, 3) for phase, total in seconds.items()}
