"""The report's charts, as SVG data URLs by caption. What has only one point is not drawn.

Each chart is a picture of its own, so that a phone can stack them. None holds a user's text.
"""

from __future__ import annotations

import base64
import io
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from cafenet.report.summary import curve_table, label
from cafenet.runs.folder import WORST
from cafenet.runs.result import Comparison
from cafenet.zoo.cells import JOINS, OPERATIONS, STATES, Cell, Cells

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Record = dict[str, Any]
Charts = dict[str, str]

_BLUE, _RED, _GREY = "#0072b2", "#d55e00", "#b0b0b0"
_COLOURS = {"base": _GREY, "uniform": "#e69f00", "searched": _BLUE}
_COSTS = {"flops": "FLOPs", "params": "parameters", "latency": "predicted latency in ms"}
_STAR: Record = {"s": 140, "c": _RED, "marker": "*", "zorder": 3}


def curve(result: Comparison) -> Charts:
    if not curve_table(result)[1:]:
        return {}
    axes, small, before = _axes("FLOPs", "metric"), result.searched, result.base.val_metric
    flops, metrics = zip(*((point.flops, point.metric) for point in result.curve), strict=True)
    axes.plot(flops, metrics, "o-", color=_BLUE, label="measured")
    axes.scatter([small.flops], small.scores("val_metric"), label="the result", **_STAR)
    if result.max_drop is not None and before is not None:
        limit = before - result.max_drop if result.higher_is_better else before + result.max_drop
        axes.axhline(limit, color="grey", ls=":", label="max_drop")
    return {f"{result.metric} on val": _picture(axes)}


def candidates(records: Sequence[Record], winners: Sequence[Record], score: str) -> Charts:
    charts = {}
    for place, (stage, scored) in enumerate(_by_stage(records).items()):
        if len(scored) < 2:
            continue
        axes = _axes("FLOPs", score)
        axes.scatter(*_columns(scored, "flops", "score"), s=12, c=_BLUE, alpha=0.5, lw=0)
        for winner in winners[place : place + 1]:
            won = [each for each in scored if each["widths"] == winner["widths"]] or [winner]
            axes.scatter(*_columns(won, "flops", "score"), label="winner", **_STAR)
            if budget := winner["budget"].get("flops"):
                axes.axvline(budget, color="grey", ls=":", label="budget")
        charts[f"Stage {stage}"] = _picture(axes)
    return charts


def progress(records: Sequence[Record], score: str) -> Charts:
    return {
        f"Stage {stage}": _best_so_far(scored, "candidates scored", score)
        for stage, scored in _by_stage(records).items()
        if len(scored) > 1
    }


def front(points: dict[str, Record], score: str) -> Charts:
    if len(points) < 2:
        return {}
    (cost,) = next(iter(points.values()))["budget"]
    axes = _axes(_COSTS[cost], score)
    axes.step(*_columns(points.values(), cost, "score"), ".-", color=_BLUE, where="post")
    for name, point in points.items():
        place, number = (point[cost], point["score"]), name.rpartition("-")[2]
        axes.annotate(number, place, (2, -10), textcoords="offset points", size=8)
    return {"The front, with each network's number": _picture(axes)}


def training(metrics: Sequence[Record], result: Comparison | None) -> Charts:
    losses: dict[str, list[float]] = {}
    for line in metrics:
        losses.setdefault(line["phase"], []).append(line["loss"])
    charts = {}
    stages = [each for phase, each in losses.items() if phase.startswith("supernet")]
    if sum(map(len, stages)) > 1:
        axes, done = _axes("epoch", "training loss"), 0
        for each in stages:
            axes.plot(range(done + 1, done + len(each) + 1), each, ".-")
            done += len(each)
        charts["The supernet, in a colour for each stage"] = _picture(axes)
    seeds = [
        (role, losses[seed.phase])
        for role, network in (result.networks if result else {}).items()
        for seed in network.seeds or []
        if seed.phase in losses and len(losses[seed.phase]) > 1
    ]
    if result and seeds:
        axes = _axes("epoch", "training loss")
        for role, each in seeds:
            epochs = range(1, len(each) + 1)
            axes.plot(epochs, each, ".-", color=_COLOURS[role], label=label(result, role))
        charts["Retraining"] = _picture(axes)
    return charts


