import copy
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

tp = pytest.importorskip("torch_pruning")

from cafenet.recipes.reading import read_recipe, validate  # noqa: E402
from examples.plain_training import fit  # noqa: E402
from experiments.benchmark import publishing, table  # noqa: E402
from experiments.benchmark.comparison import Comparison  # noqa: E402
from experiments.benchmark.fastnas import FastNas  # noqa: E402
from experiments.benchmark.from_scratch import RECIPES  # noqa: E402
from experiments.benchmark.ours import VARIANTS  # noqa: E402
from experiments.benchmark.peer import prune_and_train  # noqa: E402
from experiments.benchmark.peer_pruning import Pruner  # noqa: E402
from experiments.benchmark.peer_settings import FASTNAS, PeerSettings  # noqa: E402
from experiments.benchmark.peer_teacher import PeerTeacher  # noqa: E402
from experiments.benchmark.rows import ROWS  # noqa: E402
from experiments.benchmark.training import Training  # noqa: E402
from experiments.benchmark.tuning import tune, tuned  # noqa: E402
from experiments.benchmark.workload import Workload  # noqa: E402
from tests.supernet.test_transformers import PADDED, build  # noqa: E402


@pytest.fixture(autouse=True)
def _brief_latencies(monkeypatch):
    monkeypatch.setattr("experiments.benchmark.comparison._TIMING_SECONDS", 0.0)


@pytest.fixture
def workload():
    layers = []
    for inputs, outputs in ((3, 32), (32, 64), (64, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 4))
    batches = [(torch.randn(4, 3, 8, 8), torch.arange(4))]
    return Workload(model.eval(), batches, batches, {}, lambda model, _: 0.0, F.cross_entropy)


def flops_of(model):
    with FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(1, 3, 8, 8))
    return counter.get_total_flops() // 2


@pytest.fixture
def clock(monkeypatch):
    """A step of the peer's training takes a second, and nothing else takes any."""
    clock, step = SimpleNamespace(now=0), Training.step

    def counted(*arguments):
        clock.now += 1
        step(*arguments)

    monkeypatch.setattr(Training, "step", counted)
    for module in ("comparison", "peer", "training"):
        monkeypatch.setattr(f"experiments.benchmark.{module}.perf_counter", lambda: clock.now)
    return clock


def test_the_peer_uses_its_time_and_its_budget_and_is_run_once(workload, tmp_path, clock):
    comparison, made = Comparison(workload, tmp_path, percent=30, epochs=1), []
    settings = PeerSettings(1e-3, schedule="gradual", round_to=1, distill=True)

    def make():
        made.append(prune_and_train(workload, comparison.budget, 12, 0, settings))
        return made[-1]

    entry = partial(comparison.entry, "peer.json", make=make, part="validation")
    first = entry({"seed": 0})
    assert entry({"seed": 0}) == first
    assert len(made) == 1
    assert 0.29 < flops_of(made[0]) / flops_of(workload.original) <= 0.3
    assert first["seconds"] == 12
    assert entry({"seed": 1}, make=lambda: workload.original)["flops"] > first["flops"]


def test_the_peer_is_tuned_on_validation_data_alone(workload, tmp_path, monkeypatch):
    def marked(workload, budget, seconds, seed, settings):
        model = copy.deepcopy(workload.original)
        model.settings = settings
        return model

    def perplexity(model, batches):
        assert batches is workload.validation
        return abs(model.settings.lr - 4e-3) + (model.settings.ranking != "local")

    monkeypatch.setattr("experiments.benchmark.tuning.prune_and_train", marked)
    planted = replace(workload, metric=perplexity, tests={"test": []})
    comparison, row = Comparison(planted, tmp_path, 30, 1), replace(ROWS["distilgpt2"], lr=1e-3)
    vars(comparison)["seconds"] = 1
    tune(comparison, row, ["lr", "ranking"])
    assert PeerSettings(**tuned(comparison, row)["settings"]) == PeerSettings(4e-3, ranking="local")


def test_the_peer_knows_which_features_it_has_kept(workload):
    model = copy.deepcopy(workload.original)
    pruner = Pruner(
        model, workload.example(), PeerSettings(importance="magnitude", ranking="local")
    )
    for share in (0.6, 0.3):
        pruner.prune_to(int(share * flops_of(workload.original)))
    assert len(pruner.kept_features) < 48
    assert torch.equal(model[-1].weight, workload.original[-1].weight[:, pruner.kept_features])


def test_the_peer_follows_the_blocks_in_the_hidden_channels_that_it_has_kept(clock):
    original = build("distilbert").float()
    batches = [PADDED | {"labels": torch.arange(2)}]
    workload, model = Workload(original, batches, batches, {}, None), copy.deepcopy(original)
    settings = PeerSettings(importance="magnitude", ranking="local", hidden=True, distill=True)
    pruner = Pruner(model, workload.example(), settings)
    pruner.prune_to(workload.budget(40))
    words = [each.get_input_embeddings().weight for each in (model, original)]
    assert len(pruner.kept_hidden) < 32
    assert torch.equal(words[0], words[1][:, pruner.kept_hidden])
    trained = [
        prune_and_train(workload, workload.budget(40), 2, 0, replace(settings, block_weight=each))
        for each in (0.01, 100.0)
    ]
    assert not torch.equal(*(each.get_input_embeddings().weight for each in trained))


