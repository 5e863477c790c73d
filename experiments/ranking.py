"""Does a supernet rank widths as training from scratch does? Judged by Channel-Bench-Macro."""

import argparse
import csv
from collections.abc import Mapping
from math import prod
from pathlib import Path
from statistics import mean

import numpy as np
from scipy.stats import kendalltau

from cafenet.cli.actions import overrides
from cafenet.cli.process import tune_process
from cafenet.methods.pipeline import open_pipeline
from cafenet.methods.request import Request
from cafenet.recipes.reading import Flat, read_recipe
from cafenet.runs.folder import RunFolder
from experiments.channel_bench import (
    BUDGET,
    BenchNet,
    read_table,
    true_accuracies,
    widths_of,
)
from experiments.harness import RESULTS, publish, table_of
from search.law import USUAL_PRIOR, Law

Table = dict[str, dict[str, float]]

DRAWN = 300
GROUPS = 7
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
    "search.batch_size": 64,
    "search.screen_batches": 4,
}
HEADER = ("ranked by", "Kendall tau, any cost", "tau, band", "true accuracy of the top ten")


def drawn_keys(table: Table) -> tuple[list[str], list[str]]:
    """Networks of any cost, and others from 90-100% of the budget."""
    rng = np.random.default_rng(0)
    anywhere = rng.choice(sorted(table), DRAWN, replace=False).tolist()
    band = [key for key in sorted(table) if 0.9 * BUDGET <= table[key]["flops"] <= BUDGET]
    return anywhere, rng.choice(sorted({*band} - {*anywhere}), DRAWN, replace=False).tolist()


def by_a_supernet(settings: Flat, data: str, out: Path, keys: list[str]) -> dict[str, float]:
    with open_pipeline(Request(settings, "run", BenchNet, data), RunFolder(out)) as pipeline:
        net, search = pipeline.first_supernet(pipeline.method), pipeline.method.settings
        scorer = pipeline.scorer(net, search)
        batches = min(search.screen_batches, scorer.batch_count)
        return {key: scorer.score(widths_of(net, key), batches, True).value for key in keys}


def stored_scores(path: Path, column: str) -> dict[str, float]:
    """Higher is better, so a loss is negated."""
    sign = -1 if column.endswith("loss") else 1
    return {key: sign * row[column] for key, row in read_table(path).items()}


def by_the_law(scores: Mapping[str, float], table: Table) -> dict[str, float]:
    """Of all networks. As in a search, it is fitted to the scores of those of any cost."""
    quarters = {key: tuple(map(int, key)) for key in table}
    drawn = {quarters[key]: scores[key] for key in drawn_keys(table)[0]}
    law = Law([[1, 2, 3, 4]] * GROUPS).fitted(drawn, USUAL_PRIOR, ["width"] * GROUPS)
    return {key: law(each) for key, each in quarters.items()}


def baselines(table: Table) -> dict[str, dict[str, float]]:
    """Scores that cost us no training."""
    return {
        "the authors' AutoSlim": {key: row["autoslim_score"] for key, row in table.items()},
        "FLOPs": {key: row["flops"] for key, row in table.items()},
        "the product of the width ratios": {key: prod(map(int, key)) for key in table},
    }


def judged(rankings: Mapping[str, Mapping[str, float]], table: Table) -> list[list[str]]:
    truth, rows = true_accuracies(table), []
    for name, scores in rankings.items():
        figures = [
            kendalltau([scores[key] for key in keys], [truth[key] for key in keys]).statistic
            for keys in drawn_keys(table)
        ]
        within = [key for key in scores if table[key]["flops"] <= BUDGET]
        top_ten = sorted(within, key=scores.__getitem__, reverse=True)[:10]
        figures.append(mean(truth[key] for key in top_ten))
        rows.append([name, *(f"{figure:.2f}" for figure in figures)])
    return [*rows, ["nothing: the uniform network", "", "", f"{truth['2222222']:.2f}"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the table's CSV file")
    parser.add_argument("--data", default="cifar10", help="a CIFAR-10 folder; or download it")
    parser.add_argument("--out", type=Path, default=Path("runs/ranking"), help="the run folder")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="then it only prints")
    parser.add_argument(
        "--stored", nargs=2, metavar=("CSV", "COLUMN"), help="only print how these scores rank"
    )
    options = parser.parse_args()
    tune_process()
    table = read_table(options.table)
    if options.stored:
        scores = stored_scores(Path(options.stored[0]), options.stored[1])
    else:
        settings = read_recipe("cifar10-resnet20") | SETTINGS | overrides(options.set)
        anywhere, band = drawn_keys(table)
        scores = by_a_supernet(settings, options.data, options.out, anywhere + band)
    law = by_the_law(scores, table)
    rows = judged({"the law": law, "the supernet's own scores": scores} | baselines(table), table)
    if options.set or options.stored:
        print(table_of(HEADER, rows))
        return
    publish("experiments.ranking", HEADER, rows)
    with (RESULTS / "channel_bench_scores.csv").open("w", newline="") as file:
        lines = [(key, scores[key], law[key]) for key in sorted(scores)]
        csv.writer(file, lineterminator="\n").writerows([("key", "score", "law"), *lines])


if __name__ == "__main__":
    main()
