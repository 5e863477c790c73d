"""One search on a trained supernet: screen the strategy's candidates, then race the best."""

from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import PurePath
from statistics import median
from typing import Any

import numpy as np

from cafenet.errors import InputError
from cafenet.pipeline.finalists import trained_score
from cafenet.pipeline.goal import Goal
from cafenet.pipeline.job import Job
from cafenet.pipeline.scoring import WORST, Score, Scorer
from cafenet.pipeline.search_log import ScoreLog, TimingLog
from cafenet.pipeline.spaces import binned_space, in_order, named, uniform_rival
from cafenet.recipes.schema import SearchSettings
from cafenet.seeding import derive_seed
from cafenet.training.objective import Measure, accuracy, guarded
from flops.budget import format_costs
from search.choosing import STRATEGIES, cost_weighted
from search.evolution import Evolution
from search.front import pareto_front
from search.racing import race, race_rounds
from search.space import BAND, Candidate, Genes, Space
from search.strategy import run_search
from search.trend import trend
from supernet.groups import Group
from supernet.network import Supernet, Widths

_TIMED_PER_FINALIST = 3
_TIGHTENINGS = 3

Found = dict[str, Any]
"""Widths with their costs, their best pattern and its score."""


def measure_of(job: Job, settings: SearchSettings) -> Measure:
    """Higher is better."""
    objective = job.setup.objective
    if settings.metric == "accuracy":
        return guarded(objective.own_metric) if objective.own_metric else accuracy
    loss = objective.loss(job.setup.recipe.supernet.label_smoothing)
    return lambda outputs, labels: -loss(outputs, labels)


def scorer_of(job: Job, net: Supernet, settings: SearchSettings) -> Scorer:
    measure, trainer = measure_of(job, settings), job.trainer
    min_ratio = job.setup.recipe.space.min_ratio
    return Scorer(
        net, measure, settings, *job.search_parts, trainer.hardware, trainer.batcher, min_ratio
    )


