"""What each command does."""

import os
from pathlib import Path
from typing import Any

from cafenet import api
from cafenet.cli import tables
from cafenet.engine.distributed import is_leader
from cafenet.engine.latency import measure_profile
from cafenet.errors import InputError, as_input_error
from cafenet.exporting.evaluation import measure
from cafenet.exporting.export import check_destination
from cafenet.exporting.formats import FORMATS, check_format_name
from cafenet.exporting.int8 import check_quantize
from cafenet.files import user_path, write_bytes, write_json
from cafenet.methods.budgets import require_groups
from cafenet.methods.inspection import inspected_supernet
from cafenet.methods.pipeline import open_pipeline
from cafenet.methods.request import Request
from cafenet.methods.sources import trained_model_request
from cafenet.progress import Progress
from cafenet.recipes.reading import Flat, parse_assignment
from cafenet.recipes.schema import Recipe
from cafenet.report.page import report_page
from cafenet.runs.folder import PROFILE, REPORT, RunFolder, default_out
from cafenet.tasks.data_file import UserData
from cafenet.zoo.hugging_face import prefixed
from cafenet.zoo.sources import is_hugging_face
from supernet.network import Supernet
from supernet.tensors import Inputs


def overrides(assignments: list[str] | None, **options: Any) -> Flat:
    settings: Flat = {}
    for assignment in assignments or []:
        settings |= parse_assignment(assignment)
    return settings | {key: value for key, value in options.items() if value is not None}


def latency_overrides(**options: Any) -> Flat:
    return {f"latency.{key}": value for key, value in options.items() if value is not None}


def shrink(
    given: Flat, out: Path | None, baseline: bool, exports: list[Path], quantize: str | None
) -> None:
    check_quantize(quantize, exports)
    request = trained_model_request(given)
    usual = default_out(None, request.given["data"])
    folder = RunFolder(out or usual.with_name(f"{usual.name}-shrink"))
    kept = (
        [folder.path, user_path(str(given["weights"]))] if given.get("weights") else [folder.path]
    )
    for path in exports:
        check_destination(path, kept)
    result = api.shrunk(request, folder, baseline)
    if is_leader():
        print(f"{result}\n\nFLOPs are multiply-adds. The report is {folder.path / REPORT}")
        for path in exports:
            print(result.export(path, quantize=quantize))


def run(recipe: str | None, given: Flat, out: Path | None) -> None:
    request, folder = _new_run(recipe, given, out)
    with api.reported(request, folder) as pipeline:
        pipeline.run()
    _show_result(folder)


def train(recipe: str | None, given: Flat, out: Path | None) -> None:
    request, folder = _new_run(recipe, given, out)
    with open_pipeline(request, folder) as pipeline:
        pipeline.first_supernet()
        pipeline.context.runtime.progress.say(f"Next: cafenet search {folder.path}")


def search(path: Path, given: Flat, front: bool) -> None:
    networks = api.search(path, front=front, settings=given)
    if is_leader():
        tables.show_found(networks)
        print(f"Next: cafenet retrain {path} --network {'NAME' if front else next(iter(networks))}")


def retrain(path: Path, network: str | None, widths: Path | None, given: Flat) -> None:
    api.retrain(path, network=network, widths=widths, settings=given)
    _show_result(RunFolder(path))


def inspect(recipe: str | None, given: Flat) -> None:
    tables.show_supernet(*_supernet_without_a_run(recipe, given))


def profile(source: str | None, given: Flat, out: Path) -> None:
    if out.is_dir() or not os.access(out.parent, os.W_OK):
        raise InputError(f"Cannot write {out}: it must be a file in a writable folder that exists.")
    if out.name == PROFILE and out.exists() and RunFolder(out.parent).exists():
        raise InputError(f"{out} is the profile that its run depends on. Give another --out.")
    _refuse_other_file(out, "latency profile", b'"machine":', b'"target":', b'"input_shape":')
    net, recipe, example = _supernet_without_a_run(source, given)
    require_groups(net, recipe.model)
    measured = measure_profile(net, example, recipe.latency, Progress())
    write_json(out, measured.model_dump())
    print(
        f"Wrote {out}. {recipe.model} takes {measured.base_ms:.3g} ms. Predictions of held-out "
        f"widths are off by {measured.held_out_error:.1%} at the median."
    )


def evaluate(target: Path, data: str | None, model: str | None, network: str) -> None:
    score = measure(target, UserData(val=data), model, network)
    value = f"{score.value:.2f}%" if score.is_accuracy else f"{score.value:.4g}"
    print(
        f"{'Accuracy' if score.name == 'accuracy' else score.name}: {value} on {score.measured_on}"
    )


def export(
    path: Path,
    kind: str | None,
    out: Path | None,
    model: str | None,
    network: str,
    quantize: str | None,
    data: str | None,
) -> None:
    suffix = out.suffix.removeprefix(".") if out else ""
    kind = kind.lower() if kind else suffix if suffix in FORMATS else FORMATS[0]
    check_format_name(kind)
    if out is None or out.is_dir():
        out = (out or path) / f"{network}{f'-{quantize}' if quantize else ''}.{kind}"
    elif suffix != kind:
        raise InputError(f"A file of format {kind} must end in .{kind}, which {out} does not.")
    print(api.export(path, out, model=model, network=network, quantize=quantize, data=data))


def report(paths: list[Path], out: Path | None) -> None:
    out = out or (paths[0] / REPORT if len(paths) == 1 else Path("comparison.html"))
    out = out / REPORT if out.is_dir() else out
    _refuse_other_file(out, "report", b"<!DOCTYPE html>", b"<title>CafeNet")
    with as_input_error(f"Cannot write {out}", OSError):
        write_bytes(out, report_page([RunFolder(path) for path in paths]))
    print(f"Wrote {out}")


def _refuse_other_file(path: Path, kind: str, *marks: bytes) -> None:
    """A command replaces only what it wrote before, which has the `marks` near its start."""
    with as_input_error(f"Cannot write {path}", OSError):
        if path.exists() and path.stat().st_size:
            with path.open("rb") as file:
                start = file.read(1024)
            if not all(mark in start for mark in marks):
                raise InputError(
                    f"{path} exists, and is no {kind} of CafeNet's. Give another --out."
                )


def _supernet_without_a_run(recipe: str | None, given: Flat) -> tuple[Supernet, Recipe, Inputs]:
    request = Request(given)
    if recipe and RunFolder(recipe).exists():
        request = request.continuing(RunFolder(recipe).width_run())
    elif recipe and "model" not in given and is_hugging_face(prefixed(recipe)):
        request = Request(given | {"model": recipe})
    elif recipe or "data" in given:
        request = request.with_recipe(recipe)
    return inspected_supernet(request, needs_data="data" in given)


def _new_run(recipe: str | None, given: Flat, out: Path | None) -> tuple[Request, RunFolder]:
    folder = RunFolder(out or default_out(recipe, given.get("data")))
    return Request(given).with_recipe(recipe), folder


def _show_result(folder: RunFolder) -> None:
    if is_leader():
        tables.show_result(folder)
