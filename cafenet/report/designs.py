"""What the report and the command line say of compound scaling and of a cell search."""

from collections.abc import Sequence
from typing import Any

from cafenet.report.summary import Table
from cafenet.zoo.cells import Cells
from flops.budget import format_count


def scaling_summary(found: dict[str, Any]) -> tuple[str, dict[str, Table]]:
    depth, width, resolution = found["bases"].values()
    origin = "best in the grid" if found["grid"] else "as given"
    summary = (
        f"The bases are {origin}: depth {depth:g}, width {width:g}, resolution {resolution:g}."
    )
    grid = [
        [*map(str, each["bases"]), format_count(each["flops"]), f"{each['score']:.2f}%"]
        for each in sorted(found["grid"], key=lambda record: -record["objective"])
    ]
    tables = {
        "The grid": [["depth", "width", "resolution", "FLOPs", "validation accuracy"], *grid],
        "The family": _members(found["family"]),
        "The largest within the limits": _members([found["largest"]] if found["largest"] else []),
    }
    return summary, {title: table for title, table in tables.items() if table[1:]}


def _members(members: Sequence[dict[str, Any]]) -> Table:
    rows = [
        [
            each["model"],
            f"{each['phi']:.3g}",
            format_count(each["flops"]),
            format_count(each["params"]),
            f"{format_count(each['memory'])}B",
        ]
        for each in members
    ]
    return [["--model", "phi", "FLOPs", "parameters", "training memory"], *rows]


def cells_summary(cells: Cells, trials: Sequence[dict[str, Any]]) -> str:
    scores = [each["score"] for each in trials if each["model"].endswith(cells.code())]
    if not scores:
        return "These cells were edited after the search."
    return (
        f"The child of these cells reached {scores[0]:.2f}% on the validation images. As the "
        f"best of {len(trials)}, each trained once, it owes some of that to luck."
    )
