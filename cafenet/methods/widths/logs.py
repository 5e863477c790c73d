"""The scores and the real latencies of a search's candidates. `home` is a folder in the run."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import PurePath

from cafenet.engine.distributed import Ranks
from cafenet.engine.latency import Stopwatch
from cafenet.engine.writer import RunWriter
from cafenet.methods.replay import Record, ReplayLog
from cafenet.methods.widths.scoring import Score, Scorer
from cafenet.runs.folder import CANDIDATES, TIMINGS
from cafenet.seeding import seeded
from flops.constraints import Constraints
from search.space import Candidate
from supernet.space import SearchSpace

_SECONDS_PER_FINALIST = 1.0


class ScoreLog:
    def __init__(
        self,
        scorer: Scorer,
        constraints: Constraints,
        stage: int,
        seed: int,
        writer: RunWriter,
        home: PurePath,
    ) -> None:
        def key(line: Record) -> tuple[int, Candidate, int, bool]:
            widths = scorer.space.ordered(line["widths"])
            return line["stage"], widths, line["batches"], line["screening"]

        self.scorer, self._constraints, self._stage, self._seed = scorer, constraints, stage, seed
        self._log = ReplayLog(writer, writer.ranks, home / CANDIDATES, key)
        self._ranks = writer.ranks
        self.latest: dict[Candidate, Score] = {}

    def scores(
        self, candidates: Sequence[Candidate], batches: int, screening: bool
    ) -> Iterator[float]:
        keys = [(self._stage, each, batches, screening) for each in candidates]
        for each, record in zip(candidates, self._log.records(keys, self._measure), strict=True):
            self.latest[each] = Score(record["score"], record["pattern"])
            yield record["score"]

    def _measure(self, key: tuple[int, Candidate, int, bool]) -> Record:
        stage, candidate, batches, screening = key
        started, widths = time.perf_counter(), self.scorer.space.named(candidate)
        # Some layers draw random numbers even in eval mode.
        with seeded(self._seed, "score"):
            score = self.scorer.score(widths, batches, screening)
        return {
            "stage": stage,
            "widths": widths,
            **self._constraints.costs(candidate),
            "score": score.value,
            "pattern": score.pattern,
            "batches": batches,
            "screening": screening,
            "seconds": (time.perf_counter() - started) / self._ranks.size,
        }


def timing_log(
    space: SearchSpace,
    stopwatch: Callable[[], Stopwatch],
    base_ms: float,
    writer: RunWriter,
    home: PurePath,
) -> Callable[[Candidate], float]:
    """Real latencies, taken by the first rank, in the milliseconds of the profile's base time."""
    log = ReplayLog(writer, Ranks(), home / TIMINGS, lambda line: space.ordered(line["widths"]))
    started = cache(stopwatch)

    def measure(candidate: Candidate) -> Record:
        widths = space.named(candidate)
        share = writer.ranks.from_leader(lambda: started().share(widths, _SECONDS_PER_FINALIST))
        return {"widths": widths, "latency": share * base_ms}

    return lambda candidate: next(log.records([candidate], measure))["latency"]
