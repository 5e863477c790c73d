"""The metric against FLOPs, for the rows that were run at several budgets."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.benchmark.rows import ROWS
from experiments.benchmark.running import PEER, PLAIN_PEER
from experiments.benchmark.table import Summary

_LABELS = {
    "ours": "CafeNet",
    "no-training": "CafeNet, no training",
    "uniform": "uniform scaling",
    PEER: "Torch-Pruning, with CafeNet's training",
    PLAIN_PEER: "Torch-Pruning",
}


def draw(rows: dict[str, Summary], path: Path) -> None:
    curves = {
        name: [
            each
            for each in row["methods"]
            if each["method"] in _LABELS and each["epochs"] == ROWS[name].epochs
        ]
        for name, row in rows.items()
        if name in ROWS
    }
    drawn = [name for name in curves if len({each["percent"] for each in curves[name]}) > 1]
    if drawn:
        figure = Figure((5 * len(drawn), 4), layout="constrained")
        for name, axes in zip(drawn, figure.subplots(1, len(drawn), squeeze=False)[0], strict=True):
            _draw_row(axes, rows[name], curves[name])
        lines = [line for each in figure.axes for line in each.get_legend_handles_labels()[0]]
        labels = {str(line.get_label()): line for line in lines}
        figure.legend(labels.values(), labels, loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, dpi=130)


def _draw_row(axes: Axes, row: Summary, points: list[Summary]) -> None:
    (split, original), *_ = row["original"]["scores"].items()
    axes.axhline(original["mean"], color="gray", linestyle=":", label="original")
    for number, (method, label) in enumerate(_LABELS.items()):
        if own := [each for each in points if each["method"] == method]:
            axes.errorbar(
                [100 * np.mean(each["flops"]) / row["original"]["flops"][0] for each in own],
                [each["scores"][split]["mean"] for each in own],
                [each["scores"][split]["std"] or 0 for each in own],
                color=f"C{number}",
                marker="o",
                capsize=3,
                label=label,
            )
    axes.set(
        title=row["title"], xlabel="FLOPs, % of the original", ylabel=f"{row['metric']}, {split}"
    )
