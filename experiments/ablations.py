"""Which parts of the method earn their cost: `cifar10-quick` with one change at a time.

Each variant is searched with several seeds on 40,000 training images. Its winners are retrained,
and judged on the other 10,000, so the test set has no say in any default.
"""

import time
from functools import partial
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from cafenet.pipeline.retraining import Retrainer
from cafenet.pipeline.setup import Request
from cafenet.pipeline.spaces import uniform_rival
from cafenet.pipeline.stages import search_widths
from cafenet.recipes.reading import Flat, read_recipe
from experiments.harness import (
    held_out_cifar,
    remembered_in_parallel,
    save_result,
    scratch_job,
    study_parser,
)


def epochs(first: int, later: int) -> Flat:
    return {"supernet.epochs": first, "supernet.later_epochs": later}


# The epochs even out the time, as far as whole epochs can.
VARIANTS: dict[str, Flat] = {
    "defaults": {},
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
}


def request_of(variant: str, seed: int, data: Path) -> Request:
    settings = read_recipe("cifar10-quick") | epochs(2, 2) | {"seed": seed, "retrain.seeds": 1}
    return Request(settings | VARIANTS.get(variant, {}), data=data)


def retrained(variant: str, seed: int, data: Path) -> dict[str, Any]:
    with scratch_job(request_of(variant, seed, data)) as job:
        if variant == "uniform":
            widths = uniform_rival(job.setup.net, job.setup.goal, load=1)
        else:
            widths = search_widths(job).winners[-1]["widths"]
        return Retrainer(job).retrain(widths).summary


def seconds(variant: str, data: Path) -> float:
    with scratch_job(request_of(variant, 0, data)) as job:
        started = time.perf_counter()
        search_widths(job)
        return time.perf_counter() - started


def main() -> None:
    parser = study_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    data, variants = held_out_cifar(options.data, options.work), ["uniform", *VARIANTS]
    tasks = {
        f"{variant}, {seed}": partial(retrained, variant, seed, data)
        for seed in range(options.seeds)
        for variant in variants
    }
    done = remembered_in_parallel(options.work / "ablations", tasks, options.processes)
    found = {}
    for variant in variants:
        networks = [done[f"{variant}, {seed}"] for seed in range(options.seeds)]
        accuracies = [network["test_accuracy"] for network in networks]
        found[variant] = {
            "mean": round(mean(accuracies), 2),
            "deviation": round(stdev(accuracies), 2),
            "accuracies": " ".join(map(str, accuracies)),
        }
    save_result("ablations", found)


if __name__ == "__main__":
    main()
