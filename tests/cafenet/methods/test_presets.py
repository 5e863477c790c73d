import copy
from functools import partial
from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torchvision.ops import FrozenBatchNorm2d

from cafenet.errors import InputError
from cafenet.methods.presets import read_preset, saliency_weights
from cafenet.recipes.schema import ShrinkSettings
from supernet.pruning.saliency import UNMEASURED
from tests.support import blobs, mlp, read_json, shrink

_, *PRESETS = get_args(ShrinkSettings.model_fields["preset"].annotation)


class Residual(nn.Sequential):
    def forward(self, inputs):
        return inputs + super().forward(inputs)


def residual_mlp():
    blocks = [Residual(nn.LayerNorm(64), *mlp(64, 64, 64)) for _ in range(2)]
    return nn.Sequential(nn.Linear(8, 64), *blocks, nn.Linear(64, 3)).eval()


def cnn(norm):
    layers = [nn.Conv2d(3, 16, 3), norm(16), nn.ReLU(), nn.Conv2d(16, 16, 3), norm(16), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)).eval()


def images():
    return [(torch.randn(8, 3, 6, 6), torch.arange(8) % 3)]


def outcome(folder, model, train, **options):
    """The stored settings, and each optimizer's rate in the only step."""
    rates = {}

    def note(optimizer, *_):
        rates[type(optimizer).__name__] = float(optimizer.param_groups[0]["lr"])

    with register_optimizer_step_pre_hook(note):
        shrink(model, train, out=folder, **options)
    return read_json(f"{folder}/run.json")["recipe"]["shrink"], rates


def identity_convolution():
    layer = nn.Conv1d(8, 8, 1, bias=False)
    nn.init.dirac_(layer.weight)
    return nn.Sequential(nn.Unflatten(1, (8, 1)), layer, nn.Flatten())


@pytest.mark.parametrize(
    ("build", "batches", "identities"),
    [
        (
            residual_mlp,
            lambda: blobs(32),
            lambda: [nn.BatchNorm1d(8, eps=1e-12), identity_convolution(), nn.Dropout()],
        ),
        (
            lambda: cnn(lambda width: nn.GroupNorm(2, width)),
            images,
            lambda: [nn.BatchNorm2d(3, eps=1e-12), FrozenBatchNorm2d(3, eps=0)],
        ),
    ],
    ids=["residual MLP", "CNN with group norm"],
)
def test_a_layer_that_changes_no_output_changes_no_setting(build, batches, identities):
    model, train = build(), batches()
    plain = outcome("plain", model, train)
    for number, identity in enumerate(identities()):
        longer = nn.Sequential(identity, *copy.deepcopy(model)).eval()
        torch.testing.assert_close(longer(train[0][0]), model(train[0][0]))
        assert outcome(f"longer-{number}", longer, train) == plain


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, FrozenBatchNorm2d, nn.Identity])
def test_a_cnn_is_a_convnet_whatever_its_norms(norm):
    assert outcome("run", cnn(norm), images(), epochs=0)[0]["preset"] == "convnet"


@pytest.mark.parametrize(("classes", "preset"), [(20, "language-model"), (5, "transformer")])
def test_a_language_model_predicts_its_own_vocabulary_and_a_tagger_does_not(classes, preset):
    model = nn.Sequential(nn.Embedding(20, 16), *mlp(16, 64, classes))
    train = [(torch.randint(20, (8, 6)), torch.randint(classes, (8, 6)))]

    def loss(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    assert outcome("run", model, train, loss=loss, epochs=0)[0]["preset"] == preset


@pytest.mark.parametrize("preset", ["convnet", "transformer"])
def test_a_given_key_changes_that_key_alone(preset):
    model, train = residual_mlp(), blobs(32)

    def stored(folder, given, **options):
        return outcome(folder, model, train, settings={"shrink.preset": preset} | given, **options)[
            0
        ]

    usual = stored("usual", {})
    assert usual["preset"] == preset
    assert stored("optimizer", {}, optimizer=torch.optim.AdamW) == usual
    for key, value in {"lr": 1e-3, "distill": 0.0, "block_weight": 7.0}.items():
        assert stored(key, {f"shrink.{key}": value}) == usual | {key: value}


def test_a_rule_follows_the_cut_and_a_number_does_not():
    model, train = cnn(nn.BatchNorm2d), images()
    settings = {"shrink.lr": 0.01, "shrink.kernel_lr": "0.09 * cut"}
    deep, mild = (
        outcome(budget[:2], model, train, budget=budget, settings=settings)[1]
        for budget in ("25%", "50%")
    )
    assert deep == pytest.approx({"AdamW": 0.01, "Muon": 0.09}, rel=1e-3)
    assert mild == pytest.approx({"AdamW": 0.01, "Muon": 0.04}, rel=1e-3)


def test_a_rate_is_divided_by_the_median_fan_in():
    settings = {"shrink.lr": "0.02/fan_in"}
    rates = outcome("run", mlp(8, 40, 100, 3), blobs(32), settings=settings)[1]
    assert rates == pytest.approx({"AdamW": 0.02 / 40})


@pytest.mark.parametrize("rate", ["fast", "0 * cut", "-1 / fan_in", "0.1 * fan_in"])
def test_an_unknown_rule_is_refused(rate):
    with pytest.raises(InputError, match=r"shrink\.lr should be a number, or a rule"):
        shrink(mlp(8, 32, 3), blobs(32), settings={"shrink.lr": rate})


@pytest.mark.parametrize("name", PRESETS)
def test_without_training_a_preset_puts_more_into_the_cut(name):
    trained, untrained = (
        ShrinkSettings(
            epochs=epochs,
            **{
                key.removeprefix("shrink."): each for key, each in read_preset(name, epochs).items()
            },
        )
        for epochs in (1, 0)
    )
    assert untrained.calibration_examples > trained.calibration_examples
    assert untrained.refit_passes > trained.refit_passes


def test_after_a_mild_cut_with_training_blocks_count_more_and_unmeasured_channels_less():
    settings = ShrinkSettings(depth_weight=0.1, unmeasured_discount=0.5)
    assert saliency_weights(settings, 0.6) == {"depth": 1, UNMEASURED: 0.5}
    assert saliency_weights(settings, 0.01) == pytest.approx(
        {"depth": 0.1, UNMEASURED: 1}, abs=1e-3
    )
    untrained = settings.model_copy(update={"epochs": 0})
    assert saliency_weights(untrained, 0.6) == {"depth": 0.1, UNMEASURED: 1}


def test_an_optimizer_with_another_flag_does_not_continue_a_run():
    model, sgd = mlp(8, 32, 3), partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    shrink(model, blobs(32), optimizer=sgd, out="run")
    with pytest.raises(InputError, match="nesterov"):
        shrink(model, blobs(32), optimizer=partial(sgd, nesterov=True), out="run")
