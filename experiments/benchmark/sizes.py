"""Several sizes from one descent, beside separate calls and Torch-Pruning, in the same time.

    python -m experiments.benchmark.sizes --out DIR --cifar10 ... --sst2 ...

It scores on validation data, and needs an otherwise idle machine. The same command continues.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
from torch import nn

import cafenet
from cafenet.cli.process import tune_process
from experiments.benchmark.peer import prune_and_train
from experiments.benchmark.peer_settings import PeerSettings
from experiments.benchmark.rows import ROWS, add_folder_options, loaded
from experiments.benchmark.tuning import TUNED
from experiments.benchmark.workload import Workload
from experiments.harness import hide_gpus, is_changed, publish, remembered

PERCENTS = (40, 16, 6.4)
MODELS = ("resnet18", "distilbert")


@dataclass(frozen=True)
class Descents:
    """Each gives a network for each size that it aims at, in `seconds` for all of them."""

    workload: Workload
    peer: PeerSettings
    seconds: float
    seed: int

    def one_call(self) -> list[nn.Module]:
        return self._shrunk(PERCENTS, self.seconds)

    def three_calls(self) -> list[nn.Module]:
        return [self._shrunk((each,), self.seconds / len(PERCENTS))[0] for each in PERCENTS]

    def only_the_smallest(self) -> list[nn.Module]:
        """In one schedule. By default, so much time would go as in `one_call`."""
        return self._shrunk(PERCENTS[-1:], self.seconds)

    def chained_peer(self) -> Iterator[nn.Module]:
        model, seconds = self.workload.original, self.seconds / len(PERCENTS)
        for budget in map(self.workload.budget, PERCENTS):
            start = replace(self.workload, original=model)
            yield (model := prune_and_train(start, budget, seconds, self.seed, self.peer))

    def scores(self, method: str) -> dict[str, list[float]]:
        models = list(getattr(self, method)())
        return {
            "scores": [self.workload.scores(each, "validation")["validation"] for each in models]
        }

    def _shrunk(self, percents: tuple[float, ...], seconds: float) -> list[nn.Module]:
        workload = self.workload
        result = cafenet.shrink(
            workload.original,
            workload.train,
            list(islice(workload.validation, 1)),
            budget=list(map(workload.budget, percents)),
            time_limit=seconds,
            loss=workload.loss,
            seed=self.seed,
            settings={"shrink.schedules": "one"},
            quiet=True,
        )
        return [size.model for size in result.sizes]


METHODS = {
    "one_call": "one call with three budgets",
    "three_calls": "three calls",
    "only_the_smallest": "the smallest alone, in one schedule",
    "chained_peer": "Torch-Pruning, each size from the last",
}


def rows(name: str, options: argparse.Namespace) -> Iterator[list[str]]:
    workload, tuned = loaded(name, options), json.loads(TUNED.read_text())[name]
    for method in options.methods:
        scores = []
        for seed in options.seeds:
            descents = Descents(workload, PeerSettings(**tuned["settings"]), options.seconds, seed)
            path = options.out / "sizes" / f"{name}-{method}-{options.seconds:g}-{seed}.json"
            scores.append(remembered(path, partial(descents.scores, method))["scores"])
            print(name, method, scores[-1], flush=True)
        cells = [f"{each:.1f}" for each in np.mean(scores, axis=0)]
        yield [ROWS[name].title, METHODS[method], *[""] * (len(PERCENTS) - len(cells)), *cells]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--seconds", type=float, default=90, help="for all sizes of one method")
    add_folder_options(parser)
    options = parser.parse_args()
    hide_gpus()
    tune_process()
    table = [row for name in options.models for row in rows(name, options)]
    header = ["model", "method", *(f"{each}%" for each in PERCENTS)]
    publish("experiments.benchmark.sizes", header, table, only_print=is_changed(parser, options))


if __name__ == "__main__":
    main()
