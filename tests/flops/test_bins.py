import pytest
import torch

import cafenet
from flops.bins import aligned_step, sensitive_bins
from tests.support import chain


@pytest.mark.parametrize(
    ("width", "unit", "align", "step"),
    [(64, 1, 8, 8), (32, 1, 8, 8), (16, 1, 8, 4), (6, 1, 8, 1), (96, 3, 8, 24), (48, 6, 8, 12)],
)
def test_alignment_halves_in_narrow_groups(width, unit, align, step):
    assert aligned_step(width, unit, align) == step


@pytest.mark.parametrize(
    ("width", "align", "step"), [(16, 8, 8), (12, 8, 8), (32, 32, 8), (16, 4, 4), (6, 8, 1)]
)
def test_alignment_halves_no_further_than_the_least(width, align, step):
    assert aligned_step(width, 1, align, least_align=8) == step


def test_a_bin_is_beta_times_the_ratio_of_sensitivities():
    assert sensitive_bins([100, 50, 25], [1, 1, 1], [256] * 3, bin_size=4) == [4, 8, 16]


def test_a_bin_lies_between_one_step_and_a_quarter_of_the_width():
    assert sensitive_bins([100, 1], [8, 8], [64, 64], bin_size=1) == [8, 16]


def test_sensitivity_counts_the_maker_and_the_reader_of_a_channel():
    net = cafenet.Supernet(chain(3, 16, 32), torch.zeros(1, 3, 4, 4))
    pixels, kernel = 4 * 4, 3 * 3
    by_hand = [pixels * kernel * (3 + 32), pixels * kernel * 16 + 3]
    assert [group.sensitivity for group in net.groups] == by_hand


def test_unclamped_bins_cost_about_the_same():
    model = cafenet.create_model("vgg11@0.5")
    net = cafenet.Supernet(model, torch.zeros(1, 3, 32, 32), align=1, bin_size=4)
    whole = net.uniform(1.0)
    unclamped = [group for group in net.groups if 1 < group.bin < group.width // 4]
    costs = [
        net.flops(whole) - net.flops(whole | {group.name: group.width - group.bin})
        for group in unclamped
    ]
    assert max(group.bin for group in unclamped) >= 4 * min(group.bin for group in unclamped)
    assert max(costs) < 1.25 * min(costs)
