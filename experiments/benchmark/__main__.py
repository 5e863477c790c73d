"""Compare CafeNet with uniform scaling and its peers, at equal FLOPs and wall time.

    python -m experiments.benchmark prepare resnet18 --out DIR --cifar10 cifar-10-batches-bin
    python -m experiments.benchmark tune resnet18 --out DIR --cifar10 cifar-10-batches-bin
    python -m experiments.benchmark run resnet18 --out DIR --cifar10 cifar-10-batches-bin
    python -m experiments.benchmark table --out DIR --publish

Options of `run` give the other studies:

    --budgets 50 25 10                                  the curve
    --methods ours no-refit --score-on validation       one thing changed at a time
    --methods fastnas                                   after `tune --fastnas`
    --methods ours --score-on validation --set KEY=V    other defaults, without the test set

Each method gets the time that Torch-Pruning takes to prune and then to train a few epochs.
For vgg11, it gets the time that `cifar10-quick` takes.
It runs on the CPU, and needs an otherwise idle machine and the extras `test` and `peers`.
The same command continues after a kill. Without `tune`, the peer has its published settings.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from cafenet.cli.actions import overrides
from cafenet.cli.process import tune_process
from cafenet.errors import InputError, TrainingDiverged
from experiments.benchmark.comparison import Comparison
from experiments.benchmark.from_scratch import RECIPES
from experiments.benchmark.originals import original_weights, train_original
from experiments.benchmark.ours import VARIANTS
from experiments.benchmark.publishing import publish
from experiments.benchmark.rows import ROWS, Row, add_data_options, data_folder
from experiments.benchmark.running import PEER, PEERS, PLAIN_PEER, methods_of, run_method
from experiments.benchmark.table import as_markdown, summarize
from experiments.benchmark.tuning import SWEEP, tune, tune_fastnas

_USUAL_METHODS = ["ours", "half-time", "no-training", "uniform", PEER, PLAIN_PEER]


def prepare_rows(options: argparse.Namespace) -> None:
    for _, comparison in comparisons(options):
        if comparison.epochs:
            print(f"Each method gets {comparison.seconds:.0f} s.", flush=True)


def tune_rows(options: argparse.Namespace) -> None:
    for row, comparison in comparisons(options):
        if options.fastnas:
            tune_fastnas(comparison, row)
        else:
            tune(comparison, row, options.only)


def run_rows(options: argparse.Namespace) -> None:
    part, settings, failures = options.score_on, overrides(options.set), 0
    for row, comparison in comparisons(options):
        print(f"original: {comparison.original(part)['scores']}", flush=True)
        usual = [each for each in _USUAL_METHODS if each in methods_of(comparison)]
        # Seed by seed, so that a machine that slows down does so for all methods.
        for seed, method in product(options.seeds, options.methods or usual):
            try:
                entry = run_method(comparison, row, method, seed, part, settings, options.again)
                share = entry["flops"] / comparison.budget
                outcome = f"{entry['scores']}, {share:.1%} of the budget, {entry['seconds']:.0f} s"
                # A stored entry may be of older code.
                outcome += f", at commit {entry['versions']['commit']}"
            except (InputError, TrainingDiverged) as error:
                outcome, failures = f"failed. {error}", failures + 1
            print(f"{method}, seed {seed}: {outcome}", flush=True)
    if failures:
        sys.exit(f"Entries that failed: {failures}.")


def write_table(options: argparse.Namespace) -> None:
    if options.publish and options.batches:
        raise InputError("Only scores on whole data are published.")
    if not (rows := summarize(options.out, options.score_on)):
        raise InputError(f"{options.out} has no {options.score_on} scores. Use `run` first.")
    for row in rows.values():
        print(as_markdown(row))
    if options.publish:
        publish(rows)


def comparisons(options: argparse.Namespace) -> Iterator[tuple[Row, Comparison]]:
    for name, folder in [(name, data_folder(name, options)) for name in options.models]:
        row, weights = ROWS[name], original_weights(options.out, name)
        workload = row.load(folder)
        if options.batches:
            workload = workload.shortened(options.batches)
        if row.fit:
            train_original(workload, row.fit, weights)
        for percent in options.budgets or [row.percent]:
            print(f"{row.title}, at {percent:g}%", flush=True)
            epochs = options.epochs or row.epochs
            yield row, Comparison(workload, options.out / name, percent, epochs)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    steps = parser.add_subparsers(dest="step", required=True)
    preparing = steps.add_parser("prepare", help="train the original, and fix the allowed time")
    tuning = steps.add_parser("tune", help="choose a peer's settings on validation data")
    running = steps.add_parser("run", help="run and score the methods")
    table = steps.add_parser("table", help="sum up what has been run")
    for step in (preparing, tuning, running, table):
        step.add_argument("--out", type=Path, required=True, help="keeps originals and entries")
        step.add_argument("--batches", type=int, help="try it out on so many of each part")
    for step in (preparing, tuning, running):
        step.add_argument("models", nargs="+", choices=ROWS)
        step.add_argument("--budgets", nargs="+", type=float, help="in percent; else the model's")
        step.add_argument("--epochs", type=float, help="whose time is allowed; else the model's")
        add_data_options(step)
    for step in (running, table):
        step.add_argument("--score-on", choices=("test", "validation"), default="test")
    tuning.add_argument("--only", nargs="+", choices=sorted({*SWEEP}), default=SWEEP)
    tuning.add_argument("--fastnas", action="store_true", help="once Torch-Pruning is tuned")
    running.add_argument("--methods", nargs="+", choices=[*VARIANTS | RECIPES | PEERS])
    running.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    running.add_argument("--set", action="append", metavar="KEY=VALUE", help="a setting of ours")
    running.add_argument("--again", action="store_true", help="also repeat finished entries")
    table.add_argument("--publish", action="store_true", help="put these models into the docs")
    options = parser.parse_args()
    if options.batches:
        options.out /= f"first-{options.batches}-batches"
    return options


def main() -> None:
    options = parse_options()
    # Else the entries would name a GPU as their machine.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    tune_process()
    try:
        steps = {"prepare": prepare_rows, "tune": tune_rows, "run": run_rows, "table": write_table}
        steps[options.step](options)
    except InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
