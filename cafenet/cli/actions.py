"""What each command does."""

from pathlib import Path
from typing import Any

import torch

from cafenet.api import run_request
from cafenet.cli import tables
from cafenet.errors import InputError, as_input_error
from cafenet.export import evaluation
from cafenet.export.formats import FORMATS, check_format_name, export_network, open_export
from cafenet.pipeline.inspection import inspected_supernet
from cafenet.pipeline.job import continuing, open_job
from cafenet.pipeline.results import retrain_winner
from cafenet.pipeline.setup import Request
from cafenet.pipeline.stages import first_supernet, search_widths
from cafenet.recipes.reading import Flat, layered_settings, parse_assignment
from cafenet.report.page import write_report
from cafenet.runs.folder import REPORT, WIDTHS, RunFolder, default_out
from cafenet.runs.network_files import load_network
from cafenet.training.hardware import Hardware
from cafenet.training.ranks import is_leader


def overrides(assignments: list[str] | None, **options: Any) -> Flat:
    settings: Flat = {}
    for assignment in assignments or []:
        settings |= parse_assignment(assignment)
    return settings | {key: value for key, value in options.items() if value is not None}


def run(recipe: str | None, given: Flat, out: Path | None) -> None:
    request, folder = _new_run(recipe, given, out)
    run_request(request, folder)
    _show_result(folder)


def train(recipe: str | None, given: Flat, out: Path | None) -> None:
    request, folder = _new_run(recipe, given, out)
    with open_job(request, folder) as job:
        first_supernet(job)
        job.trainer.progress.say(f"Next: cafenet search {folder.path}")


def search(path: Path, given: Flat) -> None:
    folder = RunFolder(path)
    with open_job(continuing(folder, Request(given)), folder) as job:
        search_widths(job)
        job.trainer.progress.say(f"The widths are in {path / WIDTHS}. Next: cafenet retrain {path}")


def retrain(path: Path, widths: Path | None, given: Flat) -> None:
    folder = RunFolder(path)
    with open_job(continuing(folder, Request(given)), folder) as job:
        retrain_winner(job, widths)
    _show_result(folder)


def inspect(recipe: str | None, given: Flat) -> None:
    if recipe and RunFolder(recipe).exists():
        folder = RunFolder(recipe)
        request, stored = continuing(folder, Request(given)), folder.manifest()
        tables.show_supernet(*inspected_supernet(request.settings, stored))
    else:
        settings = layered_settings(recipe, None, given) if recipe or "data" in given else given
        tables.show_supernet(*inspected_supernet(settings, needs_data="data" in given))


def evaluate(target: Path, data: str | None, model: str | None, network: str) -> None:
    runner: Any
    if target.is_file():
        if data is None:
            raise InputError("An export does not know where its data is. Give --data.")
        (runner, card), device = open_export(target, model), torch.device("cpu")
    else:
        folder, device = RunFolder(target), Hardware.choose().device
        runner, card = load_network(folder.finished_network(network), model)
        runner, data = runner.to(device), data or folder.manifest()["recipe"]["data"]
    accuracy, count = evaluation.evaluate(runner, card, str(data), device)
    print(f"Accuracy: {accuracy:.2f}% on {count} images")


def export(path: Path, kind: str | None, out: Path | None, model: str | None, network: str) -> None:
    suffix = out.suffix.removeprefix(".") if out else ""
    kind = kind.lower() if kind else suffix if suffix in FORMATS else FORMATS[0]
    check_format_name(kind)
    if out is None or out.is_dir():
        out = (out or path) / f"{network}.{kind}"
    elif suffix != kind:
        raise InputError(f"A file of format {kind} must end in .{kind}, which {out} does not.")
    loaded, card = load_network(RunFolder(path).finished_network(network), model)
    with as_input_error(f"Cannot write {out}", OSError):
        error = export_network(loaded, card, out, model)
    print(f"Wrote {out}. Its outputs are within {error:.1e} of PyTorch's.")


def report(paths: list[Path], out: Path | None) -> None:
    out = out or (paths[0] / REPORT if len(paths) == 1 else Path("comparison.html"))
    with as_input_error(f"Cannot write {out}", OSError):
        write_report([RunFolder(path) for path in paths], out)
    print(f"Wrote {out}")


def _new_run(recipe: str | None, given: Flat, out: Path | None) -> tuple[Request, RunFolder]:
    folder = RunFolder(out or default_out(recipe, given.get("data")))
    return Request(layered_settings(recipe, None, given)), folder


def _show_result(folder: RunFolder) -> None:
    if is_leader():
        tables.show_result(folder)
