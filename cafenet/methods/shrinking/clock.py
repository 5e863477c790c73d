"""The time that is left, and what the work besides training still needs of it."""

from dataclasses import dataclass

from cafenet.engine.schedule import Countdown

_TIME_BY_FLOPS = 0.75


def time_share(flops_share: float) -> float:
    """Narrow layers run less efficiently, so time falls more slowly than FLOPs."""
    return flops_share**_TIME_BY_FLOPS


@dataclass(frozen=True)
class Durations:
    """In seconds, of the original, as they were timed or estimated before the first cut."""

    cut: float
    evaluation: float
    """On `val`: the model's own part."""
    reading: float
    """The rest of that evaluation, which no cut shortens."""
    wrap_up: float
    """Timing the networks, storing them, and the report."""


class Clock(Countdown):
    """Of one network. It ends where the wrap-up must begin."""

    def __init__(self, seconds: float, durations: Durations) -> None:
        super().__init__(seconds)
        self.durations = durations
        self.flops_share = 1.0
        """What the network still has of the original's."""

    def reserved(self, cuts: int) -> float:
        """For so many more cuts, and then one evaluation."""
        own = cuts * self.durations.cut + self.durations.evaluation
        return own * time_share(self.flops_share) + self.durations.reading


@dataclass(frozen=True)
class Timetable:
    call: Countdown
    durations: Durations
    share: float
    """Seconds for each network. A baseline gets no more, even where a pause has left more."""

    def clock(self, networks_left: int) -> Clock:
        left = self.call.left() - self.durations.wrap_up
        return Clock(min(self.share, left / networks_left), self.durations)
