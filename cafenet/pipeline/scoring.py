"""Max-max scoring: widths are as good as their best pattern, on that pattern's own statistics."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from cafenet.data.batches import Batcher, even_batches
from cafenet.data.sets import Batch, Part, Request
from cafenet.recipes.schema import SearchSettings
from cafenet.training.hardware import Hardware
from cafenet.training.objective import Measure, mean_over
from supernet.network import Supernet, Widths
from supernet.statistics import measure_statistics, own_statistics

WORST = -1e30
"""The score of a network whose outputs are not finite. JSON has no infinity."""


@dataclass(frozen=True)
class Score:
    value: float
    pattern: int


class Scorer:
    """`measure` is higher for better outputs."""

    def __init__(
        self,
        net: Supernet,
        measure: Measure,
        settings: SearchSettings,
        train: Part,
        validation: Part,
        hardware: Hardware,
        batcher: Batcher,
    ) -> None:
        self._net, self._measure, self._settings = net.eval(), measure, settings
        self._validation, self._hardware, self._batcher = validation, hardware, batcher
        self._requests = [
            Request(part) for part in even_batches(validation.indices, settings.batch_size)
        ]
        self.batch_count = len(self._requests)
        if settings.scorer == "exhaustive":
            self._calibration = train.drawn(settings.calibration_batches * settings.batch_size)

    def score(self, widths: Widths, batches: int, screening: bool) -> Score:
        """On the first `batches`. Screening lets the first of them alone choose the pattern."""
        patterns = self._net._distinct_patterns(widths)
        choosing = 1 if screening else batches
        means = [self._mean(widths, pattern, 0, choosing) for pattern in patterns]
        value, pattern = max(means), patterns[means.index(max(means))]
        if choosing < batches:
            rest = self._mean(widths, pattern, choosing, batches)
            value = (value * choosing + rest * (batches - choosing)) / batches
        return Score(value, pattern)

    @torch.no_grad()
    def _mean(self, widths: Widths, pattern: int, start: int, stop: int) -> float:
        with self._hardware.autocast(), self._net._sliced(widths, pattern) as model:
            if self._settings.scorer == "exhaustive":
                batches = self._batcher.plain(self._calibration, self._settings.batch_size)
                measure_statistics(model, (inputs for inputs, _ in batches))
                mean = mean_over(model, self._batches(start, stop), self._measure)
            else:
                # One pass gives both the statistics and the score.
                with own_statistics(model):
                    mean = mean_over(model, self._batches(start, stop), self._measure)
        return mean if math.isfinite(mean) else WORST

    def _batches(self, start: int, stop: int) -> Iterator[Batch]:
        for inputs, labels in self._validation.examples.fetch(self._requests[start:stop]):
            yield self._batcher.normalise(inputs), labels
