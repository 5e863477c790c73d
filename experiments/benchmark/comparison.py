"""One model at its budget and its wall time. A finished entry is a file, and is not run again."""

import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from torch import nn

from cafenet.engine.hardware import to_contiguous
from cafenet.engine.latency import prepare, resolve_target, time_in_turn
from cafenet.errors import InputError
from cafenet.files import write_json
from cafenet.recipes.schema import Target
from experiments.benchmark.peer import usual_seconds
from experiments.benchmark.workload import Workload
from experiments.harness import machine, remembered
from supernet.tensors import Inputs

if TYPE_CHECKING:
    from experiments.benchmark.rows import Row

Entry = dict[str, Any]

_TIMING_SECONDS = 1.5
_PRODUCT = ("cafenet", "flops", "search", "supernet")


@dataclass(frozen=True)
class Comparison:
    workload: Workload
    row: "Row"
    folder: Path
    """The row's own."""

    @cached_property
    def budget(self) -> int:
        return self.workload.budget(self.row.percent)

    @cached_property
    def seconds(self) -> float:
        """Allowed to each method. It is timed once, so that all seeds and methods get the same."""
        path = self.folder / "seconds.json"
        timed = remembered(
            path, lambda: usual_seconds(self.workload, self.budget) | {"machine": machine()}
        )
        if timed["machine"] != machine():
            raise InputError(f"{path} was timed on {timed['machine']}. Give another --out.")
        return timed["pruning"] + self.row.epochs * timed["epoch"]

    def original(self, part: str) -> Entry:
        return self.entry(part, "original", 0, {}, lambda: self.workload.original)

    def entry(
        self,
        part: str,
        method: str,
        seed: int,
        asked: dict[str, Any],
        make: Callable[[], nn.Module],
    ) -> Entry:
        """Times `make`, and scores its model. A stored entry counts if it was `asked` alike, and
        if the product has not changed since."""
        file, workload = self.folder / part / f"{method}-{seed}.json", self.workload
        entry: Entry = {"method": method, "asked": asked, "commit": _commit(), "machine": machine()}
        stored = json.loads(file.read_text()) if file.exists() else {}
        if entry.items() <= stored.items():
            return stored
        start = perf_counter()
        model = make()
        entry |= {
            "seconds": round(perf_counter() - start, 2),
            "scores": workload.scores(model, "test" if part == "test" else "validation"),
            "flops": workload.flops(model),
            "params": sum(each.numel() for each in model.parameters()),
            "latency_ms": self._latencies(model),
        }
        write_json(file, entry)
        return entry

    def _latencies(self, model: nn.Module) -> list[float]:
        """Of one example, in the original and in `model`, both in the usual memory layout."""
        target, example = resolve_target(Target()), Inputs.of(self.workload.example())
        networks = (self.workload.original, to_contiguous(model))
        passes = [prepare(each, example, target) for each in networks]
        return [round(each, 3) for each in time_in_turn(passes, target, _TIMING_SECONDS)]


def _commit() -> str:
    """The last one that changed the product."""

    def git(*arguments: str) -> str:
        command, root = ["git", *arguments, "--", *_PRODUCT], Path(__file__).parents[2]
        return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip()

    return git("log", "-1", "--format=%h") + "-dirty" * bool(git("status", "--porcelain"))
