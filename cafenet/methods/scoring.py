"""Max-max scoring: widths are as good as their best pattern, on that pattern's own statistics."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any

import torch
from torch import nn

from cafenet.engine.hardware import Runtime
from cafenet.methods.context import Context
from cafenet.methods.distillation import output_error
from cafenet.methods.replay import Record, ReplayLog
from cafenet.methods.supernet_steps import can_be_masked
from cafenet.recipes.schema import SearchSettings
from cafenet.runs.folder import CANDIDATES, WORST
from cafenet.seeding import seeded
from cafenet.tasks.batch import Batch, Forward, Model
from cafenet.tasks.outputs import features_in
from cafenet.tasks.task import Task
from flops.constraints import Constraints
from search.space import Candidate
from supernet.dimensions import Widths
from supernet.layout import Masker
from supernet.network import Supernet
from supernet.routes import routed
from supernet.statistics import own_statistics
from supernet.tensors import Inputs, sent


def finite_or_worst(score: float) -> float:
    return score if math.isfinite(score) else WORST


def score_of(
    model: nn.Module, task: Task, batches: Sequence[Batch], settings: SearchSettings
) -> float:
    """Higher is better."""
    if settings.metric == "loss":
        return -task.loss_on(model, batches)
    return task.metric_on(model, batches) * (1 if task.higher_is_better else -1)


@dataclass(frozen=True)
class Score:
    value: float
    pattern: int


@dataclass(frozen=True)
class Reference:
    """A sub-network's score on the first batches, and what it returns for each of them."""

    score: float
    results: Sequence[Any]


class Scorer:
    def __init__(
        self,
        net: Supernet,
        task: Task,
        held_out: Sequence[Batch],
        settings: SearchSettings,
        runtime: Runtime,
        min_ratio: float = 0.0,
        may_mask: bool = True,
    ) -> None:
        self._net, self._task, self._settings = net, task, settings
        self._hardware = runtime.hardware
        task.eval_mode(net.model)
        self.space, self.batch_count = net.space(min_ratio), len(held_out)
        self._held_out, self._masked_forward = held_out, None
        # A user's own function may reach into the model, past the `forward` that the graph holds.
        is_plain = settings.scorer == "racing" and not (
            task.caller.batch_loss or task.evaluator.evaluate
        )
        if may_mask and is_plain and runtime.hardware.captures and can_be_masked(net, task):
            masked = partial(_masked, Masker(net.width.layout, net.model), net.model.forward)
            self._masked_forward = runtime.captured(masked, "Scoring")

    def score(
        self, widths: Widths, batches: int, screening: bool, reference: Reference | None = None
    ) -> Score:
        """On the first `batches`. Screening lets the first of them alone choose the pattern.

        With a `reference` that holds these widths, their loss counts as its loss plus their
        divergence from it. That is what the labels would show, but without their noise.
        """
        self._hardware.trim_caches()
        patterns = self._net.width.distinct_patterns(widths)
        choosing, mean = 1 if screening else batches, partial(self._mean, widths, reference)
        means = [mean(pattern, slice(0, choosing)) for pattern in patterns]
        value, pattern = max(means), patterns[means.index(max(means))]
        if choosing < batches:
            rest = mean(pattern, slice(choosing, batches))
            value = (value * choosing + rest * (batches - choosing)) / batches
        return Score(value, pattern)

    def reference(self, widths: Widths, batches: int) -> Reference | None:
        """None where scores are no losses, or where one output does not decide the loss."""
        settings, task = self._settings, self._task
        is_plain = task.outputs.has_labels and not task.caller.batch_loss
        if not (is_plain and settings.metric == "loss" and settings.scorer == "racing"):
            return None
        score = self.score(widths, batches, screening=False)
        with self._evaluating(widths, score.pattern) as model:
            results = [self._forward(model, number).outputs for number in range(batches)]
        is_one = task.outputs.kind != "none" and len(features_in(results[0])) == 1
        return Reference(score.value, results) if is_one else None

    def _forward(self, model: nn.Module, number: int) -> Forward:
        """With the same noise for all widths, in a model that draws some."""
        with seeded(number):
            return self._task.forward(model, self._held_out[number])

    def _mean(
        self, widths: Widths, reference: Reference | None, pattern: int, part: slice
    ) -> float:
        task, batches, errors = self._task, self._held_out[part], []
        with self._evaluating(widths, pattern) as model:
            if not reference:
                return finite_or_worst(score_of(model, task, batches, self._settings))
            for number, batch in enumerate(batches, part.start):
                (loss, result), targets = self._forward(model, number), reference.results[number]
                errors.append(output_error(result, targets, loss, batch, task.outputs, 1.0))
        return finite_or_worst(reference.score - float(torch.stack(errors).mean()))

    @contextmanager
    def _evaluating(self, widths: Widths, pattern: int) -> Iterator[nn.Module]:
        task, settings = self._task, self._settings
        with torch.no_grad(), self._hardware.autocast(), self._subnet(widths, pattern) as model:
            if is_exhaustive := settings.scorer == "exhaustive":
                task.recalibrate(model, task.calibration[: settings.calibration_batches])
            # Otherwise, one pass gives both the statistics and the score.
            with nullcontext() if is_exhaustive else own_statistics(model, task.eval_mode):
                yield model

    @contextmanager
    def _subnet(self, widths: Widths, pattern: int) -> Iterator[nn.Module]:
        """With a mask as its input, one graph scores all widths."""
        net, graph = self._net, self._masked_forward
        if not graph:
            with net.subnet(widths, pattern) as model:
                yield model
            return
        kept = net.width.layout.kept(net.width.atoms(widths, pattern))
        mask = sent(torch.from_numpy(kept), self._hardware.device)
        with routed(net.model, lambda _, /, *args, **kwargs: graph(mask, Inputs(args, kwargs))):
            yield net.model


