"""Does a supernet rank widths as training from scratch does? Judged by Channel-Bench-Macro."""

import csv
from collections.abc import Mapping
from functools import partial
from math import prod
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from scipy.stats import kendalltau

from cafenet.pipeline.searching import scorer_of
from cafenet.pipeline.setup import Request
from cafenet.pipeline.stages import search_widths
from cafenet.recipes.reading import Flat, read_recipe
from cafenet.runs.folder import CANDIDATES
from experiments.channel_bench import (
    BUDGET,
    BenchNet,
    key_of,
    read_table,
    true_accuracies,
    widths_of,
)
from experiments.harness import (
    RESULTS,
    remembered_in_parallel,
    save_result,
    scratch_job,
    study_parser,
)

HALF = 300
SETTINGS: Flat = {
    "budget": str(BUDGET),
    "augment.cutout": 0,
    "space.widen": 1.0,
    # The table has quarters only, which is the most that a bin holds, and so one stage.
    "search.last_bin_size": 1e4,
    "search.stages": 1,
    "search.generations": 6,
    "search.finalists": 20,
    "supernet.batch_size": 256,
    "supernet.epochs": 20,
    "supernet.lr": 0.03,
}
VARIANTS: dict[str, Flat] = {
    "defaults": {},
}


def drawn_keys(table: Mapping[str, Mapping[str, float]]) -> tuple[list[str], list[str]]:
    """Networks of any cost, and others from 90-100% of the budget."""
    rng = np.random.default_rng(0)
    anywhere = rng.choice(sorted(table), HALF, replace=False).tolist()
    band = [key for key in sorted(table) if 0.9 * BUDGET <= table[key]["flops"] <= BUDGET]
    return anywhere, rng.choice(sorted({*band} - {*anywhere}), HALF, replace=False).tolist()


def scored(settings: Flat, data: str, keys: list[str]) -> dict[str, Any]:
    """The score that the search screens each of `keys` by, and the search's own top ten."""
    request = Request(read_recipe("cifar10-resnet20") | SETTINGS | settings, BenchNet, data)
    with scratch_job(request) as job:
        net, search = search_widths(job).net, job.setup.recipe.search
        scorer = scorer_of(job, net, search)
        scores = {
            key: scorer.score(widths_of(net, key), search.screen_batches, screening=True).value
            for key in keys
        }
        # A candidate that got further in the race is ahead of any that did not.
        standing = {
            key_of(net, line["widths"]): (line["batches"], line["score"])
            for line in job.writer.read(lambda folder: folder.lines(CANDIDATES))
        }
        return {"scores": scores, "top ten": best_ten(standing)}


def best_ten(scores: Mapping[str, Any]) -> list[str]:
    return sorted(scores, key=scores.__getitem__, reverse=True)[:10]


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("table", type=Path, help="the table's CSV file")
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    table = read_table(options.table)
    truth, (anywhere, band) = true_accuracies(table), drawn_keys(table)
    tasks = {
        name: partial(scored, settings, options.data, anywhere + band)
        for name, settings in VARIANTS.items()
    }
    rankings = remembered_in_parallel(options.work / "ranking", tasks, options.processes)
    baselines: dict[str, dict[str, float]] = {
        "AutoSlim": {key: row["autoslim_score"] for key, row in table.items()},
        "FLOPs": {key: row["flops"] for key, row in table.items()},
        "product of the ratios": {key: prod(map(int, key)) for key in table},
    }
    for name, scores in baselines.items():
        within = {key: score for key, score in scores.items() if table[key]["flops"] <= BUDGET}
        rankings[name] = {"scores": scores, "top ten": best_ten(within)}

    def tau(scores: Mapping[str, float], keys: list[str]) -> float:
        pairs = [(scores[key], truth[key]) for key in keys]
        return round(float(kendalltau(*zip(*pairs, strict=True)).statistic), 3)

    found = {
        name: {
            "tau, any cost": tau(ranking["scores"], anywhere),
            "tau, band": tau(ranking["scores"], band),
            "tau, both": tau(ranking["scores"], anywhere + band),
            "top ten": round(mean(truth[key] for key in ranking["top ten"]), 2),
        }
        for name, ranking in rankings.items()
    }
    save_result("ranking", found)
    with (RESULTS / "channel_bench_scores.csv").open("w", newline="") as file:
        rows = sorted(rankings["defaults"]["scores"].items())
        csv.writer(file, lineterminator="\n").writerows([("key", "score"), *rows])


if __name__ == "__main__":
    main()
