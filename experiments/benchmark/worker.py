"""The process of one checkout, for `versions`. It uses only CafeNet's public interface.

It reads pickled jobs from its parent on stdin, and answers each with a line of JSON.
"""

import json
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from safetensors.torch import load_model
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from experiments.benchmark.workload import Workload

_WORKLOADS: dict[str, Workload] = {}


def shrunk(
    name: str,
    load: Callable[[Path], Workload],
    data: Path,
    weights: Path | None,
    percent: float,
    scored_batches: int | None,
    settings: dict[str, Any],
) -> dict[str, Any]:
    if name not in _WORKLOADS:
        loaded = load(data)
        if weights:
            load_model(loaded.original, weights)
        loaded.original.eval()
        _WORKLOADS[name] = loaded
    workload, updates = _WORKLOADS[name], list[type]()
    budget, start = workload.budget(percent), perf_counter()
    with register_optimizer_step_post_hook(lambda optimizer, *_: updates.append(type(optimizer))):
        result = _shrink(workload, {"budget": budget} | settings)
    seconds = perf_counter() - start
    scored = replace(workload, validation=islice(workload.validation, scored_batches))
    return {
        "score": round(scored.scores(result.model, "validation")["validation"], 3),
        "preset": result.get("preset") if isinstance(result, dict) else None,
        "steps": updates.count(torch.optim.AdamW),
        "seconds": round(seconds, 1),
        "flops": workload.flops(result.model),
        "budget": budget,
    }


def _shrink(workload: Workload, settings: dict[str, Any]) -> Any:
    data = (workload.original, workload.train, list(islice(workload.validation, 1)))
    return import_module("cafenet").shrink(*data, loss=workload.loss, settings=settings, quiet=True)


def _warm_up() -> None:
    """A first call imports much of torch, which no timed one shall pay for."""
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
    batches = [(torch.randn(8, 4), torch.arange(8) % 2)]
    _shrink(Workload(model, batches, batches, {}, lambda *_: 0), {"budget": "50%"})


def main(checkout: str) -> None:
    # Whatever else is printed goes to stderr.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.path.insert(0, checkout)
    if not Path(str(import_module("cafenet").__file__)).is_relative_to(Path(checkout, "cafenet")):
        sys.exit(f"{checkout} is no checkout of CafeNet.")
    import_module("cafenet.cli.process").tune_process()
    _warm_up()
    print("{}", file=answers, flush=True)
    with suppress(EOFError):
        while True:
            job = pickle.load(sys.stdin.buffer)
            try:
                answer = shrunk(**job)
            except Exception as error:
                traceback.print_exc()
                answer = {"error": repr(error)}
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
