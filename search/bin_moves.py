"""Evolution around a greedy cut: each mutation moves a bin of the cost between variables.

Few candidates can be scored, and a transformer has a hundred variables. So a bin moves into or out
of a whole family of them, such as all heads. The mutation changes the price of that family's
losses, and the greedy cut finds which variables give and take.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from search.space import Candidate

Prices = NDArray[np.float64]
"""What each variable's losses count for."""
Family = NDArray[np.bool_]

_FACTORS = (2, 4, 8, 32)


class BinMoves:
    """One parent has one child, and the better one stays. A move that helps is made again.

    `bin_size` is a share of the cost. It halves each time that all `families` have had their turn.
    """

    def __init__(
        self,
        cut: Callable[[Prices], Candidate],
        cost: Callable[[Candidate], float],
        prices: Prices,
        families: Sequence[Family],
        bin_size: float,
        rounds: int,
    ) -> None:
        self._cut, self._cost, self.prices = cut, cost, prices
        self._parent, self._score = cut(prices), -np.inf
        self._child, self._seen = (self._parent, prices), {self._parent}
        self._children = self._bred(families, bin_size, rounds)

    def ask(self) -> list[Candidate]:
        return [self._child[0]] if next(self._children, False) else []

    def tell(self, scores: Sequence[float]) -> None:
        if scores[0] > self._score:
            (self._parent, self.prices), self._score = self._child, scores[0]

    def _bred(self, families: Sequence[Family], bin_size: float, rounds: int) -> Iterator[bool]:
        yield True
        for size in (bin_size / 2**number for number in range(rounds)):
            for family in families:
                start = self._parent
                for direction in (1, -1):
                    while self._mutate(family, direction, size):
                        yield True
                        if self._parent != self._child[0]:
                            break
                    if self._parent != start:
                        break

    def _mutate(self, family: Family, direction: int, size: float) -> bool:
        """Whether that gives a new child. A family that has less than a bin to move moves less."""
        parent, whole = self._parent, self._cost(self._parent)
        for factor in _FACTORS:
            prices = self.prices * np.where(family, float(factor) ** direction, 1)
            child = self._cut(prices)
            moved = abs(self._cost(tuple(np.where(family, child, parent))) - whole) / whole
            if moved >= size:
                break
        if is_new := moved > 0 and child not in self._seen:
            self._seen.add(child)
            self._child = child, prices
        return is_new
