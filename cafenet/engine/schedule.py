"""How far a training has come along its schedule: by its steps, or against the clock."""

import sys
import time
from collections.abc import Callable, Mapping

import torch

from cafenet.engine.distributed import Ranks
from cafenet.errors import InputError

ENDLESS = sys.maxsize
"""The steps of a training whose data has no known length."""

# torch.compile takes up to a minute, and then saves about a sixth of each captured step.
_LONG_STEPS = 30_000
_LONG_SECONDS = 600
_TIMED_LENGTH = 1000
_MOST_STEPS_BETWEEN_FITS = 20
_SECONDS_BETWEEN_FITS = 2.0
# Checking what a training has done takes about as long.
_SPARE_STEPS = 2


class Schedule:
    """Each step moves `position` by one, up to `length`."""

    def __init__(self, steps: int) -> None:
        if steps == ENDLESS:
            raise InputError("`train` has no length, so the training needs a time_limit.")
        self.length, self.position = steps, 0.0

    @property
    def is_over(self) -> bool:
        return self.position >= self.length

    def is_long(self, until: float) -> bool:
        """Whether the steps up to there repay being compiled."""
        return until - self.position >= _LONG_STEPS

    def start(self) -> None:
        """Steps follow, after a pause or for the first time."""

    def advance(self) -> None:
        self.position += 1

    def allow(self, steps: int) -> None:
        """At most so many steps follow."""

    def state(self) -> dict[str, torch.Tensor]:
        return {}

    def restore(self, steps_done: int, state: Mapping[str, torch.Tensor]) -> None:
        self.position = steps_done


class Countdown:
    def __init__(self, seconds: float, started: float | None = None) -> None:
        self._deadline = seconds + (time.perf_counter() if started is None else started)

    def restart(self, seconds: float) -> None:
        self._deadline = time.perf_counter() + seconds

    def left(self) -> float:
        return self._deadline - time.perf_counter()


class TimedSchedule(Schedule):
    """Spreads what is left of the schedule over the steps that still fit, and at most `steps`.

    Steps get cheaper with each cut, so their number is fitted again as the training goes on.
    `reserved` gives the seconds that other work still needs. A restored one goes on with the
    time that it had left, however long the pause was.
    """

    def __init__(
        self, steps: int, countdown: Countdown, reserved: Callable[[], float], ranks: Ranks
    ) -> None:
        super().__init__(_TIMED_LENGTH)
        self._countdown, self._reserved, self._ranks = countdown, reserved, ranks
        self._allowed = self._to_go = steps

    def is_long(self, until: float) -> bool:
        share = (until - self.position) / (self.length - self.position)
        seconds = share * (self._countdown.left() - self._reserved())
        return seconds >= _LONG_SECONDS and share * self._allowed >= _LONG_STEPS

    def start(self) -> None:
        self._timed, self._next_fit = 0, 1
        self._last_fit = time.perf_counter(), 0

    def advance(self) -> None:
        self._timed += 1
        if self._timed == self._next_fit:
            # All ranks must take as many steps.
            self._to_go, interval = self._ranks.from_leader(self._fitted)
            self._next_fit += interval
        self.position = self.length - (self.length - self.position) * (1 - 1 / self._to_go)
        self._to_go, self._allowed = self._to_go - 1, self._allowed - 1

    def allow(self, steps: int) -> None:
        self._allowed, self._to_go = steps, min(self._to_go, steps)
        self._next_fit = self._timed + 1
        if steps <= 0:
            self.position = self.length

    def state(self) -> dict[str, torch.Tensor]:
        values = {"position": self.position, "seconds_left": self._countdown.left()}
        return {key: torch.tensor(value, dtype=torch.float64) for key, value in values.items()}

    def restore(self, steps_done: int, state: Mapping[str, torch.Tensor]) -> None:
        self.position, self._allowed = float(state["position"]), self._allowed - steps_done
        self._countdown.restart(float(state["seconds_left"]))

    def _fitted(self) -> tuple[int, int]:
        """The steps to go, the one just taken included; and those until the next fit."""
        # Only the latest steps count, since the first ones build kernels and graphs.
        (since, timed), self._last_fit = self._last_fit, (time.perf_counter(), self._timed)
        per_step = max(1e-9, self._last_fit[0] - since) / (self._timed - timed)
        fitting = max(
            0, round((self._countdown.left() - self._reserved()) / per_step) - _SPARE_STEPS
        )
        to_go = min(self._allowed, 1 + fitting)
        most = min(_MOST_STEPS_BETWEEN_FITS, _SECONDS_BETWEEN_FITS / per_step, self._timed)
        return to_go, max(1, int(min(most, to_go / 4)))
