"""Max-max scoring: widths are as good as their best pattern, on that pattern's own statistics."""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import torch

from cafenet.engine.hardware import Hardware
from cafenet.recipes.schema import SearchSettings
from cafenet.runs.folder import WORST
from cafenet.seeding import seeded
from cafenet.tasks.images.task import ImageTask
from supernet.dimensions import Widths
from supernet.network import Supernet
from supernet.statistics import own_statistics, recalibrate

_NARROW = 0.25


def finite_or_worst(score: float) -> float:
    return score if math.isfinite(score) else WORST


@dataclass(frozen=True)
class Score:
    value: float
    pattern: int


class Scorer:
    def __init__(
        self,
        net: Supernet,
        task: ImageTask,
        settings: SearchSettings,
        hardware: Hardware,
        min_ratio: float = 0.0,
    ) -> None:
        self._net, self._task, self._settings, self._hardware = net.eval(), task, settings, hardware
        self.space, self.batch_count = net.space(min_ratio), task.validation_batch_count

    def score(self, widths: Widths, batches: int, screening: bool) -> Score:
        """On the first `batches`. Screening lets the first of them alone choose the pattern."""
        self._hardware.trim_caches()
        with self._hardware.kernels(self._net):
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
        widest = self._net.widest
        narrow = {
            group.name: min(
                group.binned_widths(self.space.min_ratio),
                key=lambda width: abs(width - _NARROW * group.max_width),
            )
            for group in self._net.groups
        }
        batches = min(self._settings.screen_batches, self.batch_count)
        with seeded(0):
            high, low = (self._measured(each, batches, True).value for each in (widest, narrow))
        return (high - low) / -self._log_share(narrow) if high > low > WORST else 0.0

    def _log_share(self, widths: Widths) -> float:
        """A dropped block counts as a group at half its width."""
        return fmean(
            math.log((widths[each.name] or 0.5) / each.max_width) for each in self._net.groups
        )

    def _measured(self, widths: Widths, batches: int, screening: bool) -> Score:
        patterns = self._net.width.distinct_patterns(widths)
        choosing = 1 if screening else batches
        means = [self._mean(widths, pattern, 0, choosing) for pattern in patterns]
        value, pattern = max(means), patterns[means.index(max(means))]
        if choosing < batches:
            rest = self._mean(widths, pattern, choosing, batches)
            value = (value * choosing + rest * (batches - choosing)) / batches
        return Score(value, pattern)

    @torch.no_grad()
    def _mean(self, widths: Widths, pattern: int, start: int, stop: int) -> float:
        with self._hardware.autocast(), self._net.subnet(widths, pattern) as model:
            if is_exhaustive := self._settings.scorer == "exhaustive":
                recalibrate(model, self._calibration)
            # Otherwise, one pass gives both the statistics and the score.
            with nullcontext() if is_exhaustive else own_statistics(model):
                return finite_or_worst(self._task.evaluate(model, slice(start, stop)))

    @cached_property
    def _calibration(self) -> Iterable[Any]:
        return self._task.calibration_inputs(
            self._settings.calibration_batches, self._settings.batch_size
        )
