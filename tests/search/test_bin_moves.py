import numpy as np
import pytest

from search.bin_moves import BinMoves


def cut(prices):
    """Three variables share 120 in proportion to their prices."""
    return tuple(round(120 * price / prices.sum()) for price in prices)


def evolved(best):
    moves, asked = BinMoves(cut, sum, np.ones(3), list(np.eye(3, dtype=bool)), 0.1, 3), []
    while candidates := moves.ask():
        asked += candidates
        moves.tell([-np.abs(np.subtract(candidates[0], best)).sum()])
    return cut(moves.prices), asked


@pytest.mark.parametrize("best", [(40, 40, 40), (96, 12, 12), (24, 48, 48), (17, 34, 69)])
def test_it_starts_from_the_greedy_cut_and_finds_a_planted_one_without_repeating_itself(best):
    found, asked = evolved(best)
    assert found == best
    assert asked[0] == (40, 40, 40)
    assert len(set(asked)) == len(asked) < 25
