"""What `cafenet scale` and `cafenet cells` do."""

import math
import re
import shlex
from pathlib import Path

from pydantic import ByteSize, TypeAdapter

from cafenet.cli import tables
from cafenet.engine.distributed import is_leader
from cafenet.errors import InputError, as_input_error
from cafenet.methods import cell_search, scaling
from cafenet.methods.request import Request
from cafenet.methods.trials import open_trials
from cafenet.recipes.reading import Flat
from cafenet.report.designs import scaling_summary
from cafenet.report.page import draw_report
from cafenet.runs.folder import CELLS, REPORT, RunFolder, default_out
from cafenet.zoo.names import parse_name
from flops.budget import format_count, parse_budget

_MOST_PHI = 16


def scale(
    recipe: str | None,
    given: Flat,
    out: Path | None,
    bases: str | None,
    phi: str | None,
    budget: str | None,
    memory: str | None,
) -> None:
    budget = budget or given.get("budget")
    with as_input_error():
        limits = parse_budget(budget) if budget else {}
    if "latency" in limits:
        raise InputError("`cafenet scale` limits flops, params and --memory, but not latency.")
    phis = _numbers("--phi", phi or ("" if budget or memory else "0 1 2 3"))
    if any(abs(each) > _MOST_PHI for each in phis):
        raise InputError(f"--phi must lie between -{_MOST_PHI} and {_MOST_PHI}.")
    chosen, most_bytes = _bases(bases), _bytes(memory)
    folder = _folder("scale", recipe, given, out)
    with open_trials(Request(given, "scale").with_recipe(recipe), folder) as trials:
        found = scaling.scale(trials, chosen, phis, limits, most_bytes)
        draw_report(trials.writer)
    if is_leader():
        summary, shown = scaling_summary(found)
        for title, rows in shown.items():
            print(f"{title}:")
            tables.print_table(rows)
        print(f"{summary} FLOPs are multiply-adds. The report is {folder.path / REPORT}")


def cells(recipe: str | None, given: Flat, out: Path | None) -> None:
    if "budget" in given:
        raise InputError(
            "`cafenet cells` takes no budget. To prefer cheap cells, set search.flops_exponent."
        )
    # The digits recipe is for widths, so it yields to these defaults; any other wins over them.
    request = Request(given, "cells", defaults=cell_search.DEFAULTS).with_recipe(recipe)
    asked = request.recipe()
    model = asked.model
    if asked.search.strategy == "greedy":
        raise InputError("Greedy slimming finds no cells. Set another search.strategy.")
    if not ((parsed := parse_name(model)) and parsed.stack and not parsed.widths):
        raise InputError(f"The children must be a stack of cells, such as nasnet@n=2, not {model}.")
    folder = _folder("cells", recipe, given, out)
    with open_trials(request, folder) as trials:
        best = cell_search.search_cells(trials)
        draw_report(trials.writer)
    if is_leader():
        stacked = ["cafenet", "run", "--model", f"{folder.path / CELLS}@n=6,p=768"]
        print(
            f"The best child has {best['score']:.2f}% on the validation images, with "
            f"{format_count(best['flops'])} FLOPs (multiply-adds). "
            f"The report is {folder.path / REPORT}\n"
            f"Next: {shlex.join([*stacked, '--data', trials.recipe.data])}"
        )


def _folder(command: str, recipe: str | None, given: Flat, out: Path | None) -> RunFolder:
    usual = default_out(recipe, given.get("data"))
    return RunFolder(out or usual.with_name(f"{usual.name.removesuffix(f'-{command}')}-{command}"))


def _numbers(option: str, text: str) -> list[float]:
    with as_input_error(f"{option} takes numbers such as 1,1.5,2"):
        numbers = [float(word) for word in re.findall(r"[^,;\s]+", text)]
        if not all(map(math.isfinite, numbers)):
            raise ValueError(f"{text!r} is not finite")
    return numbers


def _bases(text: str | None) -> scaling.Bases | None:
    if text is None:
        return None
    numbers = _numbers("--bases", text)
    if len(numbers) != 3 or min(numbers) < 1 or not 1.05 <= max(numbers) <= 4:
        raise InputError(
            "--bases takes three ratios from 1 to 4, for depth, width and resolution, such as "
            f"1.2,1.1,1.15. One must be at least 1.05. It got {text!r}."
        )
    return scaling.Bases(*numbers)


def _bytes(text: str | None) -> int | None:
    if text is None:
        return None
    # pydantic would read 1,5GB as one byte, and 8 as eight.
    if not re.fullmatch(r"\d*\.?\d+ ?[kmgt]i?b", text.strip().lower()) or not re.search(
        "[1-9]", text
    ):
        raise InputError(f"--memory takes a size such as 500MB or 1.5GiB, not {text!r}.")
    return int(TypeAdapter(ByteSize).validate_python(text.strip()))