def _masked(masker: Masker, forward: Model, mask: torch.Tensor, inputs: Inputs) -> Any:
    with masker.masked(mask):
        return inputs.feed(forward)


class ScoreLog:
    """Each score is stored in `home`, a folder in the run, and a resumed search replays them."""

    def __init__(
        self,
        scorer: Scorer,
        constraints: Constraints,
        stage: int,
        context: Context,
        home: PurePath,
    ) -> None:
        def key(line: Record) -> tuple[int, Candidate, int, bool]:
            widths = scorer.space.ordered(line["widths"])
            return line["stage"], widths, line["batches"], line["screening"]

        self.scorer, self._constraints, self._stage = scorer, constraints, stage
        self._seed, self._ranks = context.recipe.seed, context.runtime.ranks
        self._log = ReplayLog(context.writer, self._ranks, home / CANDIDATES, key)
        self.latest: dict[Candidate, Score] = {}

    def scores(
        self,
        candidates: Sequence[Candidate],
        batches: int,
        screening: bool,
        reference: Reference | None = None,
    ) -> Iterator[float]:
        keys = [(self._stage, each, batches, screening) for each in candidates]
        records = self._log.records(keys, partial(self._measure, reference))
        for each, record in zip(candidates, records, strict=True):
            self.latest[each] = Score(record["score"], record["pattern"])
            yield record["score"]

    def _measure(
        self, reference: Reference | None, key: tuple[int, Candidate, int, bool]
    ) -> Record:
        stage, candidate, batches, screening = key
        started, widths = time.perf_counter(), self.scorer.space.named(candidate)
        # Some layers draw random numbers even in eval mode.
        with seeded(self._seed, "score"):
            score = self.scorer.score(widths, batches, screening, reference)
        return {
            "stage": stage,
            "widths": widths,
            **self._constraints.costs(candidate),
            "score": score.value,
            "pattern": score.pattern,
            "batches": batches,
            "screening": screening,
            "seconds": (time.perf_counter() - started) / self._ranks.size,
        }
