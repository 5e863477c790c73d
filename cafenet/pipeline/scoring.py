"""Max-max scoring: widths are as good as their best pattern, on that pattern's own statistics."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import torch

from cafenet.data.batches import Batcher, even_batches
from cafenet.data.sets import Batch, Part, Request
from cafenet.recipes.schema import SearchSettings
from cafenet.seeding import seeded
from cafenet.training.hardware import Hardware
from cafenet.training.objective import Measure, mean_over
from supernet.network import Supernet, Widths
from supernet.statistics import measure_statistics, own_statistics

WORST = -1e30
"""The score of a network whose outputs are not finite. JSON has no infinity."""

_NARROW = 0.25


def finite_or_worst(score: float) -> float:
    return score if math.isfinite(score) else WORST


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
        min_ratio: float = 0.0,
    ) -> None:
        self._min_ratio = min_ratio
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
        measured = self._measured(widths, batches, screening)
        return Score(measured.value + self.prior(widths), measured.pattern)

    def prior(self, widths: Widths) -> float:
        """What they would lose against the widest network if doubling any group gained the same.

        A supernet's own estimate for each group is noisy, and low for rarely trained channels.
        """
        weight = self._settings.width_prior
        return weight and weight * self._slope * self._log_share(widths)

    @cached_property
    def _slope(self) -> float:
        """What widening all groups alike gains in this supernet, for each unit of `_log_share`."""
        widest = {group.name: group.max_width for group in self._net.groups}
        narrow = {
            group.name: min(
                group.binned_widths(self._min_ratio),
                key=lambda width: abs(width - _NARROW * group.max_width),
            )
            for group in self._net.groups
        }
        batches = min(self._settings.screen_batches, self.batch_count)
        with seeded(0):
            high, low = (self._measured(each, batches, True).value for each in (widest, narrow))
        return (high - low) / -self._log_share(narrow) if high > low > WORST else 0.0

    def _log_share(self, widths: Widths) -> float:
        return fmean(math.log(widths[group.name] / group.max_width) for group in self._net.groups)

    def _measured(self, widths: Widths, batches: int, screening: bool) -> Score:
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
        return finite_or_worst(mean)

    def _batches(self, start: int, stop: int) -> Iterator[Batch]:
        for inputs, labels in self._validation.examples.fetch(self._requests[start:stop]):
            yield self._batcher.normalise(inputs), labels
