"""One search on a trained supernet: screen the strategy's candidates, then halve the best."""

from collections.abc import Callable, Sequence
from itertools import islice
from statistics import median
from typing import Any

import numpy as np

from cafenet.errors import InputError
from cafenet.methods.widths.logs import ScoreLog
from cafenet.methods.widths.scoring import WORST, Score
from cafenet.progress import Progress
from cafenet.recipes.schema import SearchSettings
from flops.budget import format_costs
from flops.constraints import Constraints
from search.evolution import Evolution
from search.importance_cut import Saliency
from search.ranking import halving_rounds, pareto_front, successive_halving
from search.space import BUDGET_TOLERANCE, Candidate, Genes, Space
from search.strategies import STRATEGIES, cost_weighted
from search.strategy import run_search
from search.surrogate import surrogate_scores
from supernet.dimensions import Widths
from supernet.space import SearchSpace

_TIMED_PER_FINALIST = 3
_TIGHTENINGS = 3

SearchResult = dict[str, Any]
"""Widths with their costs, their best pattern and its score."""

Timing = Callable[[Candidate], float]


class Search:
    """Over the bins of `space`. The uniform baseline is from `model_space`, before any stage.

    With the `losses` of a sorted supernet, the cut by importance joins the candidates.
    """

    def __init__(
        self,
        space: SearchSpace,
        model_space: SearchSpace,
        constraints: Constraints,
        settings: SearchSettings,
        seed: int,
        log: ScoreLog,
        progress: Progress,
        losses: Saliency | None = None,
    ) -> None:
        self._space, self._constraints, self._settings = space, constraints, settings
        self._seed, self._log, self._progress = seed, log, progress
        self._halves, self._all_batches = settings.scorer == "racing", log.scorer.batch_count
        self._screen_batches = self._all_batches
        if self._halves:
            self._screen_batches = min(settings.screen_batches, self._all_batches)
        self._model_space, self._losses, self._scored = model_space, losses, 0

    def winner(
        self,
        title: str,
        *starts: Widths,
        timing: Timing | None = None,
        trial: Callable[[Widths], float] | None = None,
    ) -> SearchResult:
        """`starts` are rescaled onto the budget, and join the first generation.

        With `timing`, the winner really meets the latency. With `trial`, it is the best trained.
        """
        settings = self._settings
        # More images would bring back the luck that the surrogate leaves out.
        finalists = settings.finalists if settings.rank_by == "score" else 1
        rounds = halving_rounds(finalists, self._screen_batches, self._all_batches) * self._halves
        proposed = settings.population * settings.generations * (settings.rank_by != "importance")
        total = proposed + (self._losses is not None) + sum(field for field, _ in rounds)
        with self._progress.task(title, total) as self._advance:
            field = (
                self._fast_enough(starts, timing)
                if timing
                else self._screen(self._constraints, starts)
            )
            ranked = successive_halving(field, rounds, self._objective)
        result = self._result(ranked[0])
        if settings.rank_by == "importance":
            result["pattern"] = 0
        if trial and settings.trained_finalists:
            result = self._best_trained(ranked[: settings.trained_finalists], timing, trial)
        if timing:
            result["latency"] = timing(self._space.ordered(result["widths"]))
        self._announce(result, is_timed=bool(timing))
        return result

    def front(self, title: str, quantity: str) -> list[SearchResult]:
        """Score against `quantity`, by rising cost. Uniform networks of all sizes start it."""
        settings, cost = self._settings, self._constraints.models[quantity]
        grid = self._space.grid(self._constraints, 0)
        widest = [each.max_width for each in self._space.groups]
        ratios = np.linspace(0, 1, settings.population // 2 + 1)
        starts = [grid.nearest(ratio * np.array(widest)) for ratio in ratios]
        total = settings.population * (settings.generations + 1)
        with self._progress.task(title, total) as self._advance:
            screened = pareto_front(self._run(grid, starts, cost), cost)
            scores = dict(zip(screened, self._scores(screened, self._all_batches), strict=True))
        return list(map(self._result, pareto_front(scores, cost)))

    def _screen(self, constraints: Constraints, starts: Sequence[Widths]) -> dict[Candidate, float]:
        grid = self._space.grid(
            constraints, 0 if self._settings.flops_exponent else BUDGET_TOLERANCE
        )
        cuts = self._cuts(constraints)
        around, scores = [*cuts, *map(self._space.ordered, starts)], {}
        if self._settings.rank_by != "importance":
            scores = self._run(grid, list(map(grid.rescale, around)))
        # The bins are too coarse to hold it.
        cuts = [each for each in cuts if each not in scores]
        screened = self._objective(cuts, self._screen_batches, self._halves)
        scores |= zip(cuts, screened, strict=True)
        if self._settings.rank_by != "trend":
            return scores
        measured = {each: self._log.latest[each].value for each in scores}
        fitted = surrogate_scores(
            {each: score for each, score in measured.items() if score > WORST}
        )
        # Best first, so that the measured score breaks a tie.
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        return {each: self._weighted(fitted.get(each, WORST), each) for each in ranked}

    def _cuts(self, constraints: Constraints) -> list[Candidate]:
        if self._losses is None:
            return []
        return [self._space.ordered(self._space.cut(constraints, self._losses, BUDGET_TOLERANCE))]

    def _fast_enough(self, starts: Sequence[Widths], timing: Timing) -> dict[Candidate, float]:
        """The best candidates that really meet the latency. If none does, the search aims lower."""
        aim, finalists = self._constraints, self._settings.finalists
        limit = aim.limits["latency"]
        least = self._space.reach(aim)[0]["latency"]
        times = list[float]()
        for _ in range(1 + _TIGHTENINGS):
            self._scored, scores = 0, self._screen(aim, starts)
            best = sorted(scores, key=scores.__getitem__, reverse=True)
            best = best[: finalists * _TIMED_PER_FINALIST]
            if field := list(islice((each for each in best if timing(each) <= limit), finalists)):
                return {each: scores[each] for each in field}
            times += map(timing, best)
            excess = median(map(timing, best)) / limit
            # A lone cut may lie so far below the aim that a slightly lower one would repeat it.
            is_lone = self._settings.rank_by == "importance"
            lower = (aim.costs(best[0]) if is_lone else aim.limits)["latency"] / excess
            aim = aim.within(aim.limits | {"latency": max(least, lower)})
        raise InputError(
            f"No candidate meets {limit:.4g} ms when it is timed; the fastest takes "
            f"{min(times):.4g} ms. The supernet is kept, so search it for more: "
            "cafenet search RUN --budget latency=..."
        )

    def _run(
        self, grid: Space, starts: Sequence[Genes], cost: Callable[[Candidate], float] | None = None
    ) -> dict[Candidate, float]:
        settings = self._settings
        strategy = STRATEGIES[settings.strategy](grid, settings.population, self._seed, starts)
        if cost and settings.strategy == "evolution":
            strategy = Evolution(grid, settings.population, self._seed, starts, cost)
        scores = run_search(
            strategy,
            lambda batch: self._objective(batch, self._screen_batches, self._halves),
            None if settings.strategy == "greedy" else settings.generations,
        )
        return {each: scores[each] for each in scores if grid.load(grid.nearest(each)) <= 1}

    def _scores(
        self, candidates: list[Candidate], batches: int, screening: bool = False
    ) -> list[float]:
        scores = []
        for score in self._log.scores(candidates, batches, screening):
            scores.append(score)
            self._scored += 1
            self._advance(self._scored, "")
        return scores

    def _objective(
        self, candidates: list[Candidate], batches: int, screening: bool = False
    ) -> list[float]:
        return list(map(self._weighted, self._scores(candidates, batches, screening), candidates))

    def _weighted(self, score: float, candidate: Candidate) -> float:
        flops = self._constraints.models["flops"]
        # Another target would scale all objectives alike, so any will do without a limit on FLOPs.
        target = self._constraints.limits.get("flops", 1)
        return cost_weighted(score, flops(candidate), target, self._settings.flops_exponent)

    def _best_trained(
        self, finalists: list[Candidate], timing: Timing | None, trial: Callable[[Widths], float]
    ) -> SearchResult:
        """The uniform network joins them, unless it leaves too much of the budget unused."""
        space, load = self._space, self._constraints.load
        uniform = space.ordered(self._model_space.uniform_baseline(self._constraints))
        is_too_slow = timing and timing(uniform) > self._constraints.limits["latency"]
        if load(uniform) >= min(BUDGET_TOLERANCE, load(finalists[0])) and not is_too_slow:
            finalists = list(dict.fromkeys([*finalists, uniform]))
        scores = {each: trial(space.named(each)) for each in finalists}
        best = max(scores, key=lambda each: self._weighted(scores[each], each))
        trained = [{"widths": space.named(each), "score": score} for each, score in scores.items()]
        return self._result(best, Score(scores[best], pattern=0)) | {"finalists": trained}

    def _result(self, candidate: Candidate, score: Score | None = None) -> SearchResult:
        score = score or self._log.latest[candidate]
        return {
            "widths": self._space.named(candidate),
            **self._constraints.costs(candidate),
            "pattern": score.pattern,
            "score": score.value,
        }

    def _announce(self, result: SearchResult, is_timed: bool) -> None:
        limits = self._constraints.limits
        load = max(result[name] / limit for name, limit in limits.items())
        is_short = load < BUDGET_TOLERANCE and not self._settings.flops_exponent
        note = " The steps allow no more; a lower space.align may." if is_short else ""
        if "latency" in limits:
            note = f" The latency is {'measured' if is_timed else 'predicted'}."
        self._progress.say(
            f"The winner has {format_costs({name: result[name] for name in limits})}, "
            f"{load:.1%} of {format_costs(limits)}.{note}"
        )