class Search:
    """Over the bins of `groups`. It logs to `home`, a folder within the run."""

    def __init__(
        self,
        job: Job,
        net: Supernet,
        groups: Sequence[Group],
        goal: Goal,
        settings: SearchSettings,
        home: PurePath,
        stage: int = 1,
    ) -> None:
        self._job, self._groups, self._goal = job, groups, goal
        self._settings, self._home, self._stage = settings, home, stage
        scorer = scorer_of(job, net, settings)
        self._log, self._all_batches = ScoreLog(job, scorer, goal, home, stage), scorer.batch_count
        self._is_racing = settings.scorer == "racing"
        self._screen_batches = scorer.batch_count
        if self._is_racing:
            self._screen_batches = min(settings.screen_batches, scorer.batch_count)

    def winner(self, title: str, starts: Sequence[Widths], is_final: bool = True) -> Found:
        """`starts` are rescaled onto the budget, and join the first generation."""
        settings, profile = self._settings, self._goal.profile
        # A race would bring back the luck that the trend leaves out.
        racers = 1 if settings.rank_by == "trend" else settings.finalists
        rounds = race_rounds(racers, self._screen_batches, self._all_batches)
        rounds = rounds if self._is_racing else []
        total = settings.population * settings.generations + sum(field for field, _ in rounds)
        timings = None
        if is_final and "latency" in self._goal.limits and profile and profile.is_of_this_machine():
            timings = TimingLog(self._job, profile, self._home)
        with self._job.trainer.progress.task(title, total) as self._log.advance:
            field = (
                self._fast_enough(starts, timings) if timings else self._screen(self._goal, starts)
            )
            ranked = race(
                field, rounds, lambda field, batches: self._objective(field, batches, False)
            )
        found = self._found(ranked[0])
        if is_final and settings.trained_finalists:
            found = self._best_trained(ranked[: settings.trained_finalists], timings)
        if timings:
            found["latency"] = timings.latency(in_order(self._job.setup.net, found["widths"]))
        self._announce(found, is_timed=bool(timings))
        return found

    def front(self, title: str, quantity: str) -> list[Found]:
        """Score against `quantity`, by rising cost. Uniform networks of all sizes start it."""
        settings, cost = self._settings, self._goal.models[quantity]
        space = self._space(self._goal, band=0)
        ratios = np.linspace(0, 1, settings.population // 2 + 1)
        starts = [
            space.nearest([ratio * group.max_width for group in self._groups]) for ratio in ratios
        ]
        total = settings.population * (settings.generations + 1)
        with self._job.trainer.progress.task(title, total) as self._log.advance:
            screened = pareto_front(self._run(space, starts, cost), cost)
            scores = self._log.score(screened, self._all_batches, False)
        return list(map(self._found, pareto_front(dict(zip(screened, scores, strict=True)), cost)))

    def _screen(self, goal: Goal, starts: Sequence[Widths]) -> dict[Candidate, float]:
        space = self._space(goal, 0 if self._settings.flops_exponent else BAND)
        scores = self._run(
            space, [space.rescale(in_order(self._job.setup.net, each)) for each in starts]
        )
        if self._settings.rank_by == "score":
            return scores
        measured = {each: self._log.latest[each].value for each in scores}
        fitted = trend({each: score for each, score in measured.items() if score > WORST})
        # Best first, so that the measured score breaks a tie.
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        return {each: self._weighted(fitted.get(each, WORST), each) for each in ranked}

    def _fast_enough(self, starts: Sequence[Widths], timings: TimingLog) -> dict[Candidate, float]:
        """The best candidates that really meet the latency. If none does, the search aims lower."""
        goal, limit, finalists = self._goal, self._goal.limits["latency"], self._settings.finalists
        least = goal.reach(self._groups, self._job.setup.recipe.space.min_ratio)[0]["latency"]
        for _ in range(1 + _TIGHTENINGS):
            self._log.done = 0
            scores = self._screen(goal, starts)
            best = sorted(scores, key=scores.__getitem__, reverse=True)[
                : finalists * _TIMED_PER_FINALIST
            ]
            if field := list(
                islice((each for each in best if timings.latency(each) <= limit), finalists)
            ):
                return {each: scores[each] for each in field}
            excess = median(map(timings.latency, best)) / limit
            goal = goal.within(
                goal.limits | {"latency": max(least, goal.limits["latency"] / excess)}
            )
        raise InputError(
            f"No candidate meets {limit:.4g} ms when it is timed; the fastest takes "
            f"{min(timings.known.values()):.4g} ms. The supernet is kept, so search it for more: "
            f"cafenet search {self._job.writer.path} --budget latency=..."
        )

    def _space(self, goal: Goal, band: float) -> Space:
        return binned_space(self._groups, self._job.setup.recipe.space.min_ratio, goal, band)

    def _run(
        self,
        space: Space,
        starts: Sequence[Genes],
        cost: Callable[[Candidate], float] | None = None,
    ) -> dict[Candidate, float]:
        settings, seed = (
            self._settings,
            derive_seed(self._job.setup.recipe.seed, "search", self._stage),
        )
        strategy = STRATEGIES[settings.strategy](space, settings.population, seed, starts)
        if cost and settings.strategy == "evolution":
            strategy = Evolution(space, settings.population, seed, starts, cost)
        scores = run_search(
            strategy,
            lambda batch: self._objective(batch, self._screen_batches, self._is_racing),
            None if settings.strategy == "greedy" else settings.generations,
        )
        return {each: scores[each] for each in scores if space.load(space.nearest(each)) <= 1}

    def _objective(self, candidates: list[Candidate], batches: int, screening: bool) -> list[float]:
        scores = self._log.score(candidates, batches, screening)
        return list(map(self._weighted, scores, candidates))

    def _weighted(self, score: float, candidate: Candidate) -> float:
        # Another target would scale all objectives alike, so any will do without a limit on FLOPs.
        target = self._goal.limits.get("flops", self._job.setup.manifest["base"]["flops"])
        flops = self._goal.models["flops"](candidate)
        return cost_weighted(score, flops, target, self._settings.flops_exponent)

    def _best_trained(self, finalists: list[Candidate], timings: TimingLog | None) -> Found:
        """The uniform network joins them, unless it leaves too much of the budget unused."""
        job, goal, net = self._job, self._goal, self._job.setup.net
        uniform = tuple(uniform_rival(net, goal, load=1).values())
        is_too_slow = timings and timings.latency(uniform) > goal.limits["latency"]
        if goal.load(uniform) >= min(BAND, goal.load(finalists[0])) and not is_too_slow:
            finalists = list(dict.fromkeys([*finalists, uniform]))
        measure = measure_of(job, self._settings)
        scores = {
            each: trained_score(job, named(net, each), measure, self._settings.batch_size)
            for each in finalists
        }
        best = max(scores, key=lambda each: self._weighted(scores[each], each))
        trained = [{"widths": named(net, each), "score": score} for each, score in scores.items()]
        return self._found(best, Score(scores[best], pattern=0)) | {"finalists": trained}

    def _found(self, candidate: Candidate, score: Score | None = None) -> Found:
        score = score or self._log.latest[candidate]
        return {
            "widths": named(self._job.setup.net, candidate),
            **self._goal.costs(candidate),
            "pattern": score.pattern,
            "score": score.value,
        }

    def _announce(self, found: Found, is_timed: bool) -> None:
        limits = self._goal.limits
        load = max(found[name] / limit for name, limit in limits.items())
        is_short = load < BAND and not self._settings.flops_exponent
        note = " The steps allow no more; a lower space.align may." if is_short else ""
        if "latency" in limits:
            note = f" The latency is {'measured' if is_timed else 'predicted'}."
        self._job.trainer.progress.say(
            f"The winner has {format_costs({name: found[name] for name in limits})}, "
            f"{load:.1%} of {format_costs(limits)}.{note}"
        )
