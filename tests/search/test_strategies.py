import numpy as np
import pytest

from search.controller import Controller
from search.evolution import Evolution
from search.space import Limit, Space
from search.strategies import GreedySlimming
from search.strategy import RandomSearch, run_search

PRICES = np.arange(1, 13)
OPTIMUM = np.array([7, 2, 5, 8, 1, 4, 6, 3, 8, 2, 5, 4])


def priced_space(maximum):
    return Space([range(1, 9)] * 12, {"price": Limit(lambda values: PRICES @ values, maximum)})


def closeness(candidates):
    return [-float(((candidate - OPTIMUM) ** 2).sum()) for candidate in candidates]


def test_evolution_beats_random_search_at_equal_evaluations():
    space = priced_space(PRICES @ OPTIMUM)
    for seed in range(3):
        evolved = run_search(Evolution(space, 20, seed), closeness, 20)
        drawn = run_search(RandomSearch(space, 20, seed), closeness, 20)
        assert len(evolved) == len(drawn) == 400
        assert max(drawn.values()) < -4 <= max(evolved.values())


@pytest.mark.parametrize("strategy", [Evolution, RandomSearch])
@pytest.mark.parametrize("maximum", [PRICES.sum() + 9, 300, 8 * PRICES.sum() - 20])
def test_candidates_lie_in_the_band_also_at_either_end(strategy, maximum):
    costs = [
        PRICES @ each for each in run_search(strategy(priced_space(maximum), 8, 0), closeness, 4)
    ]
    assert len(costs) >= 16
    assert 0.95 * maximum <= min(costs) <= max(costs) <= maximum


@pytest.mark.parametrize("strategy", [Evolution, RandomSearch, Controller])
def test_a_search_is_a_function_of_its_seed(strategy):
    def searched(seed):
        np.random.seed(None)
        return list(run_search(strategy(priced_space(300), 8, seed), closeness, 4))

    assert searched(1) == searched(1) != searched(2)


@pytest.mark.parametrize("strategy", [Evolution, RandomSearch, Controller])
def test_a_small_space_is_used_up_without_repeats(strategy):
    asked = []

    def score(candidates):
        asked.extend(candidates)
        return [0.0] * len(candidates)

    run_search(strategy(Space([[1, 2, 3]] * 2, {"sum": Limit(sum, 4)}), 2, 0), score, 50)
    assert sorted(asked) == [(1, 3), (2, 2), (3, 1)]


@pytest.mark.parametrize("strategy", [Evolution, Controller])
def test_learning_strategies_beat_random_search_on_kinds_without_order(strategy):
    space, wanted = Space([range(5)] * 12, {}, tolerance=0, ordered=False), OPTIMUM % 5

    def matches(candidates):
        return [float((candidate == wanted).sum()) for candidate in candidates]

    learnt, drawn = (
        list(run_search(each(space, 20, 0), matches, 12).values())
        for each in (strategy, RandomSearch)
    )
    assert max(learnt) > max(drawn)
    assert np.mean(learnt[-40:]) > 2 * np.mean(drawn[-40:])


def test_greedy_slimming_takes_the_cheapest_steps_down_to_the_limit():
    space = Space([[1, 2, 3]] * 2, {"sum": Limit(sum, 3)})
    scores = run_search(GreedySlimming(space, 8, 0), lambda batch: [a for a, _ in batch], None)
    assert list(scores) == [(2, 3), (3, 2), (2, 2), (3, 1), (2, 1)]


def test_a_search_is_never_empty_however_rare_the_points_in_the_band(monkeypatch):
    space = priced_space(300)
    assert space.least_load == 0.95
    monkeypatch.setattr(space, "repair", lambda genes, rng: np.zeros_like(genes))
    (found,) = run_search(Evolution(space, 8, 0), closeness, 3)
    assert 285 <= PRICES @ found <= 300


def test_every_limit_holds_at_once():
    limits = {"price": Limit(lambda values: PRICES @ values, 400), "sum": Limit(sum, 50)}
    for candidate in run_search(Evolution(Space([range(1, 9)] * 12, limits), 8, 0), closeness, 4):
        assert 0.95 <= max(PRICES @ candidate / 400, sum(candidate) / 50) <= 1


def test_a_limit_below_the_smallest_choices_is_refused():
    with pytest.raises(ValueError, match="price"):
        priced_space(PRICES.sum() - 1)
