"""Does a supernet rank widths as training from scratch does? Judged by Channel-Bench-Macro."""

import csv
from collections.abc import Mapping
from functools import cache, partial
from math import prod
from pathlib import Path, PurePath
from statistics import mean
from typing import Any

import numpy as np
import torch
from scipy.stats import kendalltau

from cafenet.cli.actions import overrides
from cafenet.methods.request import Request
from cafenet.methods.widths.opening import open_pipeline
from cafenet.methods.widths.pipeline import Pipeline
from cafenet.recipes.reading import Flat, read_recipe
from cafenet.recipes.schema import SearchSettings
from cafenet.runs.folder import CANDIDATES, RunFolder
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
    Task,
    parallel_study_parser,
    remembered_in_parallel,
    save_result,
    search_of,
)
from experiments.other_scores import Score, by_importance, from_both_ends
from search.evolution import Evolution
from search.strategy import run_search
from search.surrogate import surrogate_scores
from supernet.network import Supernet

HALF = 300
SETTINGS: Flat = {
    "augment.cutout": 0,
    "space.widen": 1.0,
    # The table has quarters only, which is the most that a bin holds, and so one stage.
    "search.last_bin_size": 1e4,
    "search.stages": 1,
    "search.generations": 6,
    "search.finalists": 20,
    "search.screen_batches": 4,
    "supernet.epochs": 20,
    # The recipe's rate is unstable for a classifier with a thousand inputs.
    "supernet.lr": 0.03,
}
# The epochs roughly even out the time.
SUPERNETS: dict[str, Flat] = {
    "min-min": {},
    "random pattern": {"supernet.pattern": "random", "supernet.epochs": 30},
    "r = 0": {"space.offset": 0, "supernet.epochs": 30},
    "draws on the budget": {"supernet.budget_share": 0.5},
    "sandwich": {"space.offset": 0, "supernet.sandwich": True, "supernet.epochs": 8},
    "both ends": {"space.offset": 0, "supernet.epochs": 16},
    "importance": {"supernet.epochs": 16},
}
OTHER_SCORES = {"both ends": from_both_ends, "importance": by_importance}
SCORES: dict[str, Flat] = {"loss": {"width_prior": 0.0}, "loss and prior": {"width_prior": 1.0}}
DEFAULT_SUPERNET, DEFAULT_SCORE = "min-min", "loss"
PIXELS = 32


def drawn_keys(table: Mapping[str, Mapping[str, float]]) -> tuple[list[str], list[str]]:
    """Networks of any cost, and others from 90-100% of the budget."""
    rng = np.random.default_rng(0)
    anywhere = rng.choice(sorted(table), HALF, replace=False).tolist()
    near_budget = [key for key in sorted(table) if 0.9 * BUDGET <= table[key]["flops"] <= BUDGET]
    return anywhere, rng.choice(sorted({*near_budget} - {*anywhere}), HALF, replace=False).tolist()


def at_size(pixels: int) -> Flat:
    """Smaller images train faster. The budget stays that of the uniform network."""
    net = Supernet(BenchNet(), torch.zeros(1, 3, pixels, pixels))
    return {"images.size": pixels, "budget": str(net.flops(net.uniform(0.5)))}


def rankings_of(
    supernet: str, data: str, work: Path, keys: list[str], settings: Flat
) -> dict[str, Any]:
    """For each score: what the search screens `keys` by, and the search's own top ten."""
    request = Request(settings, BenchNet, data)
    with open_pipeline(request, RunFolder(work / supernet), quiet=True) as pipeline:
        if supernet in OTHER_SCORES:
            return rankings_by(OTHER_SCORES[supernet](pipeline), pipeline, keys)
        net, rankings = pipeline.first_supernet(), {}
        searches = {
            name: pipeline.recipe.search.model_copy(update=each) for name, each in SCORES.items()
        }
        scorer = pipeline.scorer(net, searches["loss"])
        batches = min(searches["loss"].screen_batches, scorer.batch_count)
        losses = {key: scorer.score(widths_of(net, key), batches, True).value for key in keys}
        for name, search in searches.items():
            prior = pipeline.scorer(net, search).prior
            scores = {key: losses[key] + prior(widths_of(net, key)) for key in keys}
            lines = searched(pipeline, net, search, PurePath(name))
            # A candidate that survived more rounds of halving is ahead of any that did not.
            reached = {
                key_of(net, each["widths"]): (each["batches"], each["score"]) for each in lines
            }
            screened = {
                key_of(net, each["widths"]): each["score"] for each in lines if each["screening"]
            }
            rankings[name] = {"scores": scores, "top ten": best_ten(reached)}
            rankings[f"trend of {name}"] = {
                "scores": surrogate_of(scores),
                "top ten": best_ten(surrogate_of(screened)),
            }
        return rankings


