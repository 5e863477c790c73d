import numpy as np
import pytest

from search.importance_cut import cut_with_blocks
from search.law import Law
from search.space import Limit

WIDTHS = [list(range(8, 129, 8))] * 2


def drawn(count, seed=0, choices=WIDTHS):
    rng = np.random.default_rng(seed)
    return [tuple(int(rng.choice(row)) for row in choices) for _ in range(count)]


def truth(candidate):
    return 50 + 3 * np.log2(candidate[0]) + np.log2(candidate[1])


def fitted(score, prior=0, kinds="aa", choices=WIDTHS, inner=None, count=400):
    scores = {each: score(each) for each in drawn(count, choices=choices)}
    return Law(choices, inner or {}).fitted(scores, prior, kinds)


def test_a_slope_is_what_a_doubling_gains():
    law = fitted(truth)
    assert law.slopes == pytest.approx([3, 1], rel=0.01)
    assert law((32, 64)) == pytest.approx(truth((32, 64)), abs=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_the_law_is_nearer_to_the_truth_than_noisy_scores_are(seed):
    rng = np.random.default_rng(seed)
    law = fitted(lambda each: truth(each) + rng.normal(0, 1), count=80)
    assert np.std([law(each) - truth(each) for each in drawn(50, seed=9)]) < 0.4


def test_it_goes_on_rising_where_a_supernets_scores_level_off():
    law = fitted(lambda each: truth(np.minimum(each, 64)))
    assert law((128, 64)) - law((64, 64)) > 1.5


def test_a_wider_candidate_is_never_worse():
    assert fitted(lambda each: np.log2(each[0] / each[1])).slopes[1] == 0


def test_the_prior_moves_slopes_towards_the_mean_of_their_own_kind():
    assert fitted(truth, prior=1).slopes == pytest.approx([2.5, 1.5], rel=0.01)
    assert fitted(truth, prior=1, kinds="ab").slopes == pytest.approx([3, 1], rel=0.01)


def test_a_variable_that_never_varied_gets_the_usual_slope():
    law = fitted(truth, prior=1, choices=[WIDTHS[0], [24]])
    assert law.slopes == pytest.approx([3, 3], rel=0.1)


@pytest.mark.parametrize("scores", [{}, {(8, 16): -1.5}])
def test_too_few_scores_favour_nothing(scores):
    assert Law(WIDTHS).fitted(scores, 1, "aa").slopes == [0, 0]


def test_the_width_of_a_dropped_block_gains_nothing():
    law = Law([*WIDTHS, [0, 1]], {2: [1]}, slopes=[3, 1, 0.5])
    assert law((8, 128, 0)) == law((8, 8, 0))
    assert law.losses()[2][0] == law((8, 128, 1)) - law((8, 128, 0)) == 4.5


def test_its_best_widths_share_a_budget_as_their_slopes_do():
    losses = Law(WIDTHS, slopes=[3, 1]).losses()
    assert cut_with_blocks(WIDTHS, {"flops": Limit(sum, 128)}, losses, {}) == (96, 32)
