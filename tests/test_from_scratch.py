from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("torch_pruning")

from experiments.benchmark import from_scratch
from experiments.benchmark.comparison import Comparison
from experiments.benchmark.peer_settings import PeerSettings
from experiments.benchmark.rows import ROWS
from experiments.benchmark.running import run_method
from experiments.benchmark.training import Training
from tests.support import chain


@pytest.fixture
def workload():
    batches = [(torch.randn(2, 3, 8, 8), torch.arange(2))]
    parts = (chain(3, 32, 32, 32).eval(), batches, batches, {"test": batches})
    pixels = torch.randint(256, (12, 8, 8, 3), dtype=torch.uint8)
    return from_scratch.Untrained(
        *parts, lambda model, _: 0.0, F.cross_entropy, pixels=pixels, labels=torch.arange(12) % 3
    )


@pytest.fixture
def steps(monkeypatch):
    """The size of the model in each step. A step takes a second, and nothing else takes any."""
    steps, step = [], Training.step

    def counted(training, model, *arguments):
        steps.append(sum(each.numel() for each in model.parameters()))
        step(training, model, *arguments)

    monkeypatch.setattr(Training, "step", counted)
    monkeypatch.setattr("experiments.benchmark.comparison._TIMING_SECONDS", 0.0)
    for module in ("comparison", "from_scratch", "peer", "training"):
        monkeypatch.setattr(f"experiments.benchmark.{module}.perf_counter", lambda: len(steps))
    return steps


def test_a_rival_gets_the_time_that_the_recipe_took_with_its_seed(
    workload, steps, tmp_path, monkeypatch
):
    def recipe(workload, seed, settings):
        steps.extend([0] * (4 + seed))
        return workload.original

    monkeypatch.setattr(from_scratch, "run_recipe", recipe)
    comparison = Comparison(workload, replace(ROWS["vgg11"], percent=40), tmp_path)
    entries = [run_method(comparison, "uniform", seed, "test", {}) for seed in (0, 3)]
    assert [each["seconds"] for each in entries] == [4, 7]
    assert all(each["flops"] <= comparison.budget for each in entries)


def test_the_peer_trains_new_weights_whole_for_its_share_and_then_prunes(workload, steps):
    whole = sum(each.numel() for each in workload.original.parameters())
    for each in workload.original.parameters():
        each.detach().fill_(torch.nan)
    settings, budget = PeerSettings(0.01, first_share=0.3), workload.budget(40)
    model = from_scratch.train_and_prune(workload, budget, 10, 0, settings)
    assert [each == whole for each in steps] == [True] * 3 + [False] * 7
    assert workload.flops(model) <= budget
    assert all(each.isfinite().all() for each in model.parameters())


def test_what_is_scored_on_validation_images_has_not_trained_on_them(workload):
    whole = replace(workload, pixels=torch.arange(50_000), labels=torch.arange(50_000))
    assert whole.scored_on("validation").labels.max() == 39_999
    assert len(whole.scored_on("test").labels) == 50_000
