"""The paper's method: the supernet scores bins, a strategy finds the best ones, and those race."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath

import numpy as np

from cafenet.errors import InputError
from cafenet.methods.budgets import Timing, fast_enough
from cafenet.methods.context import Context
from cafenet.methods.loop import Record
from cafenet.methods.pruning import Pruning
from cafenet.methods.scoring import Reference, Score, ScoreLog, Scorer
from cafenet.recipes.schema import SearchSettings
from cafenet.runs.folder import WORST
from cafenet.seeding import derive_seed, seeded
from flops.budget import format_costs
from flops.constraints import Constraints
from search.evolution import Evolution
from search.law import Law, probes, usual_prior
from search.ranking import halving_rounds, pareto_front, successive_halving
from search.space import BUDGET_TOLERANCE, Candidate, Genes, Space
from search.stages import Stage
from search.strategies import STRATEGIES, cost_weighted
from search.strategy import run_search
from supernet.dimensions import Widths
from supernet.layout import Cut
from supernet.network import Supernet
from supernet.space import SearchSpace


@dataclass
class WidthSearch:
    """With `pruning`, the supernet is sorted and refitted, and the greedy cut is a candidate."""

    context: Context
    settings: SearchSettings
    constraints: Constraints
    scorer: Callable[[Supernet, SearchSettings], Scorer]
    trial: Callable[[Widths], float]
    """Trains widths briefly from scratch, and scores them."""
    timing: Timing | None
    pruning: Pruning | None
    home: PurePath = field(default_factory=PurePath)
    """The folder of its logs, within the run."""

    @property
    def spare_bins(self) -> int:
        # What is cut by importance is refitted, and so is not taken back.
        return 0 if self.pruning else self.context.net.offset + 1

    def measure(self, net: Supernet, stage: Stage) -> None:
        if self.pruning:
            self.pruning.measure(net, stage)

    def select(self, net: Supernet, stage: Stage, earlier: Sequence[Record]) -> Record:
        search = Search(self, net, net.space(self.context.space.min_ratio), stage)
        starts = [self.context.net.uniform(1.0), *(each["widths"] for each in earlier[-1:])]
        is_final = stage.number == self.settings.stages
        winner = search.winner(f"Searching stage {stage.number}", starts, is_final)
        bins = {group.name: group.bin for group in net.groups}
        return {"bin_size": stage.bin_size, "bins": bins, **winner}

    def repair(self, wide: Supernet, narrow: Supernet, cut: Cut) -> None:
        if self.pruning:
            self.pruning.repair(wide, narrow, cut)


class Search:
    """One stage's, over the bins of `space`."""

    def __init__(
        self, method: WidthSearch, net: Supernet, space: SearchSpace, stage: Stage
    ) -> None:
        context, settings = method.context, method.settings
        self._method, self._net, self._space, self._stage = method, net, space, stage
        self._constraints, self._settings = method.constraints.within(stage.budget), settings
        self._seed = derive_seed(context.recipe.seed, "search", stage.number)
        self._log = ScoreLog(
            method.scorer(net, settings), self._constraints, stage.number, context, method.home
        )
        self._halves, self._all_batches = settings.scorer == "racing", self._log.scorer.batch_count
        self._screen_batches = self._all_batches
        if self._halves:
            self._screen_batches = min(settings.screen_batches, self._all_batches)
        self._progress, self._scored = context.runtime.progress, 0
        self._follows_law = settings.rank_by == "law"

    def winner(self, title: str, starts: Sequence[Widths], is_final: bool) -> Record:
        """`starts` are rescaled onto the budget, and join the first generation.

        A final winner really meets a latency, and is the best of the trained finalists.
        """
        settings, pruning = self._settings, self._method.pruning
        timing = self._method.timing if is_final and "latency" in self._stage.budget else None
        if pruning and settings.rank_by == "importance":
            cut = self._space.ordered(pruning.select(self._net, self._stage, [])["widths"])
            with self._progress.task(title, 1) as self._advance:
                self._scores([cut], self._all_batches)
            result = {**self._result(cut), "pattern": 0}
        else:
            ranked = self._ranked(title, starts, timing)
            result = self._result(ranked[0])
            if is_final and settings.trained_finalists:
                result = self._best_trained(ranked[: settings.trained_finalists], timing)
            if self._follows_law:
                result |= self._predictions(self._space.ordered(result["widths"]))
        if timing:
            result["latency"] = timing(self._space.ordered(result["widths"]))
            if result["latency"] > (limit := self._stage.budget["latency"]):
                raise InputError(
                    f"No candidate meets {limit:.4g} ms when it is timed; the fastest takes "
                    f"{result['latency']:.4g} ms. The supernet is kept, so search it for more: "
                    "cafenet search RUN --budget latency=..."
                )
        self._announce(result, is_timed=bool(timing))
        return result

    def front(self, title: str, quantity: str) -> list[Record]:
        """Score against `quantity`, by rising cost. Uniform networks of all sizes start it."""
        settings, cost = self._settings, self._constraints.models[quantity]
        grid = self._space.grid(self._constraints, 0)
        widest = [each.max_width for each in self._space.groups]
        ratios = np.linspace(0, 1, settings.population // 2 + 1)
        starts = [grid.nearest(ratio * np.array(widest)) for ratio in ratios]
        total = settings.population * (settings.generations + 1)
        with self._progress.task(title, total) as self._advance:
            screened = pareto_front(self._run(grid, starts, self._screened, cost), cost)
            scores = dict(zip(screened, self._scores(screened, self._all_batches), strict=True))
        return list(map(self._result, pareto_front(scores, cost)))

    def _ranked(
        self, title: str, starts: Sequence[Widths], timing: Timing | None
    ) -> list[Candidate]:
        settings, scores = self._settings, dict[Candidate, float]()
        rounds = halving_rounds(settings.finalists, self._screen_batches, self._all_batches)
        rounds *= self._halves or self._follows_law  # Or else all have their last score already.
        total = settings.population * settings.generations
        total += self._follows_law or bool(self._method.pruning)

        def screened(aim: Constraints) -> list[Candidate]:
            self._scored = 0
            scores.update(found := self._screen(aim, starts))
            return sorted(found, key=found.__getitem__, reverse=True)

        with self._progress.task(title, total + sum(size for size, _ in rounds)) as self._advance:
            aim = self._constraints
            if timing:
                best = fast_enough(screened, aim, self._space, timing, settings.finalists)
            else:
                best = screened(aim)
            return successive_halving(
                {each: scores[each] for each in best}, rounds, self._objective
            )

    def _screen(self, constraints: Constraints, starts: Sequence[Widths]) -> dict[Candidate, float]:
        space, pruning = self._space, self._method.pruning
        grid = space.grid(constraints, 0 if self._settings.flops_exponent else BUDGET_TOLERANCE)
        objective, cuts = self._screened, []
        if pruning:
            saliency = pruning.saliency(space, self._stage)
            cuts.append(space.ordered(space.cut(constraints, saliency, BUDGET_TOLERANCE)))
        if self._follows_law:
            objective = self._predicted
            starts = [*starts, space.cut(constraints, self._law.losses(), BUDGET_TOLERANCE)]
        first = list(map(grid.rescale, [*cuts, *map(space.ordered, starts)]))
        scores = self._run(grid, first, objective)
        # The bins are too coarse to hold it.
        cuts = [each for each in cuts if each not in scores]
        return scores | dict(zip(cuts, objective(cuts), strict=True))

    @cached_property
    def _law(self) -> Law:
        """Around the last winner, which the supernet ends just above."""
        space, settings, batches = self._space, self._settings, self._screen_batches
        centre, recipe = space.centre(self._constraints), self._method.context.recipe
        bins = [group.binned_widths(space.min_ratio) for group in space.groups]
        drawn = probes(bins, centre, settings.population * settings.generations, self._seed)
        with seeded(recipe.seed, "score"):
            reference = self._log.scorer.reference(space.named(centre), batches)
        scores = zip(drawn, self._scores(drawn, batches, self._halves, reference), strict=True)
        legal = [group.legal_widths(space.min_ratio) for group in space.groups]
        law, training = Law(legal, centre, space.coarse()), recipe.supernet
        epochs = training.epochs + training.later_epochs * (recipe.search.stages - 1)
        prior = usual_prior(epochs, recipe.retrain.epochs)
        return law.fitted(
            {each: score for each, score in scores if score > WORST},
            prior if settings.width_prior is None else settings.width_prior,
            [group.dimension for group in space.groups],
        )

    def _run(
        self,
        grid: Space,
        starts: Sequence[Genes],
        objective: Callable[[list[Candidate]], list[float]],
        cost: Callable[[Candidate], float] | None = None,
    ) -> dict[Candidate, float]:
        settings = self._settings
        strategy = STRATEGIES[settings.strategy](grid, settings.population, self._seed, starts)
        if cost and settings.strategy == "evolution":
            strategy = Evolution(grid, settings.population, self._seed, starts, cost)
        generations = None if settings.strategy == "greedy" else settings.generations
        scores = run_search(strategy, objective, generations)
        return {each: scores[each] for each in scores if grid.load(grid.nearest(each)) <= 1}

    def _screened(self, candidates: list[Candidate]) -> list[float]:
        return self._objective(candidates, self._screen_batches, self._halves)

    def _predicted(self, candidates: list[Candidate]) -> list[float]:
        return [self._weighted(self._law(each), each) for each in candidates]

    def _scores(
        self,
        candidates: list[Candidate],
        batches: int,
        screening: bool = False,
        reference: Reference | None = None,
    ) -> list[float]:
        scores = []
        for score in self._log.scores(candidates, batches, screening, reference):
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

    def _best_trained(self, finalists: list[Candidate], timing: Timing | None) -> Record:
        """The uniform network joins them, unless it leaves too much of the budget unused."""
        space, load = self._space, self._constraints.load
        uniform = space.ordered(self._method.context.space.uniform_baseline(self._constraints))
        is_too_slow = timing and timing(uniform) > self._constraints.limits["latency"]
        if load(uniform) >= min(BUDGET_TOLERANCE, load(finalists[0])) and not is_too_slow:
            finalists = list(dict.fromkeys([*finalists, uniform]))
        scores = {each: self._method.trial(space.named(each)) for each in finalists}
        best = max(scores, key=lambda each: self._weighted(scores[each], each))
        trained = [{"widths": space.named(each), "score": score} for each, score in scores.items()]
        return self._result(best, Score(scores[best], pattern=0)) | {"finalists": trained}

    def _result(self, candidate: Candidate, score: Score | None = None) -> Record:
        score = score or self._log.latest[candidate]
        return {
            "widths": self._space.named(candidate),
            **self._constraints.costs(candidate),
            "pattern": score.pattern,
            "score": score.value,
        }

    def _predictions(self, winner: Candidate) -> Record:
        """The gain is over uniform widths of the winner's cost."""
        whole, law = self._method.context.space, self._law
        uniform = whole.uniform_baseline(self._constraints, self._constraints.load(winner))
        return {
            "centre": whole.named(law.centre),
            "slopes": dict(zip(uniform, law.slopes, strict=True)),
            "predicted_gain": law(winner) - law(whole.ordered(uniform)),
        }

    def _announce(self, result: Record, is_timed: bool) -> None:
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