def test_the_peer_may_distil_without_the_features(workload):
    student, losses = copy.deepcopy(workload.original), []
    # Its outputs stay, and its features lie in other channels.
    for tensor in (*student[6].parameters(), student[-1].weight.T):
        tensor.data.copy_(tensor.roll(1, 0))
    for features in (True, False):
        settings = PeerSettings(distill=True, features=features)
        teacher = PeerTeacher(workload, Training(workload, settings).hardware, settings)
        step = teacher.step(student, torch.arange(64), torch.arange(0))
        losses.append(step((workload.train[0], True)).item())
    plain = workload.forward(student, workload.train[0])[0].item()
    assert losses[1] == pytest.approx(plain / 2, rel=1e-3)
    assert losses[0] > plain


def test_fastnas_meets_the_budget_and_knows_which_features_it_has_kept(workload):
    pytest.importorskip("modelopt")
    original = nn.Sequential(*workload.original[:-3], nn.Conv2d(64, 4, 2), nn.Flatten())
    # It takes the narrowest width that loses nothing, which in an untrained model is any.
    fit(original, workload.train, workload.loss, epochs=30)
    workload = replace(workload, original=original.eval())
    model, settings = copy.deepcopy(original), PeerSettings(**FASTNAS)
    pruner = FastNas(model, Training(workload, settings), settings)
    pruner.prune_to(workload.budget(40))
    assert 0.2 < flops_of(model) / flops_of(original) <= 0.4
    assert len(pruner.kept_features) < 64
    assert torch.equal(model[-2].weight, original[-2].weight[:, pruner.kept_features])


def test_every_variant_of_ours_has_valid_settings():
    for variant in VARIANTS.values():
        validate(variant.settings, "shrink")
    for recipe in RECIPES.values():
        validate(read_recipe(recipe))


@pytest.mark.parametrize("ranking", ["local", "global"])
def test_the_peer_keeps_the_channels_that_torch_prunings_own_pruner_keeps(workload, ranking):
    expected = copy.deepcopy(workload.original)
    tp.pruner.BasePruner(
        expected,
        torch.zeros(1, 3, 8, 8),
        tp.importance.GroupMagnitudeImportance(),
        global_pruning=ranking == "global",
        pruning_ratio=0.5,
        ignored_layers=[expected[-1]],
    ).step()
    settings = PeerSettings(1e-3, "magnitude", ranking, schedule="one shot", round_to=1)
    pruned = prune_and_train(workload, flops_of(expected), 0, 0, settings)
    torch.testing.assert_close(pruned.state_dict(), expected.state_dict())


@pytest.fixture
def stated(tmp_path, monkeypatch):
    """The published figures. Publishing then changes only copies."""
    assert publishing.PAGE.read_text() == publishing.page()
    monkeypatch.setattr(publishing, "PAGE", Path(shutil.copy(publishing.PAGE, tmp_path)))
    copied = Path(shutil.copy(table.PUBLISHED, tmp_path))
    for module in (table, publishing):
        monkeypatch.setattr(module, "PUBLISHED", copied)
    return table.published()


def test_publishing_replaces_its_own_rows_and_keeps_the_others(stated, tmp_path):
    publishing.publish({"unet": stated["unet"] | {"title": "Anew"}})
    assert table.published() == stated | {"unet": stated["unet"] | {"title": "Anew"}}
    assert "### Anew" in publishing.PAGE.read_text()
    assert (tmp_path / "benchmark.png").exists()


def test_publishing_keeps_the_other_budgets_of_the_same_original_only(stated, monkeypatch):
    monkeypatch.setattr(publishing, "draw", lambda *_: None)
    usual = stated["unet"]["methods"]
    milder = [usual[0] | {"percent": 50, "machine": ["another"]}]
    publishing.publish({"unet": stated["unet"] | {"methods": milder}})
    assert table.published()["unet"]["methods"] == milder + usual
    assert f"At 50% on another. At 25% on {usual[0]['machine'][0]}." in publishing.PAGE.read_text()
    publishing.publish({"unet": stated["unet"] | {"methods": usual[:1]}})
    assert table.published()["unet"]["methods"] == milder + usual[:1]
    publishing.publish(
        {"unet": stated["unet"] | {"methods": milder, "original": stated["resnet18"]["original"]}}
    )
    assert table.published()["unet"]["methods"] == milder


def test_a_part_is_shown_by_its_gain_and_the_error_of_that(stated):
    def scored(method, scores):
        own = {"method": method, "scores": {"validation": table._spread(scores)}}
        return stated["unet"]["methods"][0] | own

    methods = [scored("no-refit", [70, 73, 76]), scored("ours", [74, 76]), scored("one", [75.5])]
    methods += [scored("ours, seed=1", [60]), scored("one, seed=1", [62])]
    page = table.as_markdown(stated["unet"] | {"original": methods[0], "methods": methods})
    assert "| no-refit | 25% | 73.00 ± 3.00 | -2.00 ± 2.00 |" in page
    assert "| ours | 25% | 75.00 ± 1.41 |  |" in page
    assert "| one, seed=1 | 25% | 62.00 | +2.00 |" in page
    assert "| one | 25% | 75.50 | +0.50 |" in page
    assert "original" not in page
