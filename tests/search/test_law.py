import numpy as np
import pytest

from search.importance_cut import cut_with_blocks
from search.law import Law, probes, usual_prior
from search.space import Limit

WIDTHS = [list(range(8, 129, 8))] * 2
CENTRE = (64, 64)


def truth(candidate):
    return 50 + 3 * np.log2(candidate[0]) + np.log2(candidate[1])


def fitted(score, prior=0, kinds="aa", choices=WIDTHS, count=400):
    centre = tuple(min(64, row[-1]) for row in choices)
    scores = {each: score(each) for each in probes(choices, centre, count, seed=0)}
    return Law(choices, centre).fitted(scores, prior, kinds)


def test_the_first_probes_halve_one_variable_each_and_none_exceeds_the_centre():
    found = probes([*WIDTHS, [24], [0, 1]], (64, 48, 24, 1), 40, seed=0)
    assert found[:4] == [(64, 48, 24, 1), (32, 48, 24, 1), (64, 24, 24, 1), (64, 48, 24, 0)]
    assert len(found) == len(set(found)) > 10
    assert (np.array(found) <= (64, 48, 24, 1)).all()


def test_few_probes_still_halve_every_variable():
    found = probes(WIDTHS * 3, CENTRE * 3, 2, seed=0)
    assert len(found) == 3
    assert (np.min(found, axis=0) == 32).all()


def test_a_slope_is_what_the_doubling_up_to_the_centre_gains():
    law = Law(WIDTHS, CENTRE, slopes=[3, 1])
    assert law((64, 64)) - law((32, 64)) == pytest.approx(3)
    again = fitted(law)
    assert again.slopes == pytest.approx([3, 1], rel=0.1)
    assert fitted(truth).slopes == pytest.approx([3, 1], rel=0.25)


def test_it_goes_on_rising_where_a_supernets_scores_level_off():
    law = fitted(lambda each: truth(np.minimum(each, 64)))
    assert law((128, 64)) - law((64, 64)) > 1.5


def test_a_wider_candidate_is_never_worse():
    assert fitted(lambda each: np.log2(each[0] / each[1])).slopes[1] == 0


def test_the_prior_moves_slopes_towards_the_mean_of_their_own_kind():
    first, second = fitted(truth).slopes
    halfway = [(3 * first + second) / 4, (first + 3 * second) / 4]
    assert fitted(truth, prior=1).slopes == pytest.approx(halfway)
    assert fitted(truth, prior=1, kinds="ab").slopes == pytest.approx([first, second])


def test_a_longer_retraining_trusts_the_supernet_less_and_a_short_one_never_fully():
    assert 0 < usual_prior(50, 1) == usual_prior(50, 60) < usual_prior(5, 60) < usual_prior(5, 600)


def test_a_variable_that_never_varied_gets_the_usual_slope():
    first, second = fitted(truth, prior=1, choices=[WIDTHS[0], [24]]).slopes
    assert first == pytest.approx(second)
    assert first > 1


@pytest.mark.parametrize("scores", [{}, {(8, 16): -1.5}])
def test_too_few_scores_favour_nothing(scores):
    assert Law(WIDTHS, CENTRE).fitted(scores, 1, "aa").slopes == [0, 0]


def test_the_width_of_a_dropped_block_gains_nothing():
    law = Law([*WIDTHS, [0, 1]], (*CENTRE, 1), {2: [1]}, slopes=[3, 1, 0.5])
    assert law((8, 128, 0)) == law((8, 8, 0)) == pytest.approx(law((8, 8, 1)) - 0.5)
    assert law.losses()[2][0] == pytest.approx(law((8, 128, 1)) - law((8, 128, 0)))


def test_its_best_widths_give_more_of_a_budget_to_the_steeper_slope():
    losses = Law(WIDTHS, CENTRE, slopes=[3, 1]).losses()
    assert cut_with_blocks(WIDTHS, {"flops": Limit(sum, 128)}, losses, {}) in [(88, 40), (96, 32)]


def test_a_small_difference_of_slopes_sends_no_neighbours_to_their_bounds():
    """Their cost is the product of their widths."""
    law = Law(WIDTHS, CENTRE, slopes=[1.1, 1])
    assert law(CENTRE) > law((128, 32))
