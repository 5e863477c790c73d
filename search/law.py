"""A law of diminishing returns: each doubling of a variable gains nearly the same.

A supernet's scores level off above half the width, while the accuracy after retraining goes on
rising. So the scores give only each variable's slope, and the law gives the curve's shape.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import nnls

from search.importance_cut import Saliency
from search.space import Candidate

_LEAST_PRIOR = 0.25
# A retraining that is so many times as long as the supernet's training halves the trust in it.
_LONG_RETRAINING = 8
# With a plain logarithm, layers that are wide and narrow in turns cost and score as even ones do.
# The least noise in the slopes would then send their widths to the bounds.
_CURVATURE = 0.25

Floats = NDArray[np.float64]


def doublings(values: ArrayLike, centre: ArrayLike) -> Floats:
    """-1 at half of the `centre`, and 0 there. A block is 1 or 0, which counts as one halving."""
    ratios = np.maximum(values, 0.5) / np.maximum(centre, 0.5)
    return (1 - ratios**-_CURVATURE) / (2**_CURVATURE - 1)


def usual_prior(supernet_epochs: int, retraining_epochs: int) -> float:
    """The slopes are a briefly trained network's. In a long training, groups count more alike."""
    return max(_LEAST_PRIOR, retraining_epochs / supernet_epochs / _LONG_RETRAINING)


def probes(
    choices: Sequence[Sequence[int]], centre: Candidate, count: int, seed: int
) -> list[Candidate]:
    """The `centre`, and up to `count` candidates that each halve one of its variables, in turns.

    A score's noise grows with all that is cut, so these show a slope far better than random
    widths do. After the first turn, each also lowers another variable at random.
    """
    rng, found = np.random.default_rng(seed), [centre]
    lower = [[each for each in row if each < own] for row, own in zip(choices, centre, strict=True)]
    free = [at for at, row in enumerate(lower) if row]
    turns = np.array_split(free, max(1, min(count, len(free))))
    for number in range(count if free else 0):
        values = list(centre)
        if number >= len(turns):
            drawn = rng.choice(free)
            values[drawn] = int(rng.choice(lower[drawn]))
        for at in turns[number % len(turns)]:
            values[at] = lower[at][np.abs(2 * np.array(lower[at]) - centre[at]).argmin()]
        found.append(tuple(values))
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class Law:
    """score = level + sum(slope * doublings), for variables with these ascending `choices`."""

    choices: Sequence[Sequence[int]]
    centre: Candidate
    inner: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """The variables within each block. Where it is dropped, they count as their narrowest."""
    slopes: Sequence[float] = ()
    level: float = 0.0

    def fitted(
        self, scores: Mapping[Candidate, float], prior: float, kinds: Sequence[Hashable]
    ) -> "Law":
        """By least squares, with no slope below 0.

        Each slope then moves towards the mean of its kind, which has the weight `prior`.
        """
        if not scores:
            return replace(self, slopes=[0.0] * len(self.choices))
        terms, measured = np.array(list(map(self._terms, scores))), np.array(list(scores.values()))
        varies = np.ptp(terms, axis=0) > 0
        # A ridge as strong as one candidate settles the slopes where candidates are too few.
        ridge = np.diag(np.where(varies, terms.std(axis=0), 1))
        own, _ = nnls(
            np.r_[(terms - terms.mean(axis=0)) * varies, ridge],
            np.r_[measured - measured.mean(), np.zeros(len(ridge))],
        )
        alike = np.array([[kind == other for other in kinds] for kind in kinds]) & varies
        usual = alike @ own / alike.sum(axis=1).clip(min=1)
        slopes = np.where(varies, (own + prior * usual) / (1 + prior), usual)
        return replace(
            self, slopes=slopes.tolist(), level=float((measured - terms @ slopes).mean())
        )

    def __call__(self, candidate: Candidate) -> float:
        return self.level + float(self._terms(candidate) @ self.slopes)

    def losses(self) -> Saliency:
        """For the greedy cut, in which a block's loss stands for that of its variables too."""
        lost = [
            slope * (doublings(row[-1], centre) - doublings(row, centre))
            for slope, row, centre in zip(self.slopes, self.choices, self.centre, strict=True)
        ]
        for block, inner in self.inner.items():
            lost[block][0] += sum(lost[each][0] for each in inner) * (not self.choices[block][0])
        return lost

    def _terms(self, candidate: Candidate) -> Floats:
        values = list(candidate)
        for block, inner in self.inner.items():
            for each in inner if not candidate[block] else ():
                values[each] = self.choices[each][0]
        return doublings(values, self.centre)
