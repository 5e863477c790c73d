"""The one interface of all strategies, the loop that drives them, and the random baseline."""

from collections.abc import Callable, Sequence
from itertools import count, islice
from typing import Protocol

import numpy as np

from search.space import Candidate, Genes, Space

# So many repeats in a row mean that little is left to find that way.
_MOST_MISSES = 40


class Strategy(Protocol):
    """A pure function of its seed and of the scores told, so that a search resumes by replay."""

    def ask(self) -> list[Candidate]:
        """The next batch. Empty when the strategy has ended, or the space is used up."""

    def tell(self, scores: Sequence[float]) -> None:
        """The scores of the last batch, in its order. Higher is better."""


def run_search(
    strategy: Strategy, score: Callable[[list[Candidate]], Sequence[float]], batches: int | None
) -> dict[Candidate, float]:
    """Without a number of `batches`, until the strategy has no more to ask."""
    scores: dict[Candidate, float] = {}
    for _ in islice(count(), batches):
        candidates = strategy.ask()
        if not candidates:
            break
        batch_scores = score(candidates)
        strategy.tell(batch_scores)
        scores.update(zip(candidates, batch_scores, strict=True))
    return scores


class Novelty:
    """Lets through admissible points that are new to the whole search, not only to one batch."""

    def __init__(self, space: Space, rng: np.random.Generator) -> None:
        self._space, self._rng = space, rng
        self._seen: set[Candidate] = set()
        self.repaired: list[Candidate] = []
        """What each proposal of the last batch became, as far as they were needed."""

    def batch(self, size: int, proposals: Sequence[Genes]) -> list[Genes]:
        """Up to `size` points: the repaired proposals, then random ones."""
        batch: list[Genes] = []
        self.repaired = []
        for points in (proposals, (self._space.draw(self._rng) for _ in count())):
            misses = 0
            for point in points:
                if len(batch) == size or misses == _MOST_MISSES:
                    break
                genes = self._space.repair(point, self._rng)
                candidate = self._space.candidate(genes)
                self.repaired += [candidate] if points is proposals else []
                is_new = candidate not in self._seen and self._space.admits(genes)
                misses = 0 if is_new else misses + 1
                if is_new:
                    self._seen.add(candidate)
                    batch.append(genes)
        if not self._seen:
            # Admissible points can be so rare that all draws miss them.
            self._seen.add(self._space.candidate(self._space.fullest))
            return [self._space.fullest]
        return batch


class RandomSearch:
    def __init__(
        self, space: Space, population: int, seed: int, starts: Sequence[Genes] = ()
    ) -> None:
        self._space, self._population, self._starts = space, population, starts
        self._novelty = Novelty(space, np.random.default_rng(seed))

    def ask(self) -> list[Candidate]:
        batch, self._starts = self._novelty.batch(self._population, self._starts), ()
        return [self._space.candidate(genes) for genes in batch]

    def tell(self, scores: Sequence[float]) -> None:
        """Random search learns nothing."""
