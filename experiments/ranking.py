"""Does a supernet rank widths as training from scratch does? Judged by Channel-Bench-Macro."""

import argparse
import csv
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from pathlib import Path, PurePath
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import kendalltau

from cafenet.cli.actions import overrides
from cafenet.cli.process import tune_process
from cafenet.methods.pipeline import open_pipeline
from cafenet.methods.request import Request
from cafenet.recipes.reading import Flat, read_recipe
from cafenet.runs.folder import CANDIDATES, RunFolder
from experiments.channel_bench import (
    BUDGET,
    BenchNet,
    key_of,
    read_table,
    true_accuracies,
    widths_of,
)
from experiments.harness import RESULTS, publish, table_of
from search.stages import Stage

Table = dict[str, dict[str, float]]

DRAWN = 300
SETTINGS: Flat = {
    "budget": str(BUDGET),
    "images.max_validation": 2000,
    "augment.crop": 2,
    "augment.cutout": 0,
    "space.widen": 1.0,
    "supernet.epochs": 5,
    "supernet.batch_size": 128,
    "supernet.small_images": 0.7,
    # The recipe's rate is unstable for a classifier with a thousand inputs.
    "supernet.lr": 0.03,
    # The table has quarters only, which is the most that a bin holds, and so one stage.
    "search.last_bin_size": 1e4,
    "search.stages": 1,
    "search.population": 20,
    "search.generations": 4,
    "search.batch_size": 64,
    "search.screen_batches": 4,
    "search.finalists": 10,
}
HEADER = ("ranked by", "Kendall tau, any cost", "tau, band", "true accuracy of the top ten")


class Ranking(NamedTuple):
    scores: Mapping[str, float]
    top_ten: list[str]


def drawn_keys(table: Table) -> tuple[list[str], list[str]]:
    """Networks of any cost, and others from 90-100% of the budget."""
    rng = np.random.default_rng(0)
    anywhere = rng.choice(sorted(table), DRAWN, replace=False).tolist()
    band = [key for key in sorted(table) if 0.9 * BUDGET <= table[key]["flops"] <= BUDGET]
    return anywhere, rng.choice(sorted({*band} - {*anywhere}), DRAWN, replace=False).tolist()


def by_a_supernet(settings: Flat, data: str, out: Path, keys: list[str]) -> Ranking:
    """What the search screens `keys` by, and the search's own top ten."""
    with open_pipeline(Request(settings, "run", BenchNet, data), RunFolder(out)) as pipeline:
        home, context = PurePath("ranking"), pipeline.context
        method = replace(pipeline.method, home=home)
        net, search = pipeline.first_supernet(method), method.settings
        scorer = pipeline.scorer(net, search)
        batches = min(search.screen_batches, scorer.batch_count)
        scores = {key: scorer.score(widths_of(net, key), batches, True).value for key in keys}
        method.select(net, Stage(1, context.constraints.limits, 1), [])
    # A candidate that survived more rounds of halving is ahead of any that did not.
    reached = {
        key_of(net, line["widths"]): (line["batches"], line["score"])
        for line in RunFolder(out).lines(home / CANDIDATES)
    }
    return Ranking(scores, best_ten(reached))


def baselines(table: Table) -> dict[str, Ranking]:
    """Rankings that cost us no training. Each picks its top ten from the whole table."""
    scores: dict[str, dict[str, float]] = {
        "the authors' AutoSlim": {key: row["autoslim_score"] for key, row in table.items()},
        "FLOPs": {key: row["flops"] for key, row in table.items()},
        "the product of the width ratios": {key: prod(map(int, key)) for key in table},
    }
    within = [key for key, row in table.items() if row["flops"] <= BUDGET]
    return {
        name: Ranking(each, best_ten({key: each[key] for key in within}))
        for name, each in scores.items()
    }


def best_ten(scores: Mapping[str, Any]) -> list[str]:
    return sorted(scores, key=scores.__getitem__, reverse=True)[:10]


def judged(rankings: Mapping[str, Ranking], table: Table) -> list[list[str]]:
    truth, rows = true_accuracies(table), []
    for name, (scores, top_ten) in rankings.items():
        figures = [
            kendalltau([scores[key] for key in keys], [truth[key] for key in keys]).statistic
            for keys in drawn_keys(table)
        ]
        figures.append(mean(truth[key] for key in top_ten))
        rows.append([name, *(f"{figure:.2f}" for figure in figures)])
    return [*rows, ["nothing: the uniform network", "", "", f"{truth['2222222']:.2f}"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the table's CSV file")
    parser.add_argument("--data", default="cifar10", help="a CIFAR-10 folder; or download it")
    parser.add_argument("--out", type=Path, default=Path("runs/ranking"), help="the run folder")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="then it only prints")
    options = parser.parse_args()
    tune_process()
    table = read_table(options.table)
    settings = read_recipe("cifar10-resnet20") | SETTINGS | overrides(options.set)
    anywhere, band = drawn_keys(table)
    ours = by_a_supernet(settings, options.data, options.out, anywhere + band)
    rows = judged({"our supernet": ours} | baselines(table), table)
    if options.set:
        print(table_of(HEADER, rows))
        return
    publish("experiments.ranking", HEADER, rows)
    with (RESULTS / "channel_bench_scores.csv").open("w", newline="") as file:
        lines = [("key", "score"), *sorted(ours.scores.items())]
        csv.writer(file, lineterminator="\n").writerows(lines)


if __name__ == "__main__":
    main()
