"""What the report and the command line show of compound scaling and of a cell search."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from cafenet.report.figures import BLUE, Record, panels
from cafenet.runs.folder import CANDIDATES, CELLS, SCALING, RunFolder
from cafenet.zoo.cells import JOINS, OPERATIONS, STATES, Cell, Cells, read_cells
from flops.budget import format_count

Table = list[list[Any]]


def scaling_summary(found: Record) -> tuple[str, dict[str, Table]]:
    depth, width, resolution = found["bases"].values()
    origin = "best in the grid" if found["grid"] else "as given"
    summary = (
        f"The bases are {origin}: depth {depth:g}, width {width:g}, resolution {resolution:g}."
    )
    tables: dict[str, Table] = {}
    if found["grid"]:
        ranked = sorted(found["grid"], key=lambda record: -record["objective"])
        rows = [
            [*each["bases"], format_count(each["flops"]), f"{each['score']:.2f}%"]
            for each in ranked
        ]
        tables["The grid"] = [
            ["depth", "width", "resolution", "FLOPs", "validation accuracy"],
            *rows,
        ]
    for title, members in (
        ("The family", found["family"]),
        ("The largest within the limits", [found["largest"]]),
    ):
        rows = [
            [
                each["model"],
                f"{each['phi']:.3g}",
                format_count(each["flops"]),
                format_count(each["params"]),
                f"{format_count(each['memory'])}B",
            ]
            for each in members
            if each
        ]
        if rows:
            tables[title] = [["--model", "phi", "FLOPs", "parameters", "training memory"], *rows]
    return summary, tables


def design_parts(folder: RunFolder) -> tuple[str, dict[str, Table], dict[str, Figure]]:
    """A summary, tables and figures."""
    trials = folder.lines(CANDIDATES)
    summary, figures = (
        "This run is not finished.",
        {"Trained candidates": _trials_figure(trials)} if trials else {},
    )
    tables: dict[str, Table] = {}
    if (folder.path / SCALING).exists():
        summary, tables = scaling_summary(folder.document(SCALING))
    if (folder.path / CELLS).exists():
        cells = read_cells(folder.path / CELLS)
        scores = [each["score"] for each in trials if each["model"].endswith(cells.code())]
        summary = (
            f"The child of these cells reached {scores[0]:.2f}% on the validation images. As the "
            f"best of {len(trials)}, each trained once, it owes some of that to luck."
            if scores
            else "These cells were edited after the search."
        )
        figures = {"The cells": cells_figure(cells)} | figures
    return summary, tables, figures


def cells_figure(cells: Cells) -> Figure:
    figure, both = panels(2, height=5.5)
    for axes, title, cell in zip(
        both, ("normal", "reduction"), (cells.normal, cells.reduction), strict=True
    ):
        _draw_cell(axes, cell)
        axes.set(title=f"{title} cell", xlim=(0, 1))
        axes.set_axis_off()
    return figure


def _draw_cell(axes: Axes, cell: Cell) -> None:
    """Data flows upwards. Each block has a column of its own, so that no edge runs through one."""
    levels = [0, 0]
    for block in cell.blocks:
        levels.append(1 + max(levels[state] for state in block.inputs))
    columns = [0.7, 0.3, *np.linspace(0.1, 0.9, len(cell.blocks))]
    places = [*zip(columns, levels, strict=True), (0.5, max(levels) + 1)]

    def box(text: str, place: tuple[float, float], colour: str, size: int = 9) -> None:
        axes.text(
            *place,
            text,
            ha="center",
            va="center",
            size=size,
            bbox={"boxstyle": "round", "fc": colour, "lw": 0.5},
        )

    def edge(start: tuple[float, float], end: tuple[float, float]) -> None:
        axes.plot(*zip(start, end, strict=True), color="grey", lw=0.8)

    for state, block in enumerate(cell.blocks, start=2):
        column, level = places[state]
        for shift, source, operation in zip(
            (-0.05, 0.05), block.inputs, block.operations, strict=True
        ):
            middle = (column + shift, level - 0.38 + shift * 1.6)
            edge(places[source], middle)
            edge(middle, places[state])
            box(OPERATIONS[operation], middle, "#fdf0d5", size=7)
        box(f"{STATES[state]}: {JOINS[block.join]}", places[state], "#d6eaf8")
    for state in cell.output:
        edge(places[state], places[-1])
    for text, place in (("cur", places[0]), ("prev", places[1]), ("concat", places[-1])):
        box(text, place, "#e8e8e8")


def _trials_figure(trials: list[Record]) -> Figure:
    figure, (left, right) = panels(2)
    scores, counts = [each["score"] for each in trials], range(1, len(trials) + 1)
    left.scatter([each["flops"] for each in trials], scores, 14, BLUE)
    left.set(xlabel="FLOPs", ylabel="validation accuracy")
    left.xaxis.set_major_formatter(EngFormatter(sep=""))
    right.scatter(counts, scores, 10, "lightgrey")
    right.step(counts, np.maximum.accumulate(scores), BLUE, where="post")
    right.set(xlabel="candidates trained")
    return figure
