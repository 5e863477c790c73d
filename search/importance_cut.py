"""The greedy cut: always give up what loses the least for the cost that it saves."""

import heapq
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from search.space import Candidate, Genes, Limit, Space

_TRIED_PER_ROUND = 3

Saliency = Sequence[NDArray[np.float64]]
"""`losses[variable][choice]` is what that choice loses against the variable's largest."""


def cut_with_blocks(
    choices: Sequence[Sequence[int]],
    limits: Mapping[str, Limit],
    losses: Saliency,
    inner: Mapping[int, Sequence[int]],
    least_load: float = 0.0,
) -> Candidate:
    """The keys of `inner` are coarse variables. At 0, one takes its inner variables with it.

    A block's loss then stands for theirs, and all others get back what it saves. So each coarse
    step is judged by a whole cut of the others, and taken if that loses less in all. None leads
    below `least_load`, unless nothing else meets the limits.
    """

    def load(values: Sequence[int]) -> float:
        return max(limit.cost(values) / limit.maximum for limit in limits.values())

    def lost(variables: Sequence[int], values: Candidate) -> float:
        return sum(losses[each][list(choices[each]).index(values[each])] for each in variables)

    def cut(coarse: Mapping[int, int]) -> tuple[float, Candidate]:
        gone = {at for each, value in coarse.items() if not value for at in inner[each]}
        fixed = {each: choices[each][0] for each in gone} | dict(coarse)
        own = [[fixed[each]] if each in fixed else row for each, row in enumerate(choices)]
        if load(least := tuple(row[0] for row in own)) > 1:
            return np.inf, least
        values = cut_by_importance(Space(own, limits), losses)
        return lost([each for each in range(len(choices)) if each not in gone], values), values

    def price(step: tuple[int, int]) -> float:
        variable, value = step
        after = (*best[:variable], value, *best[variable + 1 :])
        spared = [variable, *inner[variable]] if np.isfinite(least_loss) else [variable]
        saved = load(best) - load(after)
        return (lost([variable], after) - lost(spared, best)) / saved if saved > 0 else np.inf

    def next_steps() -> list[tuple[int, int]]:
        steps = [(at, lower) for at in coarse for lower in choices[at] if lower < coarse[at]]
        widest = {at: row[-1] for at, row in enumerate(choices)} | coarse
        filling = [
            each for each in steps if load([*(widest | dict([each])).values()]) >= least_load
        ]
        return filling if filling or np.isfinite(least_loss) else steps

    coarse = {variable: choices[variable][-1] for variable in inner}
    least_loss, best = cut(coarse)
    while steps := next_steps():
        tried = [coarse | dict([step]) for step in sorted(steps, key=price)[:_TRIED_PER_ROUND]]
        (loss, values), lower = min(
            zip(map(cut, tried), tried, strict=True), key=lambda each: each[0][0]
        )
        if loss >= least_loss and np.isfinite(least_loss):
            break
        least_loss, best, coarse = loss, values, lower
    return best


def cut_by_importance(space: Space, losses: Saliency) -> Candidate:
    def loads(genes: Genes) -> NDArray[np.float64]:
        values = space.candidate(genes)
        return np.array([limit.cost(values) / limit.maximum for limit in space.limits.values()])

    def moved(variable: int, choice: int) -> Genes:
        return np.where(np.arange(len(genes)) == variable, choice, genes)

    def step_down(variable: int) -> tuple[float, int, int]:
        """A latency falls only with a whole block of channels, which may take several choices."""
        now = loads(genes)
        for choice in reversed(range(genes[variable])):
            if (saved := (now - loads(moved(variable, choice)))[now > 1].sum()) > 0:
                lost = losses[variable][choice] - losses[variable][genes[variable]]
                return lost / saved, variable, choice
        return np.inf, variable, genes[variable]

    genes = space.top.copy()
    steps = sorted(map(step_down, range(len(genes))))
    while space.load(genes) > 1:
        # A step saves ever less as its neighbours shrink, so only the best needs a new price.
        step = price, variable, choice = step_down(heapq.heappop(steps)[1])
        if not steps or price <= steps[0][0]:
            genes[variable] = choice
            step = step_down(variable)
        heapq.heappush(steps, step)

    # The last step overshoots, and cheaper ones may fit back into what it left.
    while True:
        now, returns = loads(genes), {}
        for variable in np.flatnonzero(genes < space.top).tolist():
            then = loads(moved(variable, genes[variable] + 1))
            if then.max() <= 1:
                regained = losses[variable][genes[variable]] - losses[variable][genes[variable] + 1]
                returns[variable] = regained / max((then - now).sum(), 1e-12)
        if not returns:
            return space.candidate(genes)
        genes[max(returns, key=returns.__getitem__)] += 1