def trials(records: Sequence[Record]) -> Charts:
    if len(records) < 2:
        return {}
    axes = _axes("FLOPs", "validation accuracy")
    axes.scatter(*_columns(records, "flops", "score"), s=14, c=_BLUE)
    in_order = _best_so_far(records, "candidates trained", "validation accuracy")
    return {"By cost": _picture(axes), "In order": in_order}


def cells(both: Cells) -> Charts:
    return {"The normal cell": _cell(both.normal), "The reduction cell": _cell(both.reduction)}


def _cell(cell: Cell) -> str:
    """Data flows upwards. Each block has a column of its own, so that no edge runs through one."""
    axes = _axes("", "", height=5)
    axes.set(position=(0, 0.02, 1, 0.96), xlim=(-0.06, 1.06))
    axes.set_axis_off()
    levels, count = [0, 0], len(cell.blocks)
    for block in cell.blocks:
        levels.append(1 + max(levels[state] for state in block.inputs))
    columns = [0.7, 0.3, *((index + 0.5) / count for index in range(count))]
    places = [*zip(columns, levels, strict=True), (0.5, max(levels) + 1)]

    def box(text: str, place: tuple[float, float], colour: str, size: int = 9) -> None:
        frame = {"boxstyle": "round", "fc": colour, "lw": 0.5}
        axes.text(*place, text, ha="center", va="center", size=size, bbox=frame)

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
    return _picture(axes)


def _best_so_far(records: Sequence[Record], across: str, score: str) -> str:
    axes, scores = _axes(across, score), [record["score"] for record in records]
    counts = range(1, len(scores) + 1)
    axes.scatter(counts, scores, s=8, c=_GREY)
    axes.step(counts, list(accumulate(scores, max)), color=_BLUE, where="post", label="best so far")
    return _picture(axes)


def _by_stage(records: Sequence[Record]) -> dict[int, list[Record]]:
    """The finite scores that all candidates of a stage have: those of the least effort."""
    stages: dict[int, list[Record]] = {}
    for record in records:
        stages.setdefault(record["stage"], []).append(record)
    # A weight for cost may have scaled the worst score.
    return {
        stage: [
            each
            for each in scored
            if each["screening"] == scored[0]["screening"] and each["score"] > WORST / 1e6
        ]
        for stage, scored in stages.items()
    }


def _columns(records: Collection[Record], across: str, up: str) -> tuple[list[float], list[float]]:
    return [record[across] for record in records], [record[up] for record in records]


def _axes(across: str, up: str, height: float = 3) -> Axes:
    """Without pyplot, which would choose a notebook's backend. Fixed margins save a layout pass."""
    # matplotlib is slow to load, and most reports of `shrink` have no chart.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    axes = Figure(figsize=(4.6, height)).add_axes((0.19, 0.16, 0.76, 0.73))
    axes.set(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.locator_params(nbins=5)
    axes.locator_params(axis="x", integer=across != _COSTS["latency"])
    if across in (_COSTS["flops"], _COSTS["params"]):
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return axes


def _picture(axes: Axes) -> str:
    from matplotlib import rc_context

    handles, labels = axes.get_legend_handles_labels()
    if named := dict(zip(labels, handles, strict=True)):
        above: Record = {"loc": "lower center", "bbox_to_anchor": (0.45, 1), "ncols": 3}
        axes.legend(named.values(), list(named), frameon=False, columnspacing=1, **above)
    picture = io.BytesIO()
    # Letters stay text, and the same run gives the same bytes.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "cafenet"}):
        axes.figure.canvas.print_figure(picture, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"
