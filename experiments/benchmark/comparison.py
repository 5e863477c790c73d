"""One row at one budget and one wall time. Each finished entry is a file, and is not run again."""

import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Any

from torch import nn

from cafenet.engine.hardware import to_contiguous
from cafenet.engine.latency import prepare, resolve_target, time_in_turn
from cafenet.errors import InputError
from cafenet.files import write_json
from cafenet.recipes.schema import Target
from cafenet.runs.manifest import versions
from experiments.benchmark.peer import usual_seconds
from experiments.benchmark.workload import Workload
from experiments.harness import machine, remembered
from supernet.tensors import Inputs

Entry = dict[str, Any]

_LIBRARIES = ("torch-pruning", "timm", "transformers")
_TIMING_SECONDS = 1.5


@dataclass(frozen=True)
class Comparison:
    workload: Workload
    folder: Path
    """The row's own."""
    percent: float
    epochs: float

    @cached_property
    def budget(self) -> int:
        return self.workload.budget(self.percent)

    @cached_property
    def seconds(self) -> float:
        """Allowed to each method. It is timed once, so that all seeds and methods get the same."""
        path = self.folder / f"{self.percent:g}-percent" / "seconds.json"
        timed = remembered(
            path, lambda: usual_seconds(self.workload, self.budget) | {"machine": machine()}
        )
        if timed["machine"] != machine():
            raise InputError(f"{path} was timed on {timed['machine']}. Give another --out.")
        return timed["pruning"] + self.epochs * timed["epoch"]

    def original(self, part: str) -> Entry:
        return remembered(
            self.folder / f"original-{part}.json",
            lambda: self._measured(self.workload.original, part),
        )

    def method_entry(
        self,
        method: str,
        overrides: dict[str, Any],
        seed: int,
        settings: dict[str, Any],
        seconds: float,
        make: Callable[[], nn.Module],
        part: str,
        again: bool,
    ) -> Entry:
        """`overrides` become part of the method's name."""
        method = ", ".join([method, *(f"{key}={overrides[key]}" for key in sorted(overrides))])
        asked = {"method": method, "seed": seed, "settings": settings, "allowed": seconds}
        return self.entry(f"{part}/{method}-{seed}.json", asked, make, part, again)

    def entry(
        self,
        path: str,
        asked: dict[str, Any],
        make: Callable[[], nn.Module],
        part: str,
        again: bool = False,
    ) -> Entry:
        """Times `make`, and scores its model. A stored entry counts if it was `asked` alike."""
        file = self.folder / f"{self.percent:g}-percent" / f"{self.epochs:g}-epochs" / path
        budget = self.budget
        asked = asked | {"percent": self.percent, "epochs": self.epochs, "budget": budget}
        stored = json.loads(file.read_text()) if file.exists() and not again else {}
        if stored.get("asked") == asked:
            return stored
        start = perf_counter()
        model = make()
        entry = {"asked": asked, "seconds": round(perf_counter() - start, 2)}
        entry |= self._measured(model, part) | {"latency_ms": self._latencies(model)}
        write_json(file, entry)
        return entry

    def _latencies(self, model: nn.Module) -> list[float]:
        """Of one example, in the original and in `model`, both in the usual memory layout."""
        target, example = resolve_target(Target()), Inputs.of(self.workload.example())
        networks = (self.workload.original, to_contiguous(model))
        passes = [prepare(each, example, target) for each in networks]
        return [round(each, 3) for each in time_in_turn(passes, target, _TIMING_SECONDS)]

    def _measured(self, model: nn.Module, part: str) -> Entry:
        return {
            "scores": self.workload.scores(model, part),
            "flops": self.workload.flops(model),
            "params": sum(each.numel() for each in model.parameters()),
            "shapes": {
                name: "x".join(map(str, each.shape[:2]))
                for name, each in model.named_parameters()
                if each.ndim > 1
            },
            "machine": machine(),
            "versions": versions() | {"commit": _commit()} | {n: version(n) for n in _LIBRARIES},
        }


def _commit() -> str:
    command, here = ["git", "describe", "--always", "--dirty"], Path(__file__).parent
    return subprocess.run(command, cwd=here, capture_output=True, text=True).stdout.strip()
