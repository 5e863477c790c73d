"""Pick among scored candidates: by successive halving, or along the Pareto front."""

from collections.abc import Callable, Mapping, Sequence

from search.space import Candidate

Round = tuple[int, int]
"""How many candidates take part, and the effort that each gets."""


def halving_rounds(finalists: int, spent: int, most: int) -> list[Round]:
    """Each round doubles the effort and halves the field, down to two. The last has `most`."""
    rounds = []
    while finalists > 2 and spent * 2 < most:
        spent *= 2
        rounds.append((finalists, spent))
        finalists = -(-finalists // 2)
    return [*rounds, (finalists, most)]


def successive_halving(
    scores: Mapping[Candidate, float],
    rounds: Sequence[Round],
    score: Callable[[list[Candidate], int], Sequence[float]],
) -> list[Candidate]:
    """All candidates, best first. Only scores of equal effort are ever compared."""
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    for size, effort in rounds:
        scores = dict(zip(ranked[:size], score(ranked[:size], effort), strict=True))
        ranked[:size] = sorted(scores, key=scores.__getitem__, reverse=True)
    return ranked


def pareto_front(
    scores: Mapping[Candidate, float], cost: Callable[[Candidate], float]
) -> list[Candidate]:
    """By rising cost, the candidates that score higher than all which cost no more."""
    front: list[Candidate] = []
    for candidate in sorted(scores, key=lambda each: (cost(each), -scores[each])):
        if not front or scores[candidate] > scores[front[-1]]:
            front.append(candidate)
    return front
