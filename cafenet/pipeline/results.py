"""The last phase: retrain the winner and its rivals, and write the result and the report."""

from pathlib import Path
from typing import Any

from cafenet.data.sources import digest
from cafenet.errors import InputError, as_input_error
from cafenet.pipeline.job import Job
from cafenet.pipeline.latency import measure_latencies
from cafenet.pipeline.retraining import Retrained, Retrainer
from cafenet.pipeline.spaces import uniform_rival
from cafenet.report.page import write_report
from cafenet.runs import FORMAT
from cafenet.runs.folder import CANDIDATES, METRICS, REPORT, RESULT, RunFolder
from cafenet.runs.widths_file import read_widths
from flops.budget import format_count
from supernet.network import Widths


def retrain_winner(job: Job, widths_file: Path | None = None) -> dict[str, Any]:
    """A run's first result stays its own. Widths retrained after it go under `edited`."""
    result, stages = job.writer.read(RunFolder.result), job.writer.read(RunFolder.stages)
    is_searched = len(stages) == job.setup.recipe.search.stages
    if widths_file:
        widths = _checked_widths(job, widths_file)
    elif result:
        widths = result["searched"]["widths"]
    elif is_searched:
        widths = stages[-1]["widths"]
    else:
        path = job.writer.path
        raise InputError(f"{path} has no searched widths yet. First run: cafenet search {path}")

    is_winner = is_searched and widths == stages[-1]["widths"]
    name = f"edited-{digest(widths)[:8]}"
    if result and (widths == result["searched"]["widths"] or name in result.get("edited", {})):
        job.trainer.progress.say("These widths are already retrained.")
    else:
        if result:
            result.setdefault("edited", {})[name] = _compare(job, widths, is_winner, name)
            job.trainer.progress.say(f"The first result is kept. This network is named {name}.")
        else:
            result = _first_result(job, widths, is_winner) | {"stages": stages}
        result["seconds"] = job.writer.read(_seconds)
        job.writer.write_json(RESULT, result)
        job.writer.read(lambda folder: (folder.path / REPORT).unlink(missing_ok=True))
    job.writer.read(_ensure_report)
    return result


def _checked_widths(job: Job, path: Path) -> dict[str, int]:
    widths, net = read_widths(path), job.setup.net
    with as_input_error(f"In {path}"):
        flops = net.flops(widths)
    if flops > job.setup.budget:
        job.trainer.progress.say(
            f"Warning: the widths in {path} cost {format_count(flops)} FLOPs, which is over the "
            f"run's budget of {format_count(job.setup.budget)}."
        )
    return {group.name: widths[group.name] for group in net.groups}


def _first_result(job: Job, widths: Widths, is_winner: bool) -> dict[str, Any]:
    manifest = job.setup.manifest
    return {
        "format": FORMAT,
        "model": job.setup.recipe.model,
        "input": manifest["input"],
        "classes": manifest["classes"],
        "budget": {"flops": job.setup.budget},
        **_compare(job, widths, is_winner, "searched"),
    }


def _compare(job: Job, widths: Widths, is_winner: bool, name: str) -> dict[str, Any]:
    setup, retrainer = job.setup, Retrainer(job)
    flops, prefix = setup.net.flops(widths), "" if name == "searched" else f"{name}-"
    rivals = {
        "searched": widths,
        "uniform": uniform_rival(setup.net, flops, max(flops, setup.budget)),
    }
    if setup.recipe.retrain.base:
        rivals["base"] = setup.manifest["base"]["widths"]
    trained = {"base": Retrained(setup.model, setup.manifest["base"])}
    for role, role_widths in rivals.items():
        job.trainer.progress.say(
            f"Retraining the {role} network, {format_count(setup.net.flops(role_widths))} FLOPs."
        )
        trained[role] = retrainer.retrain(role_widths, is_winner and role_widths == widths)
        stored_as = name if role == "searched" else role if role == "base" else prefix + role
        job.writer.save_network(stored_as, trained[role].network, _card(job, role_widths))
    networks = {role: each.network for role, each in trained.items()}
    return {
        **{role: each.summary for role, each in trained.items()},
        "widths_from": "search" if is_winner else "file",
        "latency_ms": job.trainer.ranks.from_leader(
            lambda: measure_latencies(networks, setup.example[:1])
        ),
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
            "seed": recipe.seed,
            "test_share": recipe.images.test_share,
            "resized_crop": recipe.augment.resized_crop,
        },
    }


def _seconds(folder: RunFolder) -> dict[str, float]:
    """Summed from the logs, so that they hold across interruptions."""
    seconds = {"supernet": 0.0, "search": 0.0, "retrain": 0.0}
    for line in folder.lines(METRICS) + folder.lines(CANDIDATES):
        seconds[line.get("phase", "search").partition("-")[0]] += line["seconds"]
    return {phase: round(total, 3) for phase, total in seconds.items()}


def _ensure_report(folder: RunFolder) -> None:
    if not (folder.path / REPORT).exists():
        write_report([folder], folder.path / REPORT)
