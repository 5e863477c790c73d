import copy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

tp = pytest.importorskip("torch_pruning")

from cafenet.errors import InputError  # noqa: E402
from cafenet.recipes.reading import validate  # noqa: E402
from examples.plain_training import fit  # noqa: E402
from experiments.benchmark import table, tuning  # noqa: E402
from experiments.benchmark.comparison import Comparison  # noqa: E402
from experiments.benchmark.fastnas import FastNas  # noqa: E402
from experiments.benchmark.peer import prune_and_train  # noqa: E402
from experiments.benchmark.peer_pruning import Pruner  # noqa: E402
from experiments.benchmark.peer_settings import FASTNAS, PeerSettings  # noqa: E402
from experiments.benchmark.peer_teacher import PeerTeacher  # noqa: E402
from experiments.benchmark.rows import ROWS  # noqa: E402
from experiments.benchmark.running import UNIFORM  # noqa: E402
from experiments.benchmark.training import Training  # noqa: E402
from experiments.benchmark.workload import Workload  # noqa: E402
from tests.supernet.test_transformers import PADDED, build  # noqa: E402
from tests.support import ROOT  # noqa: E402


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
    comparison, made = Comparison(workload, replace(ROWS["unet"], percent=30), tmp_path), []
    settings = PeerSettings(1e-3, schedule="gradual", round_to=1, distill=True)

    def make():
        made.append(prune_and_train(workload, comparison.budget, 12, 0, settings))
        return made[-1]

    entry = partial(comparison.entry, "validation", "peer", 0, make=make)
    first = entry({"lr": 1})
    assert entry({"lr": 1}) == first
    assert len(made) == 1
    assert 0.29 < flops_of(made[0]) / flops_of(workload.original) <= 0.3
    assert first["seconds"] == 12
    assert entry({"lr": 2}, make=lambda: workload.original)["flops"] > first["flops"]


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
    monkeypatch.setattr(tuning, "TUNED", tmp_path / "tuned.json")
    tuning.TUNED.write_text("{}")
    comparison = Comparison(planted, ROWS["distilgpt2"], tmp_path)
    vars(comparison)["seconds"] = 1
    tuning.tune(comparison, ["lr", "ranking"])
    assert PeerSettings(**tuning.tuned(comparison)["settings"]) == PeerSettings(
        4e-3, ranking="local"
    )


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


def test_uniform_widths_have_valid_settings():
    assert validate(UNIFORM, "shrink").shrink.allocation == "uniform"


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


def test_the_peer_leaves_a_group_norm_whole_groups(workload):
    layers = [nn.Conv2d(3, 32, 3), nn.GroupNorm(4, 32), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    workload = replace(workload, original=nn.Sequential(*layers, nn.Linear(32, 3)))
    settings = PeerSettings(1e-3, "magnitude", "local", schedule="one shot", round_to=1)
    pruned = prune_and_train(workload, flops_of(workload.original) * 19 // 32, 0, 0, settings)
    assert pruned[1].num_channels == 16


def test_the_manual_has_the_tables_of_the_stored_figures():
    readme, page = ((ROOT / name).read_text() for name in ("README.md", "docs/benchmark.md"))
    sections = table.sections(table.published())
    assert sections["before and after"] in readme
    assert sections["peers"] in readme
    assert sections["all figures"] in page


@pytest.mark.parametrize("commits", [["a", "b"], ["a-dirty"]])
def test_only_figures_of_one_commit_are_published(commits):
    with pytest.raises(InputError, match="not of one commit"):
        table.publish({"unet": {"ours": {"commit": commits}}})


@pytest.mark.parametrize("sign", [1, -1])
def test_the_time_to_a_score_lies_between_the_two_that_were_measured(sign):
    def time_to(score):
        scores = {"half-time": 70, "ours": 80, "peer": score}
        figures = {name: {"score": [sign * each]} for name, each in scores.items()}
        return table.time_to_reach(figures, "peer", sign)

    assert [time_to(each) for each in (69, 75, 80, 81)] == ["≤ 0.5", "0.71", "1.00", "> 1"]


def test_a_partial_run_does_not_replace_a_models_published_figures():
    with pytest.raises(InputError, match=r"unet lacks .*uniform"):
        table.publish({"unet": {"ours": {"commit": ["a"]}}})
