"""Do searched widths beat uniform ones on CIFAR-10, and what does each part of the search give?

The same command continues where it stopped. A study's table is written once all its runs are done.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import cafenet
from cafenet.hashing import digest
from experiments.harness import mean_and_deviation, publish

Result = dict[str, Any]


def mobilenet_v2(num_classes: int) -> Any:
    """Narrowed, and with a strided stem, to suit two cores."""
    model: Any = cafenet.create_model("mobilenet_v2_cifar@0.35", num_classes)
    model.features[0][0].stride = (2, 2)
    return model


@dataclass(frozen=True)
class Run:
    title: str
    recipe: str
    settings: dict[str, Any] = field(default_factory=dict)
    seeds: Sequence[int] = (0, 1, 2)


_BRIEF = {"retrain.epochs": 4}
_VGG = {"model": "vgg16@0.375", "retrain.epochs": 6}
_RESNET = _BRIEF | {"model": "resnet20"}
_PART = _RESNET | {"retrain.uniform": False}
_MOBILENET = _BRIEF | {"model": f"{__file__}:mobilenet_v2", "budget": "40%"}
RUNS = {
    "vgg16": Run("VGG-16 at 0.375 of its width", "cifar10-quick", _VGG),
    "mobilenet-v2": Run(
        "MobileNetV2 at 0.35, with a strided stem",
        "cifar10-quick",
        _MOBILENET | {"supernet.lr": 0.1, "retrain.lr": 0.1},
    ),
    "resnet20": Run("ResNet-20", "cifar10-quick", _RESNET),
    "no-zone": Run("without the zone", "cifar10-quick", _PART | {"space.offset": 0}),
    "equal-bins": Run("with equal bins", "cifar10-quick", _PART | {"search.bins": "equal"}),
    "one-stage": Run(
        "in one stage, with the epochs and candidates of three",
        "cifar10-quick",
        _PART | {"search.stages": 1, "supernet.epochs": 3, "search.generations": 6},
    ),
    "full-resnet20": Run("ResNet-20", "cifar10-resnet20", {"budget": "22.4M"}, [0]),
    "full-resnet56": Run("ResNet-56", "cifar10-resnet56", seeds=[0]),
    "full-vgg19": Run("VGG-19", "cifar10-vgg19", seeds=[0]),
    "full-mobilenet-v2": Run("MobileNetV2", "cifar10-mobilenet-v2", seeds=[0]),
}


def finished(name: str, seed: int, options: argparse.Namespace, deadline: float | None) -> Result:
    """A run keeps each epoch and each score, so the deadline may simply kill it."""
    run, changes = RUNS[name], f"-{digest(options.set)[:8]}" if options.set else ""
    out = options.out / f"{name}-{seed}{changes}"
    if not (out / "result.json").exists():
        given = run.settings | {"data": options.data, "seed": seed}
        settings = [*(f"{key}={json.dumps(value)}" for key, value in given.items()), *options.set]
        command = [sys.executable, "-m", "cafenet", "run", run.recipe, f"--out={out}"]
        timeout = deadline and deadline - time.monotonic()
        subprocess.run(
            command + [f"--set={each}" for each in settings], check=True, timeout=timeout
        )
    return json.loads((out / "result.json").read_text())


def accuracies(results: Sequence[Result], role: str = "searched") -> list[float]:
    return [each[role]["test_accuracy"] for each in results]


def gain(scores: Sequence[float], baseline: Sequence[float]) -> str:
    return mean_and_deviation(
        [one - other for one, other in zip(scores, baseline, strict=True)], "+"
    )


def over_uniform(results: dict[str, list[Result]]) -> Iterator[list[str]]:
    yield ["model", "FLOPs", "searched", "uniform", "gain"]
    for name, own in results.items():
        searched, uniform = accuracies(own), accuracies(own, "uniform")
        flops = f"{fmean(each['searched']['flops'] for each in own) / 1e6:.1f}M"
        yield [
            RUNS[name].title,
            flops,
            mean_and_deviation(searched),
            mean_and_deviation(uniform),
            gain(searched, uniform),
        ]


def with_minutes(results: dict[str, list[Result]]) -> Iterator[list[str]]:
    minutes = [f"{sum(own[0]['seconds'].values()) / 60:.1f}" for own in results.values()]
    for row, cell in zip(over_uniform(results), ["minutes", *minutes], strict=True):
        yield [*row, cell]


def over_the_default(results: dict[str, list[Result]]) -> Iterator[list[str]]:
    yield ["the search", "accuracy", "difference"]
    (_, default), *others = ((name, accuracies(own)) for name, own in results.items())
    yield ["as it is", mean_and_deviation(default), ""]
    for name, own in others:
        yield [RUNS[name].title, mean_and_deviation(own), gain(own, default)]


STUDIES: dict[str, tuple[list[str], Callable[..., Iterator[list[str]]]]] = {
    "two-cores": (["vgg16", "mobilenet-v2", "resnet20"], over_uniform),
    "parts": (["resnet20", "no-zone", "equal-bins", "one-stage"], over_the_default),
    "full-scale": ([name for name in RUNS if name.startswith("full-")], with_minutes),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--data", default="cifar10", help="a CIFAR-10 folder; or download it")
    parser.add_argument("--out", type=Path, default=Path("runs/width-search"))
    parser.add_argument("--minutes", type=float, help="stop after so many, to go on later")
    parser.add_argument("--only", nargs="+", choices=RUNS, help="these runs; then it only prints")
    parser.add_argument("--seeds", nargs="+", type=int, help="likewise")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="likewise")
    options = parser.parse_args()
    deadline = options.minutes and time.monotonic() + 60 * options.minutes
    names, tabulate = STUDIES[options.study]
    try:
        results = {
            name: [
                finished(name, seed, options, deadline)
                for seed in options.seeds or RUNS[name].seeds
            ]
            for name in options.only or names
        }
    except subprocess.TimeoutExpired:
        sys.exit("The time is up. The same command continues.")
    header, *rows = tabulate(results)
    is_whole = not (options.only or options.seeds or options.set)
    publish(f"experiments.width_search {options.study}", header, rows, only_print=not is_whole)


if __name__ == "__main__":
    main()
