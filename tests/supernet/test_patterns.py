from math import comb

import pytest
import torch

import cafenet
from supernet.dimensions.width import pattern_channels, pattern_count
from tests.support import chain


def bins(width, offset, total=8):
    """The distinct patterns, as sets of bins counted from 1."""
    patterns = range(pattern_count(offset))
    listed = [tuple(pattern_channels(width, total, 1, offset, each) + 1) for each in patterns]
    return list(dict.fromkeys(listed))


def test_hand_worked_patterns():
    assert bins(3, offset=1) == [(1, 2, 3), (1, 2, 4), (1, 3, 4)]
    assert bins(3, offset=0) == [(1, 2, 3)]
    assert bins(1, offset=1) == [(1,), (2,)]
    assert bins(4, offset=1, total=4) == [(1, 2, 3, 4)]
    assert bins(3, offset=2, total=4) == [(1, 2, 3), (1, 2, 4), (1, 3, 4), (2, 3, 4)]


@pytest.mark.parametrize("offset", range(4))
def test_an_unclipped_zone_gives_all_its_combinations(offset):
    patterns = bins(8, offset, total=16)
    assert len(patterns) == comb(2 * offset + 1, offset + 1)
    assert all(each[: 7 - offset] == tuple(range(1, 8 - offset)) for each in patterns)
    assert max(map(max, patterns)) == 8 + offset


def test_a_width_between_bins_has_its_zone_around_it():
    assert pattern_channels(5, 12, 2, 1, pattern=2).tolist() == [0, 3, 4, 5, 6]


def test_sharing_degree():
    net = cafenet.Supernet(chain(3, 32), torch.zeros(1, 3, 4, 4), bin_size=8)
    two, three = {"0.0": 16}, {"0.0": 24}
    assert net.sharing_degree(two, three) == {"0.0": 1.0}
    # Bins {1, 2} against {1, 3, 4}.
    assert net.sharing_degree(two, three, other_pattern=2) == {"0.0": 0.5}
