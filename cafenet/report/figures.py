"""The report's figures. They use no pyplot, so they leave a notebook's backend alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from cafenet.runs.folder import WORST

BLUE = "#0072b2"
_COLOURS = {"base": "#d0d0d0", "uniform": "#e69f00", "searched": BLUE}
_LONGEST_LABEL = 32
_MOST_LABELS = 64

Record = dict[str, Any]


def widths_figure(networks: dict[str, Record]) -> Figure:
    names = list(networks["base"]["widths"])
    figure, (axes,) = panels(1, height=4)
    places = np.arange(len(names))
    bars = {"base": (0.0, 0.84), "uniform": (-0.19, 0.36), "searched": (0.19, 0.36)}
    for role, network in networks.items():
        shift, thickness = bars[role]
        heights = [network["widths"][name] for name in names]
        axes.bar(places + shift, heights, thickness, color=_COLOURS[role], label=role)
    shown = slice(None, None, -(-len(names) // _MOST_LABELS))
    labels = [name[-_LONGEST_LABEL:] for name in names[shown]]
    # Layer names are the user's text, and two dollar signs would make them a formula.
    axes.set_xticks(places[shown], labels, rotation=45, ha="right", size=8, parse_math=False)
    axes.set_ylabel("channels")
    axes.legend(frameon=False)
    return figure


def candidates_figure(candidates: Sequence[Record], stages: Sequence[Record], score: str) -> Figure:
    figure, shown = _stage_panels(candidates, score, "FLOPs")
    for number, (axes, records) in enumerate(shown):
        axes.scatter(
            *_columns(records, "flops", "score"), 12, _COLOURS["searched"], alpha=0.5, lw=0
        )
        if number < len(stages):
            won = [record for record in records if record["widths"] == stages[number]["widths"]]
            axes.scatter(
                *_columns(won, "flops", "score"), 120, "#d55e00", marker="*", label="winner"
            )
            if budget := stages[number]["budget"].get("flops"):
                axes.axvline(budget, color="grey", ls=":", label="budget")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_major_locator(MaxNLocator(4))
    if stages:
        figure.legend(
            *shown[0][0].get_legend_handles_labels(), loc="outside right upper", frameon=False
        )
    return figure


def progress_figure(candidates: Sequence[Record], score: str) -> Figure:
    figure, shown = _stage_panels(candidates, score, "candidates scored")
    for axes, records in shown:
        scores = [record["score"] for record in records]
        counts = range(1, len(scores) + 1)
        axes.scatter(counts, scores, 8, _COLOURS["base"])
        axes.step(counts, np.maximum.accumulate(scores), _COLOURS["searched"], where="post")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def front_figure(points: dict[str, Record], score: str) -> Figure:
    figure, (axes,) = panels(1, height=4)
    (quantity,) = next(iter(points.values()))["budget"]
    axes.step(*_columns(list(points.values()), quantity, "score"), ".-", where="post")
    for name, point in points.items():
        place, number = (point[quantity], point["score"]), name.rpartition("-")[2]
        axes.annotate(number, place, (2, -10), textcoords="offset points", size=7)
    across = {"flops": "FLOPs", "params": "parameters", "latency": "predicted latency in ms"}
    axes.set(xlabel=across[quantity], ylabel=score)
    if quantity != "latency":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


def training_figure(metrics: Sequence[Record], result: Record | None) -> Figure:
    figure, (left, right) = panels(2)
    curves: dict[str, list[Record]] = {}
    for line in metrics:
        curves.setdefault(line["phase"], []).append(line)
    elapsed = 0
    for phase in (phase for phase in curves if phase.startswith("supernet")):
        epochs, losses = _columns(curves[phase], "epoch", "loss")
        left.plot(np.add(epochs, elapsed), losses, ".-", label=phase.replace("supernet-", "stage "))
        elapsed += len(epochs)
    for role, colour in _COLOURS.items():
        for number, seed in enumerate(
            result[role].get("seeds", []) if result and result[role] else []
        ):
            points = _columns(curves.get(seed["phase"], []), "epoch", "loss")
            right.plot(*points, ".-", color=colour, label=None if number else role)
    for axes, title in ((left, "supernet"), (right, "retraining")):
        axes.set(title=title, xlabel="epoch", ylabel="training loss")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if axes.lines:
            axes.legend(frameon=False)
    return figure


def _columns(records: Sequence[Record], first: str, second: str) -> tuple[list[Any], list[Any]]:
    return [record[first] for record in records], [record[second] for record in records]


def panels(count: int, height: float = 3) -> tuple[Figure, list[Axes]]:
    rows = -(-count // 3)
    figure = Figure(figsize=(10, height * rows), layout="constrained")
    grid = [figure.add_subplot(rows, min(count, 3), index + 1) for index in range(count)]
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def _stage_panels(
    candidates: Sequence[Record], score: str, across: str
) -> tuple[Figure, list[tuple[Axes, list[Record]]]]:
    """For each stage, the scores that all its candidates have: those of the least effort."""
    by_stage: dict[int, list[Record]] = {}
    for record in candidates:
        by_stage.setdefault(record["stage"], []).append(record)
    figure, grid = panels(len(by_stage))
    shown = []
    for axes, (stage, records) in zip(grid, by_stage.items(), strict=True):
        axes.set(title=f"stage {stage}", xlabel=across, ylabel=score)
        alike = [record for record in records if record["screening"] == records[0]["screening"]]
        shown.append((axes, [record for record in alike if record["score"] > WORST / 1e6]))
    return figure, shown
