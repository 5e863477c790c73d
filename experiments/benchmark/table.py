"""Sum up the entries that have been run, and write the manual's tables of them."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from cafenet.errors import InputError
from cafenet.files import write_json
from experiments.benchmark.rows import ROWS
from experiments.benchmark.running import PEER, PLAIN_PEER
from experiments.harness import RESULTS, mean_and_deviation, table_of, write_section
from flops.budget import format_count

Figures = dict[str, dict[str, list[Any]]]
"""Of one model: by method and by quantity, a value for each seed."""

PUBLISHED = RESULTS / "benchmark.json"
_COLUMNS = {
    "original": "original",
    "ours": "`shrink`",
    "uniform": "with uniform widths",
    PLAIN_PEER: "Torch-Pruning",
    PEER: "with our training",
}
_KEPT = ("flops", "params", "seconds", "latency_ms", "machine", "commit")


def summarize(out: Path, part: str) -> dict[str, Figures]:
    """A score is that of a model's first test set."""
    models: dict[str, Figures] = {}
    for name in ROWS:
        for file in sorted((out / name / part).glob("[!.]*.json")):
            entry = json.loads(file.read_text())
            own = models.setdefault(name, {}).setdefault(entry["method"], defaultdict(list))
            own["score"].append(round(next(iter(entry["scores"].values())), 3))
            for key in _KEPT:
                own[key].append(entry[key])
    return models


def publish(models: dict[str, Figures]) -> None:
    """These models' figures replace their own. The others stay."""
    commits = {each for own in models.values() for row in own.values() for each in row["commit"]}
    if len(commits) > 1 or any(each.endswith("dirty") for each in commits):
        raise InputError(f"The entries are of {sorted(commits)}, and not of one commit.")
    stated = published()
    for name, figures in models.items():
        if missing := sorted({"ours", *stated.get(name, ())} - figures.keys()):
            raise InputError(f"Nothing is published, since {name} lacks {', '.join(missing)}.")
    write_json(PUBLISHED, stated | models)
    for name, content in sections(stated | models).items():
        write_section(f"experiments.benchmark table: {name}", content)


def published() -> dict[str, Figures]:
    return json.loads(PUBLISHED.read_text())


def sections(models: dict[str, Figures]) -> dict[str, str]:
    header = ["model", *_COLUMNS.values(), "our time to their scores"]
    trained = [
        _beside_peers(name, models[name]) for name in ROWS if name in models.keys() - {"vgg11"}
    ]
    return {
        "before and after": _before_and_after(models["resnet18"]),
        "peers": table_of(header, trained),
        "all figures": all_figures(models),
    }


def all_figures(models: dict[str, Figures]) -> str:
    header = ["model", "method", "score", "FLOPs", "parameters", "speed-up", "seconds"]
    rows = [row for name in ROWS if name in models for row in _in_full(name, models[name])]
    machines = defaultdict(list)
    for name, figures in models.items():
        for machine in sorted({each for own in figures.values() for each in own["machine"]}):
            machines[machine].append(ROWS[name].title)
    origins = (f"{machine} ({', '.join(titles)})" for machine, titles in machines.items())
    return f"{table_of(header, rows)}\n\nMeasured on: {'. '.join(origins)}."


def time_to_reach(figures: Figures, peer: str, sign: int) -> str:
    """Our share of the peer's time. Between half and all of it, the score is taken to rise evenly
    with the time's logarithm."""
    if not {"half-time", peer} <= figures.keys():
        return "not measured"
    half, whole, aim = (sign * fmean(figures[x]["score"]) for x in ("half-time", "ours", peer))
    if half >= aim:
        return "≤ 0.5"
    return "> 1" if whole < aim else f"{2 ** ((aim - whole) / (whole - half)):.2f}"


def _beside_peers(name: str, figures: Figures) -> list[str]:
    row = ROWS[name]
    scores = (mean_and_deviation(figures[x]["score"]) if x in figures else "" for x in _COLUMNS)
    times = dict.fromkeys(time_to_reach(figures, peer, row.sign) for peer in (PLAIN_PEER, PEER))
    return [f"{row.title}, {row.metric}", *scores, " and ".join(times)]


def _before_and_after(figures: Figures) -> str:
    times = map(fmean, zip(*figures["ours"]["latency_ms"], strict=True))
    rows = [
        [name, f"{fmean(own['score']):.2f}%", *_costs(own), f"{ms:.1f} ms"]
        for name, own, ms in zip(
            ("original", f"after {fmean(figures['ours']['seconds']):.0f} seconds"),
            (figures["original"], figures["ours"]),
            times,
            strict=True,
        )
    ]
    return table_of(["ResNet-18", "accuracy", "FLOPs", "parameters", "latency"], rows)


def _in_full(name: str, figures: Figures) -> Iterator[list[str]]:
    original = figures["original"]
    title = f"{ROWS[name].title}, {ROWS[name].metric}"
    yield [title, "original", mean_and_deviation(original["score"]), *_costs(original), "", ""]
    for method in sorted(figures.keys() - {"original"}):
        own = figures[method]
        speed_up = fmean(before / after for before, after in own["latency_ms"])
        times = f"{speed_up:.1f}", f"{fmean(own['seconds']):.0f}"
        yield ["", method, mean_and_deviation(own["score"]), *_costs(own), *times]


def _costs(own: dict[str, list[Any]]) -> list[str]:
    return [format_count(fmean(own[key])) for key in ("flops", "params")]
