"""Compare checkouts of CafeNet at equal time limits, on validation data, taking turns.

    python -m experiments.benchmark.versions OLD_CHECKOUT . --out DIR --cifar10 ... --camvid ...

Each checkout shrinks each model in a process of its own. On the held-out models, only the last
checkout runs: with its default preset, and with each of the others. Every run adds a line to
DIR/versions.jsonl, and the same command continues after a kill. It needs an otherwise idle machine.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np

from cafenet.errors import InputError
from cafenet.recipes.schema import ShrinkSettings
from experiments.benchmark.originals import original_weights, train_original
from experiments.benchmark.rows import ROWS, add_data_options, data_folder
from experiments.harness import table_of

Line = dict[str, Any]

_DEFAULT, *_PRESETS = get_args(ShrinkSettings.model_fields["preset"].annotation)
_ASKED = ("model", "checkout", "asked preset", "seed", "limit")


class Checkout:
    """A process that has imported CafeNet from `folder`, and keeps the data that it has loaded."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.name = str(folder.resolve())
        command = [sys.executable, "-m", "experiments.benchmark.worker", self.name]
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[2],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        )
        self._process: Any = stack.enter_context(process)
        self._answer()

    def shrink(self, **job: Any) -> Line:
        pickle.dump(job, self._process.stdin)
        self._process.stdin.flush()
        return self._answer()

    def _answer(self) -> Line:
        if not (answer := self._process.stdout.readline()):
            raise InputError(f"The process of {self.name} has ended. Its error is above.")
        return json.loads(answer)


@dataclass
class Turns:
    options: argparse.Namespace
    checkouts: list[Checkout]

    def lines(self) -> Iterator[Line]:
        """Seed by seed, so that a machine that slows down does so for all."""
        for seed in self.options.seeds:
            for name in self.options.models:
                if not ROWS[name].is_held_out:
                    order = self.checkouts[:: -1 if seed % 2 else 1]
                    yield from (self._line(name, each, _DEFAULT, seed) for each in order)
                elif seed in self.options.seeds[: self.options.held_out_seeds]:
                    yield (usual := self._line(name, self.checkouts[-1], _DEFAULT, seed))
                    others = (each for each in _PRESETS if each != usual.get("preset"))
                    yield from (self._line(name, self.checkouts[-1], each, seed) for each in others)

    def _line(self, name: str, checkout: Checkout, preset: str, seed: int) -> Line:
        options, row, file = self.options, ROWS[name], self.options.out / "versions.jsonl"
        limit = row.seconds * options.time_factor
        asked = dict(zip(_ASKED, (name, checkout.name, preset, seed, limit), strict=True))
        stored = map(json.loads, file.read_text().splitlines() if file.exists() else [])
        for line in stored:
            if "score" in line and asked.items() <= line.items() and not options.again:
                return line
        settings = {"seed": seed, "shrink.time_limit": limit}
        line = asked | checkout.shrink(
            name=name,
            load=row.load,
            data=data_folder(name, options).resolve(),
            weights=row.fit and original_weights(options.out, name).resolve(),
            percent=row.percent,
            scored_batches=row.scored_batches,
            settings=settings | ({} if preset == _DEFAULT else {"shrink.preset": preset}),
        )
        with file.open("a") as lines:
            print(json.dumps(line), file=lines)
        return line


def summary(lines: list[Line]) -> str:
    """The gain is over the first checkout or the default preset, with its standard error."""
    groups: dict[str, dict[tuple[str, str], list[Line]]] = defaultdict(lambda: defaultdict(list))
    for line in lines:
        if "score" in line:
            groups[line["model"]][line["checkout"], line["asked preset"]].append(line)
    rows = []
    for model, runs in groups.items():
        first = [each["score"] for each in next(iter(runs.values()))]
        for number, ((checkout, preset), own) in enumerate(runs.items()):
            scores = [each["score"] for each in own]
            gain = f"{np.mean(scores) - np.mean(first):+.2f}"
            if min(len(scores), len(first)) > 1:
                error = np.sqrt(sum(np.var(each, ddof=1) / len(each) for each in (scores, first)))
                gain += f" ± {error:.2f}"
            chosen = own[0].get("preset")
            rows.append(
                [
                    f"{model}, {ROWS[model].metric}",
                    Path(checkout).name,
                    f"{chosen} (default)" if chosen and preset == _DEFAULT else chosen or preset,
                    f"{np.mean(scores):.2f}",
                    gain if number else "",
                    str(len(own)),
                    *(
                        f"{np.mean([each[key] for each in own]):.0f}"
                        for key in ("steps", "seconds")
                    ),
                ]
            )
    header = ["model", "checkout", "preset", "score", "gain", "seeds", "steps", "seconds"]
    return table_of(header, rows)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    trained = [name for name, row in ROWS.items() if row.seconds]
    parser.add_argument("checkouts", nargs="+", type=Path, help="the oldest first")
    parser.add_argument("--out", type=Path, required=True, help="keeps originals and lines")
    parser.add_argument("--models", nargs="+", choices=trained, default=trained)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--held-out-seeds", type=int, default=2, help="the first so many")
    parser.add_argument("--time-factor", type=float, default=1.0, help="scales all time limits")
    parser.add_argument("--again", action="store_true", help="also repeat finished runs")
    add_data_options(parser)
    return parser.parse_args()


def main() -> None:
    options, lines = parse_options(), []
    options.out.mkdir(parents=True, exist_ok=True)
    try:
        for name, folder in [(name, data_folder(name, options)) for name in options.models]:
            row, weights = ROWS[name], original_weights(options.out, name)
            if row.fit and not weights.exists():
                train_original(row.load(folder), row.fit, weights)
        with ExitStack() as stack:
            checkouts = [Checkout(folder, stack) for folder in options.checkouts]
            for line in Turns(options, checkouts).lines():
                print(json.dumps(line), flush=True)
                lines.append(line)
    except InputError as error:
        sys.exit(str(error))
    print(summary(lines))
    if failures := sum("score" not in line for line in lines):
        sys.exit(f"Runs that failed: {failures}. The same command tries them again.")


if __name__ == "__main__":
    main()
