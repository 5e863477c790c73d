"""Choose a peer's settings on validation data, one at a time, with a seed of their own."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

from torch import nn

from cafenet.errors import InputError
from cafenet.files import write_json
from cafenet.hashing import digest
from experiments.benchmark.comparison import Comparison
from experiments.benchmark.fastnas import model_optimizer
from experiments.benchmark.from_scratch import Untrained, rival, train_and_prune
from experiments.benchmark.peer import prune_and_train
from experiments.benchmark.peer_settings import (
    CHOICES,
    FASTNAS,
    FASTNAS_CHOICES,
    OUR_TRAINING,
    PeerSettings,
)
from experiments.benchmark.workload import Workload
from experiments.harness import RESULTS

TUNED = RESULTS / "peer_settings.json"
# The best rate depends on all else.
_SWEEP = (*CHOICES, "lr", *OUR_TRAINING, "lr")
_SEED = 100


def tuned(comparison: Comparison) -> dict[str, Any]:
    return json.loads(TUNED.read_text()).get(comparison.folder.name, {})


def tune(comparison: Comparison, sweep: Sequence[str] = _SWEEP) -> None:
    """It starts from the last choice, which is stored after each setting, and repeats no trial."""
    score, last = cache(partial(_trial, comparison)), tuned(comparison)
    best, plain = (PeerSettings(**last.get(key, {})) for key in ("settings", "plain"))
    for name in sweep:
        if name == "lr":
            best = _with_best_rate(best, score)
        elif _matters(name, best, comparison.workload):
            others = [replace(best, **each) for each in (CHOICES | OUR_TRAINING)[name]]
            best = max([best, *others], key=score)
        plain = best if best.is_plain else plain
        _store(comparison, settings=best, plain=plain)
    print(f"Chosen: {best}")


def tune_fastnas(comparison: Comparison) -> None:
    """It starts from the training that Torch-Pruning has chosen."""
    score = cache(partial(_trial, comparison))
    best = PeerSettings(**tuned(comparison).get("settings", {}) | FASTNAS)
    for choices in FASTNAS_CHOICES.values():
        best = max([best, *(replace(best, **each) for each in choices)], key=score)
    _store(comparison, fastnas=(best := _with_best_rate(best, score)))
    print(f"Chosen: {best}")


def peer_job(
    comparison: Comparison, seed: int, part: str, settings: PeerSettings
) -> tuple[float, Callable[[], nn.Module]]:
    """With the seconds that it is allowed."""
    if settings.fastnas:
        # Its import is not timed.
        model_optimizer()
    if isinstance(comparison.workload, Untrained):
        return rival(comparison, seed, part, partial(train_and_prune, settings=settings))
    workload, seconds = comparison.workload, comparison.seconds
    return seconds, partial(prune_and_train, workload, comparison.budget, seconds, seed, settings)


def _store(comparison: Comparison, **choices: PeerSettings) -> None:
    own = tuned(comparison) | {key: asdict(each) for key, each in choices.items()}
    write_json(TUNED, json.loads(TUNED.read_text()) | {comparison.folder.name: own})


def _matters(name: str, settings: PeerSettings, workload: Workload) -> bool:
    if name == "gradient_batches":
        return settings.importance != "magnitude"
    if isinstance(workload, Untrained):
        return name not in ("hidden", *OUR_TRAINING)
    # Transformers have no kernels, and are so wide that rounding changes only their speed.
    of_text, of_images = ("hidden", "block_weight", "dropout"), ("round_to", "kernel_lr")
    unused = of_images if workload.loss is None else of_text
    return name not in ("first_share", *unused)


def _with_best_rate(best: PeerSettings, score: Callable[[PeerSettings], float]) -> PeerSettings:
    for factor in (2, 0.5):
        while score(best) < score(other := replace(best, lr=best.lr * factor)):
            best = other
    return best


def _trial(comparison: Comparison, settings: PeerSettings) -> float:
    seconds, make = peer_job(comparison, _SEED, "validation", settings)
    asked = {"settings": asdict(settings), "allowed": seconds}
    try:
        entry = comparison.entry("tuning", digest(settings), _SEED, asked, make)
    except InputError as error:
        print(f"{settings}: {error}", flush=True)
        return -math.inf
    score = entry["scores"]["validation"]
    print(f"{score:.2f} with {settings}", flush=True)
    return -math.inf if math.isnan(score) else comparison.row.sign * score
