"""Choose a peer's settings on validation data, one at a time, with a seed of their own."""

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
from experiments.benchmark.rows import Row
from experiments.benchmark.table import tuned_in
from experiments.benchmark.workload import Workload

# The best rate depends on all else.
SWEEP = (*CHOICES, "lr", *OUR_TRAINING, "lr")

_SEED = 100


def tune(comparison: Comparison, row: Row, sweep: Sequence[str] = SWEEP) -> None:
    """It starts from the last choice, which is stored after each setting, and repeats no trial."""
    score = cache(partial(_trial, comparison, row.sign))
    last = tuned(comparison, row)
    best = PeerSettings(**last["settings"]) if last else PeerSettings(row.lr)
    plain = PeerSettings(**last["plain"]) if last else best
    for name in sweep:
        if name == "lr":
            best = _with_best_rate(best, score)
        elif _matters(name, best, comparison.workload):
            others = [replace(best, **each) for each in (CHOICES | OUR_TRAINING)[name]]
            best = max([best, *others], key=score)
        plain = best if best.is_plain else plain
        choice = {
            "settings": asdict(best),
            "plain": asdict(plain),
            "percent": comparison.percent,
            "epochs": comparison.epochs,
            "trials": score.cache_info().currsize,
        }
        _store(comparison, (last or {}) | choice)
    print(f"Chosen: {best}")


def tune_fastnas(comparison: Comparison, row: Row) -> None:
    """It starts from the training that Torch-Pruning has chosen."""
    score, last = cache(partial(_trial, comparison, row.sign)), required_choice(comparison, row)
    best = PeerSettings(**last["settings"] | FASTNAS)
    for choices in FASTNAS_CHOICES.values():
        best = max([best, *(replace(best, **each) for each in choices)], key=score)
    best = _with_best_rate(best, score)
    trials = score.cache_info().currsize
    _store(comparison, last | {"fastnas": asdict(best), "fastnas trials": trials})
    print(f"Chosen: {best}")


def required_choice(comparison: Comparison, row: Row, key: str = "settings") -> dict[str, Any]:
    if key not in (choice := tuned(comparison, row) or {}):
        command = "tune --fastnas" if key == "fastnas" else "tune"
        raise InputError(f"That peer has no settings for this model yet. Run `{command}` first.")
    return choice


def tuned(comparison: Comparison, row: Row) -> dict[str, Any] | None:
    """The choice for this budget, or else that for the row's own."""
    choices = tuned_in(comparison.folder)
    return choices.get(f"{comparison.percent:g}-percent") or choices.get(f"{row.percent:g}-percent")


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


def _store(comparison: Comparison, choice: dict[str, Any]) -> None:
    write_json(comparison.folder / f"{comparison.percent:g}-percent" / "tuned.json", choice)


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


def _trial(comparison: Comparison, sign: int, settings: PeerSettings) -> float:
    seconds, make = peer_job(comparison, _SEED, "validation", settings)
    asked = {"settings": asdict(settings), "allowed": seconds}
    try:
        entry = comparison.entry(f"tuning/{digest(settings)}.json", asked, make, "validation")
    except InputError as error:
        print(f"{settings}: {error}", flush=True)
        return -math.inf
    score = entry["scores"]["validation"]
    print(f"{score:.2f} with {settings}", flush=True)
    return -math.inf if math.isnan(score) else sign * score
