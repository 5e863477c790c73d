"""Scores and timings of candidates. Each is measured once, and a resumed search replays them."""

import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import PurePath
from typing import Any

from cafenet.latency.profile import Profile, Stopwatch
from cafenet.pipeline.goal import Goal
from cafenet.pipeline.job import Job
from cafenet.pipeline.scoring import Score, Scorer
from cafenet.pipeline.spaces import in_order, named
from cafenet.progress import Advance
from cafenet.runs.folder import CANDIDATES, TIMINGS
from cafenet.seeding import seeded
from search.space import Candidate

_SECONDS_PER_FINALIST = 1.0


class ScoreLog:
    """The ranks take turns at the candidates. `home` is a folder within the run."""

    advance: Advance

    def __init__(self, job: Job, scorer: Scorer, goal: Goal, home: PurePath, stage: int) -> None:
        self._job, self._scorer, self._goal, self._stage = job, scorer, goal, stage
        self._file = home / CANDIDATES
        self._known: dict[tuple[Candidate, int, bool], Score] = {}
        self._remember(job.writer.read(lambda folder: folder.lines(self._file)))
        self.done = 0
        self.latest: dict[Candidate, Score] = {}

    def score(self, candidates: Sequence[Candidate], batches: int, screening: bool) -> list[float]:
        ranks = self._job.trainer.ranks
        missing = [each for each in candidates if (each, batches, screening) not in self._known]
        self.done += len(candidates) - len(missing)
        for records in ranks.in_turns(
            lambda each: self._measure(each, batches, screening), missing
        ):
            self._job.writer.append_lines(self._file, records)
            self._remember(records)
            self.done += len(records)
            self.advance(self.done, "")
        self.latest |= {each: self._known[each, batches, screening] for each in candidates}
        return [self.latest[each].value for each in candidates]

    def _measure(self, candidate: Candidate, batches: int, screening: bool) -> dict[str, Any]:
        started, widths = time.perf_counter(), named(self._job.setup.net, candidate)
        # Some layers draw random numbers even in eval mode.
        with seeded(self._job.setup.recipe.seed, "score"):
            score = self._scorer.score(widths, batches, screening)
        return {
            "stage": self._stage,
            "widths": widths,
            **self._goal.costs(candidate),
            "score": score.value,
            "pattern": score.pattern,
            "batches": batches,
            "screening": screening,
            "seconds": (time.perf_counter() - started) / self._job.trainer.ranks.size,
        }

    def _remember(self, records: list[dict[str, Any]]) -> None:
        for record in records:
            if record["stage"] == self._stage:
                candidate = in_order(self._job.setup.net, record["widths"])
                key = (candidate, record["batches"], record["screening"])
                self._known[key] = Score(record["score"], record["pattern"])


class TimingLog:
    """Real latencies, taken by the first rank, in the milliseconds of the profile's base time."""

    def __init__(self, job: Job, profile: Profile, home: PurePath) -> None:
        self._job, self._profile, self._file = job, profile, home / TIMINGS
        lines = job.writer.read(lambda folder: folder.lines(self._file))
        self.known: dict[Candidate, float] = {
            in_order(job.setup.net, line["widths"]): line["latency"] for line in lines
        }

    def latency(self, candidate: Candidate) -> float:
        if candidate not in self.known:
            widths = named(self._job.setup.net, candidate)
            share = self._job.trainer.ranks.from_leader(
                lambda: self._stopwatch.share(widths, _SECONDS_PER_FINALIST)
            )
            self.known[candidate] = share * self._profile.base_ms
            self._job.writer.append_lines(
                self._file, [{"widths": widths, "latency": self.known[candidate]}]
            )
        return self.known[candidate]

    @cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self._job.setup.net, self._job.setup.example, self._profile.target)