def rankings_by(score: Score, pipeline: Pipeline, keys: list[str]) -> dict[str, Any]:
    """The top ten are of an evolution of as many candidates as the other searches have."""
    net, space, search = pipeline.net, pipeline.space, pipeline.recipe.search
    score_of, grid = cache(lambda key: score(widths_of(net, key))), space.grid(pipeline.constraints)
    uniform = grid.rescale(space.ordered(net.widest))
    found = run_search(
        Evolution(grid, search.population, pipeline.recipe.seed, [uniform]),
        lambda batch: [score_of(key_of(net, space.named(each))) for each in batch],
        search.generations,
    )
    reached = {key_of(net, space.named(each)): value for each, value in found.items()}
    scores = {key: score_of(key) for key in keys}
    return {
        "loss": {"scores": scores, "top ten": best_ten(reached)},
        "trend of loss": {
            "scores": surrogate_of(scores),
            "top ten": best_ten(surrogate_of(reached)),
        },
    }


def searched(
    pipeline: Pipeline, net: Supernet, settings: SearchSettings, home: PurePath
) -> list[dict[str, Any]]:
    search_of(pipeline, net, settings, home).winner("Searching", net.uniform(1.0))
    return pipeline.writer.read(lambda folder: folder.lines(home / CANDIDATES))


def surrogate_of(scores: Mapping[str, float]) -> dict[str, float]:
    """A key's digits will do for its widths, since the fit is blind to each group's unit."""
    fitted = surrogate_scores({tuple(map(int, key)): score for key, score in scores.items()})
    return dict(zip(scores, fitted.values(), strict=True))


def best_ten(scores: Mapping[str, Any]) -> list[str]:
    return sorted(scores, key=scores.__getitem__, reverse=True)[:10]


def baselines(table: Mapping[str, Mapping[str, float]]) -> dict[str, Any]:
    """Rankings that cost us no training. Each picks its top ten from the whole table."""
    scores: dict[str, dict[str, float]] = {
        "AutoSlim": {key: row["autoslim_score"] for key, row in table.items()},
        "FLOPs": {key: row["flops"] for key, row in table.items()},
        "product of the ratios": {key: prod(map(int, key)) for key in table},
    }
    within = [key for key, row in table.items() if row["flops"] <= BUDGET]
    return {
        name: {"scores": each, "top ten": best_ten({key: each[key] for key in within})}
        for name, each in scores.items()
    }


def main() -> None:
    parser = parallel_study_parser(__doc__)
    parser.add_argument("table", type=Path, help="the table's CSV file")
    parser.add_argument("--supernets", nargs="+", choices=SUPERNETS, default=[*SUPERNETS])
    parser.add_argument("--pixels", type=int, default=PIXELS, help="of the supernets' images")
    options = parser.parse_args()
    table = read_table(options.table)
    truth, (anywhere, near_budget) = true_accuracies(table), drawn_keys(table)
    work, given = options.work / f"ranking-{options.pixels}", overrides(options.set)
    common = read_recipe("cifar10-resnet20") | SETTINGS | at_size(options.pixels)
    tasks = {
        name: Task(
            partial(rankings_of, name, options.data, work, anywhere + near_budget),
            common | SUPERNETS[name] | given,
        )
        for name in options.supernets
    }
    done = remembered_in_parallel(work, tasks, options.processes)

    def tau(scores: Mapping[str, float], keys: list[str]) -> float:
        pairs = [(scores[key], truth[key]) for key in keys]
        return round(float(kendalltau(*zip(*pairs, strict=True)).statistic), 3)

    def judged(rankings: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: {
                "tau, any cost": tau(ranking["scores"], anywhere),
                "tau, band": tau(ranking["scores"], near_budget),
                "tau, both": tau(ranking["scores"], anywhere + near_budget),
                "top ten": round(mean(truth[key] for key in ranking["top ten"]), 2),
            }
            for name, ranking in rankings.items()
        }

    scale = f"{options.pixels} pixels, {(SETTINGS | given)['search.screen_batches']} batches"
    found = {f"{name}, {scale}": judged(each) | {"settings": given} for name, each in done.items()}
    save_result("ranking", {"baselines": judged(baselines(table))} | found)
    if DEFAULT_SUPERNET in done and options.pixels == PIXELS:
        with (RESULTS / "channel_bench_scores.csv").open("w", newline="") as file:
            rows = sorted(done[DEFAULT_SUPERNET][DEFAULT_SCORE]["scores"].items())
            csv.writer(file, lineterminator="\n").writerows([("key", "score"), *rows])


if __name__ == "__main__":
    main()
