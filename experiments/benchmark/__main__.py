"""Compare CafeNet with uniform scaling and its peers, at equal FLOPs and wall time.

    python -m experiments.benchmark run resnet18 --out DIR --cifar10 cifar-10-batches-bin
    python -m experiments.benchmark table --out DIR

`tune` goes on from a peer's stored settings. To try others of ours without the test set:

    ... run resnet18 --methods ours --score-on validation --set shrink.distill=0

It runs on the CPU, and needs an otherwise idle machine and the extras `test` and `peers`.
The same command continues after a kill.
"""

import argparse
import sys
from itertools import product

from cafenet.cli.actions import overrides
from cafenet.cli.process import tune_process
from cafenet.errors import InputError, TrainingDiverged
from experiments.benchmark.comparison import Comparison
from experiments.benchmark.rows import ROWS, add_folder_options, loaded
from experiments.benchmark.running import methods_of, run_method
from experiments.benchmark.table import all_figures, publish, summarize
from experiments.benchmark.tuning import tune, tune_fastnas
from experiments.harness import hide_gpus


def tune_rows(options: argparse.Namespace) -> None:
    for name in options.models:
        (tune_fastnas if options.fastnas else tune)(_comparison(name, options))


def run_rows(options: argparse.Namespace) -> None:
    part, settings, failures = options.score_on, overrides(options.set), 0
    for name in options.models:
        comparison = _comparison(name, options)
        print(f"{name}: {comparison.original(part)['scores']}", flush=True)
        # Seed by seed, so that a machine that slows down does so for all methods.
        for seed, method in product(options.seeds, options.methods or methods_of(comparison)):
            try:
                outcome = run_method(comparison, method, seed, part, settings)["scores"]
            except (InputError, TrainingDiverged) as error:
                outcome, failures = f"failed. {error}", failures + 1
            print(f"{method}, seed {seed}: {outcome}", flush=True)
    if failures:
        sys.exit(f"Entries that failed: {failures}.")


def write_table(options: argparse.Namespace) -> None:
    if not (models := summarize(options.out, options.score_on)):
        raise InputError(f"{options.out} has no {options.score_on} scores. Use `run` first.")
    print(all_figures(models))
    if options.score_on == "test":
        publish(models)


def _comparison(name: str, options: argparse.Namespace) -> Comparison:
    return Comparison(loaded(name, options), ROWS[name], options.out / name)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    steps = parser.add_subparsers(dest="step", required=True)
    tuning = steps.add_parser("tune", help="choose a peer's settings on validation data")
    running = steps.add_parser("run", help="run and score the methods")
    table = steps.add_parser("table", help="print the scores, and put test scores into the manual")
    for step in (tuning, running, table):
        add_folder_options(step)
    for step in (tuning, running):
        step.add_argument("models", nargs="+", choices=ROWS)
    for step in (running, table):
        step.add_argument("--score-on", choices=("test", "validation"), default="test")
    tuning.add_argument("--fastnas", action="store_true", help="once Torch-Pruning is tuned")
    running.add_argument("--methods", nargs="+", help="by default, all that the model has")
    running.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    running.add_argument("--set", action="append", metavar="KEY=VALUE", help="a setting of ours")
    options = parser.parse_args()
    hide_gpus()
    tune_process()
    try:
        {"tune": tune_rows, "run": run_rows, "table": write_table}[options.step](options)
    except InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
