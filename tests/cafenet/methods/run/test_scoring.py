from dataclasses import replace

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


@torch.no_grad()
def test_a_probes_loss_is_the_references_plus_its_divergence_from_that():
    images, labels = torch.randn(16, 3, 4, 4), torch.arange(16) % 3
    net = cafenet.Supernet(chain(3, 32, 32), images, offset=0)
    centre, probe = {"0.0": 16, "1.0": 24}, {"0.0": 8, "1.0": 24}
    wide, narrow = (net.extract(each).train()(images) for each in (centre, probe))
    divergence = F.kl_div(narrow.log_softmax(1), wide.softmax(1), reduction="batchmean")

    runtime = Runtime(Hardware(torch.device("cpu"), bf16=False))
    scorer = Scorer(net, image_task(images, labels), [(images, labels)], SearchSettings(), runtime)
    score = scorer.score(probe, 1, True, scorer.reference(centre, 1))
    assert score.value == pytest.approx(float(minus_loss(wide, labels) - divergence), rel=1e-4)
    assert score.value != pytest.approx(float(minus_loss(narrow, labels)), rel=1e-4)


def test_a_loss_of_the_whole_batch_is_used_as_it_is():
    images, labels = torch.randn(4, 3, 4, 4), torch.arange(4) % 3
    net, task = cafenet.Supernet(chain(3, 32), images), image_task(images, labels)
    own = replace(task.caller, batch_loss=lambda model, batch: model(batch[0]).sum())
    runtime = Runtime(Hardware(torch.device("cpu"), bf16=False))
    scorer = Scorer(net, replace(task, caller=own), [(images, labels)], SearchSettings(), runtime)
    assert scorer.reference(net.widest, 1) is None
