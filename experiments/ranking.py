"""Does a supernet rank widths as training from scratch does? Judged by Channel-Bench-Macro."""

import argparse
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
from experiments.harness import publish
from search.law import Law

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
    "search.generations": 2,
    "search.batch_size": 128,
    "search.finalists": 1,
    # Nothing is retrained here, but the law allows for the length of the table's trainings.
    "retrain.epochs": 60,
}
HEADER = ("ranked by", "Kendall tau, any cost", "tau, band", "true accuracy of the top ten")


def drawn_keys(table: Table) -> tuple[list[str], list[str]]:
    """Networks of any cost, and others from 90-100% of the budget."""
    rng = np.random.default_rng(0)
    anywhere = rng.choice(sorted(table), DRAWN, replace=False).tolist()
    band = [key for key in sorted(table) if 0.9 * BUDGET <= table[key]["flops"] <= BUDGET]
    return anywhere, rng.choice(sorted({*band} - {*anywhere}), DRAWN, replace=False).tolist()


def by_the_law(settings: Flat, data: str, out: Path, table: Table) -> dict[str, float]:
    """What the search maximises, for all networks."""
    with open_pipeline(Request(settings, "run", BenchNet, data), RunFolder(out)) as pipeline:
        stage, net = pipeline.search_stages(), pipeline.context.net
    centre, slopes = (tuple(stage[key].values()) for key in ("centre", "slopes"))
    law = Law([group.legal_widths() for group in net.groups], centre, slopes=slopes)
    return {key: law(net.space().ordered(widths_of(net, key))) for key in table}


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
    options = parser.parse_args()
    tune_process()
    table = read_table(options.table)
    settings = read_recipe("cifar10-resnet20") | SETTINGS | overrides(options.set)
    law = by_the_law(settings, options.data, options.out, table)
    rows = judged({"the law": law} | baselines(table), table)
    publish("experiments.ranking", HEADER, rows, only_print=bool(options.set))


if __name__ == "__main__":
    main()
