"""The Pareto front of score against one cost."""

from collections.abc import Callable, Mapping

from search.space import Candidate


def pareto_front(
    scores: Mapping[Candidate, float], cost: Callable[[Candidate], float]
) -> list[Candidate]:
    """By rising cost, the candidates that score higher than all which cost no more."""
    front: list[Candidate] = []
    for candidate in sorted(scores, key=lambda each: (cost(each), -scores[each])):
        if not front or scores[candidate] > scores[front[-1]]:
            front.append(candidate)
    return front
