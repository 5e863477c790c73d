"""Which parts of the method earn their cost: `cifar10-paper` with one change at a time.

Each variant is searched with several seeds on part of the training images. Its winners are
retrained, and judged on 10,000 others, so the test set has no say in any default.
"""

import time
from functools import partial
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from cafenet.cli.actions import overrides
from cafenet.methods.request import Request
from cafenet.recipes.reading import Flat, read_recipe
from cafenet.tasks.objective import Objective, mean_over
from experiments.harness import (
    Task,
    held_out_cifar,
    parallel_study_parser,
    remembered_in_parallel,
    retrain_alone,
    save_result,
    scratch_pipeline,
)


def epochs(first: int, later: int) -> Flat:
    return {"supernet.epochs": first, "supernet.later_epochs": later}


PAPER: Flat = epochs(2, 2) | {"search.finalists": 3}
# The epochs even out the time, as far as whole epochs can.
VARIANTS: dict[str, Flat] = {
    "the paper's method": {},
    "ranked by the trend": {"search.rank_by": "trend"},
    "width prior": {"search.width_prior": 1.0},
    "r = 0": {"space.offset": 0} | epochs(3, 3),
    "r = 2": {"space.offset": 2} | epochs(1, 1),
    "random pattern": {"supernet.pattern": "random"} | epochs(3, 3),
    "equal bins": {"search.bins": "equal"},
    "one stage": {"search.stages": 1, "supernet.epochs": 6, "search.generations": 12},
    "random search": {"search.strategy": "random"},
    "greedy slimming": {"search.strategy": "greedy"},
    "draws on the budget": {"supernet.budget_share": 1.0},
    "sandwich": {"space.offset": 0, "supernet.sandwich": True} | epochs(1, 1),
    "accuracy as the score": {"search.metric": "accuracy"},
    "decay of unused channels": {"supernet.decay_unused": True},
    "trained finalists": {"search.trained_finalists": 3} | epochs(1, 1),
}


def retrained(variant: str, data: Path, settings: Flat) -> dict[str, Any]:
    with scratch_pipeline(Request(settings, data=data)) as pipeline:
        started = time.perf_counter()
        if variant == "uniform":
            widths = pipeline.space.uniform_baseline(pipeline.constraints)
        else:
            widths = pipeline.search_stages()[0]["widths"]
        seconds, done = time.perf_counter() - started, retrain_alone(pipeline, widths)
        batches = pipeline.tasks.batcher.plain(pipeline.tasks.data.test, 1000)
        loss = mean_over(pipeline.runtime.hardware.place(done.network), batches, Objective().loss())
        return done.summary | {"loss": loss, "seconds": seconds}


def main() -> None:
    parser = parallel_study_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--images", type=int, default=40_000, help="to search and retrain on")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[*VARIANTS])
    options = parser.parse_args()
    data, given = held_out_cifar(options.data, options.work, options.images), overrides(options.set)
    variants = ["uniform", *options.variants]
    common = read_recipe("cifar10-paper") | PAPER | given
    tasks = {
        f"{variant}, {seed}": Task(
            partial(retrained, variant, data), common | VARIANTS.get(variant, {}) | {"seed": seed}
        )
        for seed in range(options.seeds)
        for variant in variants
    }
    work = options.work / f"ablations-{options.images}"
    done = remembered_in_parallel(work, tasks, options.processes)
    found = {}
    for variant in variants:
        networks = [done[f"{variant}, {seed}"] for seed in range(options.seeds)]
        accuracies = [network["test_accuracy"] for network in networks]
        found[f"{variant}; {options.images} images"] = {
            "mean": round(mean(accuracies), 2),
            "deviation": round(stdev(accuracies), 2),
            "mean loss": round(mean(network["loss"] for network in networks), 4),
            "seconds to search": round(mean(network["seconds"] for network in networks)),
            "accuracies": " ".join(map(str, accuracies)),
            "settings": given,
        }
    save_result("ablations", found)


if __name__ == "__main__":
    main()
