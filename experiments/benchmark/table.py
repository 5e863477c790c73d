"""Sum up the entries that have been run, as figures and as Markdown."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from experiments.benchmark.comparison import Entry
from experiments.benchmark.rows import ROWS
from experiments.harness import RESULTS
from flops.budget import format_count

Summary = dict[str, Any]

PUBLISHED = RESULTS / "benchmark.json"


def published() -> dict[str, Summary]:
    return json.loads(PUBLISHED.read_text()) if PUBLISHED.exists() else {}


def summarize(out: Path, part: str) -> dict[str, Summary]:
    """By row. Those of validation data have names of their own."""
    rows = {}
    for name, row in ROWS.items():
        if not (original := out / name / f"original-{part}.json").exists():
            continue
        repeats = defaultdict(list)
        for file in sorted((out / name).glob(f"*-percent/*-epochs/{part}/[!.]*.json")):
            entry = json.loads(file.read_text())
            asked = entry["asked"]
            repeats[-asked["percent"], asked["epochs"], asked["method"]].append(entry)
        rows[name if part == "test" else f"{name}, {part}"] = {
            "title": row.title,
            "metric": row.metric,
            "original": _over_seeds([json.loads(original.read_text())]),
            "methods": [_method(repeats[key]) for key in sorted(repeats)],
            "tuned": tuned_in(out / name) if part == "test" else {},
        }
    return rows


def tuned_in(folder: Path) -> dict[str, Summary]:
    """Torch-Pruning's settings by budget: those in that row's folder, or else the published."""
    files = sorted(folder.glob("*-percent/tuned.json"))
    own = {file.parent.name: json.loads(file.read_text()) for file in files}
    return published().get(folder.name, {}).get("tuned", {}) | own


def as_markdown(row: Summary) -> str:
    """On validation data, which an original may have learnt, each method stands beside `ours`."""
    splits = list(row["original"]["scores"])
    of_parts = splits == ["validation"]
    header = ["method", "budget", *(f"{row['metric']}, {split}" for split in splits)]
    header += ["gain"] * of_parts
    header += ["seeds", "FLOPs", "parameters", "speed-up", "seconds", "allowed"]
    lines = [header, ["---"] + ["---:"] * (len(header) - 1)]
    if not of_parts:
        original = row["original"]
        lines.append(["original", "", *_scores(original), "", *_costs(original), *[""] * 3])
    for each in row["methods"]:
        flops, params = _costs(each)
        lines.append(
            [
                each["method"],
                f"{each['percent']:g}%",
                *_scores(each),
                *([_gain(each, row["methods"])] if of_parts else []),
                str(len(each["seeds"])),
                flops + " (over budget)" * (max(each["flops"]) > each["budget"]),
                params,
                f"{np.mean([before / after for before, after in each['latency_ms']]):.1f}",
                f"{np.mean(each['seconds']):.0f}",
                _time_range(each["allowed"]),
            ]
        )
    table = "".join(f"| {' | '.join(each)} |\n" for each in lines)
    title = row["title"] + ", on validation data" * of_parts
    return f"### {title}\n\n{table}\n{_machines(row['methods'])}\n"


def _method(entries: list[Entry]) -> Summary:
    asked = [entry["asked"] for entry in entries]
    return {
        **{key: asked[0][key] for key in ("method", "percent", "budget", "epochs")},
        "seeds": [each["seed"] for each in asked],
        **_over_seeds(entries),
        **{key: [entry[key] for entry in entries] for key in ("seconds", "latency_ms")},
        "allowed": _distinct([round(each["allowed"], 2) for each in asked]),
        "settings": _distinct([each["settings"] for each in asked]),
    }


def _over_seeds(entries: list[Entry]) -> Summary:
    splits = entries[0]["scores"]
    return {
        "scores": {each: _spread([entry["scores"][each] for entry in entries]) for each in splits},
        **{key: [entry[key] for entry in entries] for key in ("flops", "params")},
        **{key: _distinct([entry[key] for entry in entries]) for key in ("machine", "versions")},
    }


def _spread(scores: list[float]) -> Summary:
    return {
        "mean": round(np.mean(scores), 3),
        "std": round(np.std(scores, ddof=1), 3) if len(scores) > 1 else None,
        "by seed": [round(score, 3) for score in scores],
    }


def _distinct(values: list[Any]) -> list[Any]:
    return [value for index, value in enumerate(values) if value not in values[:index]]


def _scores(summary: Summary) -> list[str]:
    return [
        f"{each['mean']:.2f}" + ("" if each["std"] is None else f" ± {each['std']:.2f}")
        for each in summary["scores"].values()
    ]


def _gain(method: Summary, methods: list[Summary]) -> str:
    """Over `ours` with the same `--set`, with the standard error of that difference."""
    _, *overrides = method["method"].split(", ")
    key = (", ".join(["ours", *overrides]), method["percent"], method["epochs"])
    ours = [each for each in methods if (each["method"], each["percent"], each["epochs"]) == key]
    if ours in ([], [method]):
        return ""
    own, usual = (each["scores"]["validation"]["by seed"] for each in (method, *ours))
    gain = f"{np.mean(own) - np.mean(usual):+.2f}"
    if min(len(own), len(usual)) == 1:
        return gain
    return f"{gain} ± {np.sqrt(sum(np.var(each, ddof=1) / len(each) for each in (own, usual))):.2f}"


def _machines(methods: list[Summary]) -> str:
    budgets = defaultdict(list)
    for each in methods:
        for machine in each["machine"]:
            budgets[machine].append(f"{each['percent']:g}%")
    if len(budgets) == 1:
        return f"On {next(iter(budgets))}."
    return " ".join(
        f"At {' and '.join(_distinct(own))} on {each}." for each, own in budgets.items()
    )


def _time_range(seconds: list[float]) -> str:
    """Empty for a method without a limit."""
    if not any(seconds):
        return ""
    return " to ".join(_distinct([f"{min(seconds):.0f}", f"{max(seconds):.0f}"]))


def _costs(summary: Summary) -> list[str]:
    return [format_count(float(np.mean(summary[key]))) for key in ("flops", "params")]
