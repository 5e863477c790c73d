"""One stage's search: screen the strategy's candidates, then race the best on more images."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from cafenet.pipeline.job import Job
from cafenet.pipeline.scoring import Score, Scorer
from cafenet.pipeline.spaces import named
from cafenet.runs.folder import CANDIDATES
from cafenet.seeding import derive_seed, seeded
from cafenet.training.objective import Measure, accuracy
from search.evolution import Evolution
from search.racing import race, race_rounds
from search.space import Candidate, Space
from search.strategy import RandomSearch, Strategy, run_search
from supernet.network import Supernet, Widths

_STRATEGIES: dict[str, Callable[..., Strategy]] = {"evolution": Evolution, "random": RandomSearch}


def search_stage(
    job: Job, net: Supernet, space: Space, stage: int, starts: Sequence[Widths]
) -> tuple[dict[str, int], Score]:
    """The winner. `starts` are rescaled onto the budget, and join the first generation."""
    recipe, trainer = job.setup.recipe, job.trainer
    settings = recipe.search
    scorer = Scorer(
        net, ranking_measure(job), settings, *job.search_parts, trainer.hardware, trainer.batcher
    )
    log = _ScoreLog(job, net, scorer, stage)
    strategy = _STRATEGIES[settings.strategy](
        space,
        settings.population,
        derive_seed(recipe.seed, "search", stage),
        [space.rescale(list(widths.values())) for widths in starts],
    )
    is_racing, everything = settings.scorer == "racing", scorer.batch_count
    screen = min(settings.screen_batches, everything) if is_racing else everything
    rounds = race_rounds(settings.finalists, screen, everything) if is_racing else []
    total = settings.population * settings.generations + sum(field for field, _ in rounds)

    with trainer.progress.task(f"Searching stage {stage}", total) as log.advance:
        screened = run_search(
            strategy, lambda batch: log.score(batch, screen, is_racing), settings.generations
        )
        winner = race(screened, rounds, lambda field, batches: log.score(field, batches, False))
    return named(net, winner), log.latest[winner]


def ranking_measure(job: Job) -> Measure:
    recipe, objective = job.setup.recipe, job.setup.objective
    if recipe.search.metric == "accuracy":
        return objective.own_metric or accuracy
    loss = objective.loss(recipe.supernet.label_smoothing)
    return lambda outputs, labels: -loss(outputs, labels)


class _ScoreLog:
    """Scores each candidate once, on one of the ranks. A resumed search replays the log."""

    advance: Callable[[int, str], None]

    def __init__(self, job: Job, net: Supernet, scorer: Scorer, stage: int) -> None:
        self._job, self._net, self._scorer, self._stage = job, net, scorer, stage
        self._known: dict[tuple[Candidate, int, bool], Score] = {}
        self._remember(job.writer.read(lambda folder: folder.lines(CANDIDATES)))
        self._done = 0
        self.latest: dict[Candidate, Score] = {}

    def score(self, candidates: Sequence[Candidate], batches: int, screening: bool) -> list[float]:
        ranks = self._job.trainer.ranks
        missing = [each for each in candidates if (each, batches, screening) not in self._known]
        self._done += len(candidates) - len(missing)
        for start in range(0, len(missing), ranks.size):
            turn = missing[start : start + ranks.size]
            mine = [self._measure(each, batches, screening) for each in turn[ranks.rank :][:1]]
            records = [record for theirs in ranks.gather(mine) for record in theirs]
            self._job.writer.log_candidates(records)
            self._remember(records)
            self._done += len(turn)
            self.advance(self._done, "")
        self.latest |= {each: self._known[each, batches, screening] for each in candidates}
        return [self.latest[each].value for each in candidates]

    def _measure(self, candidate: Candidate, batches: int, screening: bool) -> dict[str, Any]:
        started, widths = time.perf_counter(), named(self._net, candidate)
        # Some layers draw random numbers even in eval mode.
        with seeded(self._job.setup.recipe.seed, "score"):
            score = self._scorer.score(widths, batches, screening)
        return {
            "stage": self._stage,
            "widths": widths,
            "flops": self._net.flops(widths),
            "params": self._net.params(widths),
            "score": score.value,
            "pattern": score.pattern,
            "batches": batches,
            "screening": screening,
            "seconds": (time.perf_counter() - started) / self._job.trainer.ranks.size,
        }

    def _remember(self, records: list[dict[str, Any]]) -> None:
        for record in records:
            if record["stage"] == self._stage:
                key = (tuple(record["widths"].values()), record["batches"], record["screening"])
                self._known[key] = Score(record["score"], record["pattern"])
