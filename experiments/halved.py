"""Trained transformers at half their FLOPs, with no training: their metrics and their speed-ups.

A model that is finished in --work is only timed again, which needs an otherwise idle machine.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import cafenet
from cafenet.engine.latency import describe_target, prepare, resolve_target, time_in_turn
from cafenet.recipes.schema import Target
from cafenet.seeding import seeded
from experiments.benchmark import images, text
from experiments.benchmark.workload import Workload
from experiments.harness import remembered, save_result

_SMOLLM2 = partial(text.language_model_on_wikitext2, name="HuggingFaceTB/SmolLM2-135M")

# The option that gives the data, the workload, and the training batches that `shrink` gets.
MODELS: dict[str, tuple[str, Callable[[Path], Workload], int]] = {
    "DistilBERT": ("sst2", text.distilbert_on_sst2, 16),
    "distilgpt2": ("wikitext2", text.language_model_on_wikitext2, 24),
    "SmolLM2-135M": ("wikitext2", _SMOLLM2, 16),
    "DINOv2-small": ("cifar10", images.dinov2_on_cifar10, 16),
}
_TIMING_SECONDS = 8.0


def halved(workload: Workload, batches: int, out: Path) -> dict[str, Any]:
    with seeded(0):
        train = list(islice(workload.train, batches))
    options: Any = {"budget": workload.budget(50), "epochs": 0, "loss": workload.loss, "out": out}
    result = cafenet.shrink(workload.original, train, train[:1], **options)
    print(result)
    networks = [workload.original, result.model]
    scores = remembered(
        out.with_name(f"{out.name}.json"), lambda: [workload.scores(n, "test") for n in networks]
    )
    target = resolve_target(Target())
    passes = [prepare(network, workload.example(), target) for network in networks]
    before, after = time_in_turn(passes, target, _TIMING_SECONDS)
    return {
        workload.metric.__name__: scores,
        "flops": [result.original.flops, result.small.flops],
        "params": [result.original.params, result.small.params],
        "speed-up": round(before / after, 2),
        "timed in": describe_target(target),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--work", type=Path, default=Path("runs"), help="where runs are kept")
    for option in ("sst2", "wikitext2", "cifar10"):
        parser.add_argument(f"--{option}", type=Path, default=option, help="that data's folder")
    options = parser.parse_args()
    for name in options.models:
        data, load, batches = MODELS[name]
        workload = load(getattr(options, data))
        save_result("halved", {name: halved(workload, batches, options.work / f"halved-{name}")})


if __name__ == "__main__":
    main()
