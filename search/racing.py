"""Successive halving: ever fewer finalists get ever more effort."""

from collections.abc import Callable, Mapping, Sequence

from search.space import Candidate

Round = tuple[int, int]
"""How many candidates take part, and the effort that each gets."""


def race_rounds(finalists: int, spent: int, most: int) -> list[Round]:
    """Each round doubles the effort and halves the field, down to two. The last has `most`."""
    rounds = []
    while finalists > 2 and spent * 2 < most:
        spent *= 2
        rounds.append((finalists, spent))
        finalists = -(-finalists // 2)
    return [*rounds, (finalists, most)]


def race(
    scores: Mapping[Candidate, float],
    rounds: Sequence[Round],
    score: Callable[[list[Candidate], int], Sequence[float]],
) -> Candidate:
    """Only scores of equal effort are ever compared."""
    for size, effort in rounds:
        field = sorted(scores, key=scores.__getitem__, reverse=True)[:size]
        scores = dict(zip(field, score(field, effort), strict=True))
    return max(scores, key=scores.__getitem__)
