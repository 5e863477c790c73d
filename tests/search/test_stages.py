import pytest

from search.ranking import halving_rounds, successive_halving
from search.stages import geometric_stages, stage_schedule


def test_budget_and_bin_size_fall_linearly():
    stages = stage_schedule({"a": 1000}, {"a": 400}, 3, first_bin_size=16, last_bin_size=4)
    assert [stage.budget["a"] for stage in stages] == [800, 600, 400]
    assert [stage.bin_size for stage in stages] == [16, 10, 4]


def test_the_geometric_schedule_divides_by_one_factor():
    stages = stage_schedule({"a": 1000}, {"a": 400}, 3, 16, 4, "geometric")
    assert [stage.bin_size for stage in stages] == pytest.approx([16, 8, 4])


def test_geometric_stages_keep_one_share_of_each_cost_that_must_fall():
    stages = geometric_stages({"a": 1000, "b": 5}, {"a": 125, "b": 7}, 3)
    assert [stage.budget["a"] for stage in stages] == pytest.approx([500, 250, 125], abs=1)
    assert stages[-1].budget == {"a": 125, "b": 7}


def test_a_single_stage_has_the_last_budget_and_bins():
    (stage,) = stage_schedule({"a": 1000}, {"a": 333}, 1, 16, 4)
    assert (stage.budget, stage.bin_size) == ({"a": 333}, 4)


def test_racing_halves_the_field_and_doubles_the_effort():
    assert halving_rounds(finalists=8, spent=2, most=20) == [(8, 4), (4, 8), (2, 20)]


def test_more_effort_overturns_a_lucky_first_score():
    first = {(1,): 0.9, (2,): 0.8, (3,): 0.1}
    truth = {(1,): 0.5, (2,): 0.7, (3,): 1.0}
    ranked = successive_halving(
        first, [(2, 10)], lambda field, effort: [truth[each] for each in field]
    )
    assert ranked == [(2,), (1,), (3,)]
