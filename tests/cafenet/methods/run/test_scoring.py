import pytest
import torch
import torch.nn.functional as F

import cafenet
from cafenet.engine.hardware import Hardware, Runtime
from cafenet.methods.scoring import Scorer
from cafenet.recipes.schema import SearchSettings
from tests.support import chain, image_task


def minus_loss(outputs, labels):
    return -F.cross_entropy(outputs, labels)


@pytest.mark.parametrize("kind", ["racing", "exhaustive"])
@torch.no_grad()
def test_widths_score_as_their_best_pattern_on_its_own_statistics(kind):
    labels, cpu = torch.arange(16) % 3, torch.device("cpu")
    train, validation = torch.randn(16, 3, 4, 4) + 3, torch.randn(16, 3, 4, 4)
    net, widths = cafenet.Supernet(chain(3, 32, 32), train, bin_size=8), {"0.0": 16, "1.0": 24}

    by_hand = []
    for pattern in range(3):
        small = net.extract(widths, pattern).train()
        if kind == "exhaustive":
            torch.optim.swa_utils.update_bn([train], small)
            small.eval()
        by_hand.append(minus_loss(small(validation), labels).item())

    settings, hardware = SearchSettings(scorer=kind, batch_size=16), Hardware(cpu, bf16=False)
    scorer = Scorer(
        net, image_task(train, labels), [(validation, labels)], settings, Runtime(hardware)
    )
    score = scorer.score(widths, batches=1, screening=False)
    assert score.value == pytest.approx(max(by_hand), rel=1e-4)
    assert score.pattern == by_hand.index(max(by_hand))


@pytest.mark.parametrize(("gain", "cost_of_a_halving"), [(0.8, 0.6), (-0.8, 0.0)])
def test_the_prior_spreads_what_width_gains_evenly_over_the_groups(
    monkeypatch, gain, cost_of_a_halving
):
    images, labels, cpu = torch.randn(4, 3, 4, 4), torch.arange(4) % 3, torch.device("cpu")
    net = cafenet.Supernet(chain(3, 32, 32), images, bin_size=8)
    settings, hardware = SearchSettings(width_prior=3), Hardware(cpu, bf16=False)
    scorer = Scorer(
        net, image_task(images, labels), [(images, labels)], settings, Runtime(hardware)
    )
    # This supernet credits the first group alone with all that two doublings of both gain.
    monkeypatch.setattr(scorer, "_mean", lambda widths, *_: gain * (widths["0.0"] > 8))

    def score(first, second):
        return scorer.score({"0.0": first, "1.0": second}, batches=1, screening=False).value

    assert score(32, 32) == pytest.approx(gain)
    assert score(32, 16) == score(16, 32) == pytest.approx(gain - cost_of_a_halving)
    assert score(32, 8) == pytest.approx(gain - 2 * cost_of_a_halving)
