"""Fit the cuts to a time limit, so that they leave the training its time."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, replace

from cafenet.engine.latency import least_timing_seconds
from cafenet.engine.schedule import Countdown
from cafenet.errors import InputError
from cafenet.methods.presets import kept_share, stage_count
from cafenet.methods.results import timing_seconds
from cafenet.methods.shrinking.clock import Durations, Timetable
from cafenet.methods.shrinking.cutting import Allocator
from cafenet.methods.shrinking.descent import Descent
from cafenet.methods.shrinking.trial_cut import CutSeconds, Timings, time_a_cut
from cafenet.recipes.schema import MAX_EPOCHS, ShrinkSettings
from cafenet.tasks.batch import upcast

# Estimates err to both sides.
_AIMED_SHARE = 0.98
_CUTTING_SHARE = 0.15
_CUTTING_SHARE_WITHIN_A_DROP = 0.3
_SHARE_WITHOUT_TRAINING = 0.9
_CUTS_WITHIN_A_DROP = 8
_MARGIN = 1.25
# Later cuts, and the last evaluation, are of a smaller model.
_SMALLER = 0.7
_UPDATES_THAT_REPAIR = 80
# Times the set-up so far, and a slow processor's time to rank the channels.
_AMPLE = 4
_RANKING_SECONDS_PER_CUBED_CHANNEL = 3e-11

_REPORT_SECONDS = 0.5
_SETTINGS = {
    "refit_passes": "shrink.refit_passes",
    "batches": "shrink.calibration_examples",
    "stages": "shrink.stages",
}


@dataclass(frozen=True)
class Planner:
    started: float
    """The call, by `time.perf_counter`."""
    timings: Timings
    """So far, of the original: `preparing` it for timing, one `pass`, its `evaluation`, and the
    `model`'s part in that."""
    networks: int
    has_profile: bool
    is_resumed: bool

    def fitted(
        self, descent: Descent, allocate: Allocator, given: Collection[str]
    ) -> tuple[Descent, Timetable]:
        """Lowers the settings that are not `given`, until the cuts leave the training its time.

        Raises InputError, with the least limit that would do, where even then they do not fit.
        """
        task, recipe, ranks = descent.task, descent.recipe, descent.runtime.ranks
        call = Countdown(_AIMED_SHARE * (recipe.shrink.time_limit or 0), self.started)

        roughly = ranks.from_leader(lambda: self._training_absorbs_errors(descent, call, given))
        with descent.runtime.progress.task("Timing a cut", 1):
            cut = time_a_cut(descent, allocate, lambda seconds: True, roughly)
        plan, durations = ranks.from_leader(lambda: self._plan(descent, cut, call.left(), given))
        if (batches := plan.pop("batches")) < len(task.calibration):
            # A resumed run finds its batches again from this number, by the first one's size.
            size = task.inputs(task.model, upcast(task.train.first)).batch_size()
            plan["calibration_examples"] = batches * size
            task = replace(task, calibrator=replace(task.calibrator, count=batches, deadline=None))
        if recipe.shrink.max_drop is not None:
            del plan["stages"]
        recipe = recipe.model_copy(update={"shrink": recipe.shrink.model_copy(update=plan)})
        share = (call.left() - durations.wrap_up) / self.networks
        return replace(descent, task=task, recipe=recipe), Timetable(call, durations, share)

    def _plan(
        self, descent: Descent, cut: CutSeconds, left: float, given: Collection[str]
    ) -> tuple[dict[str, int], Durations]:
        settings, model = descent.recipe.shrink, self.timings.seconds["model"]
        reading, has_drop = (
            self.timings.seconds["evaluation"] - model,
            settings.max_drop is not None,
        )
        plan = {
            "refit_passes": (settings.refit_passes or 0) * cut.has_refit,
            "batches": len(descent.task.calibration),
            "stages": _CUTS_WITHIN_A_DROP if settings.stages == "auto" else settings.stages,
        }

        def cuts(stages: int) -> float:
            return cut.total(plan["batches"], plan["refit_passes"]) * (1 + _SMALLER * (stages - 1))

        available = self._available(descent, left)
        allowed = _for_cuts(descent, cut, available)
        between = has_drop * (plan["stages"] - 1) * (_SMALLER * model + reading)
        free = [key for key, setting in _SETTINGS.items() if setting not in given]
        free = [key for key in free if not (has_drop and key == "stages")]
        while cuts(plan["stages"]) + between > allowed and any(plan[key] > 1 for key in free):
            plan[max(free, key=plan.__getitem__)] -= 1
        # Within a drop, the descent may stop after any cut. Its baseline may not.
        of_baseline = stage_count(settings, kept_share(descent.net, descent.constraints))
        fewest = of_baseline if self.networks > 1 else 1
        lacking = self.networks * (cuts(fewest if has_drop else plan["stages"]) - available)
        if lacking > 0 and not self.is_resumed:
            raise _too_short(settings.time_limit or 0, lacking, given)
        return plan, Durations(cuts(1), model, reading, self._wrap_up(descent))

    def _training_absorbs_errors(
        self, descent: Descent, call: Countdown, given: Collection[str]
    ) -> bool:
        """After the only cut, it takes whatever is left, so a whole trial would just shorten it."""
        settings, set_up = descent.recipe.shrink, time.perf_counter() - self.started
        channels = (each.max_width // each.unit for each in descent.net.width.variables)
        ranking = _RANKING_SECONDS_PER_CUBED_CHANNEL * sum(count**3 for count in channels)
        return (
            _fills_the_limit(settings)
            and settings.stages == 1
            and {_SETTINGS["batches"], _SETTINGS["refit_passes"]}.isdisjoint(given)
            and self._available(descent, call.left()) > _AMPLE * (set_up + ranking)
        )

    def _available(self, descent: Descent, left: float) -> float:
        """For the cuts and the training of one network."""
        return (left - self._wrap_up(descent)) / self.networks - self.timings.seconds["evaluation"]

    def _wrap_up(self, descent: Descent) -> float:
        seconds, timed = self.timings.seconds, 1 + _SMALLER * self.networks
        timing = max(
            timing_seconds(self.has_profile), timed * least_timing_seconds(seconds["pass"])
        )
        return timed * seconds["preparing"] + timing + _REPORT_SECONDS * bool(descent.writer)


def _fills_the_limit(settings: ShrinkSettings) -> bool:
    return settings.epochs == MAX_EPOCHS and settings.max_drop is None


def _for_cuts(descent: Descent, cut: CutSeconds, available: float) -> float:
    """Their usual share of what one bare cut leaves, or all that a few epochs leave over."""
    settings, ranks = descent.recipe.shrink, descent.runtime.ranks.size
    steps = settings.epochs and settings.epochs * descent.task.batches_per_epoch(ranks)
    share = _CUTTING_SHARE if settings.max_drop is None else _CUTTING_SHARE_WITHIN_A_DROP
    usual = cut.fixed + share * (available - cut.fixed)
    return max(usual, _SHARE_WITHOUT_TRAINING * available - steps * cut.importance)


def _too_short(limit: float, lacking: float, given: Collection[str]) -> InputError:
    fixed = " and ".join(setting for setting in _SETTINGS.values() if setting in given)
    return InputError(
        f"A time_limit of {limit:g} s is too short for any cut"
        + (f" with your {fixed}" if fixed else "")
        + f". This model and its data need at least {math.ceil(_MARGIN * (limit + lacking))} s, "
        "and more to train."
    )
