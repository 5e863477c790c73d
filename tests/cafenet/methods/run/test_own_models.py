import copy
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import cafenet
from cafenet.zoo.resetting import reset_parameters
from cafenet.zoo.weights import load_weights
from tests.support import TINY, Wired, chain, conv, file_contents, read_json, stripe_images

ONE_STAGE = {"search.stages": 1, "search.generations": 1, "retrain.epochs": 1}
MODEL_FILE = """
from pathlib import Path
from torch import nn

Path(__file__).with_name("imported").touch()

def build():
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(256, 1000))
"""


def test_a_module_is_left_unchanged_and_its_class_comes_back(stripes):
    model = Wired(lambda m, x: x + m.a(x), a=conv(16, 16))
    before = copy.deepcopy(model.state_dict())
    result = cafenet.run(TINY, model=model, data=stripes, out="a", settings=ONE_STAGE, quiet=True)
    with pytest.raises(cafenet.InputError, match="model="):
        cafenet.load("a")
    small = cafenet.load("a", model=model)
    assert type(small) is Wired
    assert small.first[0].out_channels == result["searched"]["widths"]["first.0"]
    assert small(torch.zeros(1, 3, 8, 8)).shape == (1, 3)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    model.first[2] = nn.Tanh()
    with pytest.raises(cafenet.InputError, match=r"first\.2 is SiLU.* Tanh"):
        cafenet.load("a", model=model)
    model.first[0].stride = (2, 2)
    with pytest.raises(cafenet.InputError, match=r"first\.0 .*stride=\(2, 2\)"):
        cafenet.load("a", model=model)


def test_a_loss_without_a_gradient_is_refused(stripes):
    with pytest.raises(cafenet.InputError, match="must be a scalar tensor"):
        cafenet.run(TINY, data=stripes, loss=lambda *both: F.cross_entropy(*both).item())


def test_a_file_that_only_the_run_names_is_never_executed(cli, stripes, tmp_path):
    (tmp_path / "mine.py").write_text(MODEL_FILE)
    model = ("--model", "mine.py:build")
    assert cli("run", TINY, *model, "--data", stripes, "--out", "a").status == 0
    (tmp_path / "imported").unlink()
    for command in ("search", "retrain", "evaluate", "export", "inspect"):
        assert cli(command, "a").refuses("--model")
    assert cli("report", "a").status == 0
    assert not (tmp_path / "imported").exists()
    for command in ("search", "retrain", "evaluate", "inspect"):
        assert cli(command, "a", *model).status == 0


def test_own_loss_and_metric_on_outputs_that_are_no_classes():
    inputs = torch.randn(80, 6)
    targets = inputs[:, :2] * 2
    data = TensorDataset(inputs[:64], targets[:64]), TensorDataset(inputs[64:], targets[64:])
    result = cafenet.run(
        TINY,
        model=lambda: nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 2)),
        data=data,
        out="a",
        loss=F.mse_loss,
        metric=lambda outputs, labels: -F.l1_loss(outputs, labels),
        settings={"retrain.epochs": 8, "retrain.lr": 0.03},
        quiet=True,
    )
    assert result["searched"]["test_loss"] < targets.var() / 4
    assert -1 < result["searched"]["test_metric"] < 0


def test_fine_tuning_starts_from_the_given_weights(stripes, tmp_path):
    trained = chain(3, 16, 16)
    torch.save(trained.state_dict(), "trained.pt")
    settings = ONE_STAGE | {"supernet.lr": 1e-9, "retrain.lr": 1e-9, "retrain.distill": 0.5}
    options = {"model": lambda: chain(3, 16, 16), "weights": "trained.pt", "settings": settings}
    cafenet.run(TINY, data=stripes, out="a", quiet=True, **options)
    for role in ("searched", "uniform"):
        kernels = cafenet.load("a", model=trained, network=role)[0][0].weight
        distances = torch.cdist(
            kernels.flatten(1).double(), trained[0][0].weight.flatten(1).double()
        )
        assert distances.min(dim=1).values.max() < 1e-5


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": state, "epoch": 3},
        lambda state: {f"module.{name}": tensor for name, tensor in state.items()},
        lambda state: {f"model._orig_mod.module.{name}": each for name, each in state.items()},
        lambda state: {name.replace(".", "._orig_mod.", 1): each for name, each in state.items()},
    ],
)
def test_weights_load_as_people_save_them_but_for_another_classifier(wrap):
    original, model = (cafenet.create_model("resnet20", classes) for classes in (100, 10))
    torch.save(wrap(original.state_dict()), "weights.pt")
    assert not load_weights(model, "resnet20", "weights.pt", "classifier")
    assert torch.equal(model.features[0].weight, original.features[0].weight)


def test_a_frozen_parameter_survives_the_reset():
    model = chain(3, 8)
    blur = model[0][0].weight.requires_grad_(False).fill_(1 / 27)
    assert reset_parameters(model) == []
    assert (blur == 1 / 27).all()


def test_both_heads_of_a_distilled_model_may_be_for_other_classes():
    original, model = (
        cafenet.create_model("timm:deit_tiny_distilled_patch16_224", n) for n in (7, 3)
    )
    torch.save(original.state_dict(), "weights.pt")
    assert not load_weights(model, "deit", "weights.pt", "head_dist")
    assert torch.equal(model.cls_token, original.cls_token)


def test_sluggish_statistics_are_measured_and_a_metric_gets_fp32(stripes):
    def metric(outputs, labels):
        return (outputs.numpy().argmax(1) == labels.numpy()).mean()

    model = chain(3, 16)
    model[0][1].momentum = 1e-6
    settings = ONE_STAGE | {"precision": "bf16"}
    result = cafenet.run(
        TINY, model=model, data=stripes, out="a", settings=settings, metric=metric, quiet=True
    )
    first, norm, _ = cafenet.load("a", model=model)[0]
    inputs = (stripe_images(96)[0] / 255 - result["input"]["mean"]) / result["input"]["std"]
    features = first(torch.tensor(inputs).float().permute(0, 3, 1, 2))
    torch.testing.assert_close(norm.running_var, features.var((0, 2, 3)), rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: nn.Sequential(conv(3, 8), nn.Flatten(), nn.LazyLinear(3)), "lazy layers"),
        (
            lambda: Wired(lambda m, x: checkpoint(m.a, x, use_reentrant=False), a=conv(16, 16)),
            "checkpointing",
        ),
    ],
)
def test_a_model_that_cannot_be_trained_narrow_is_refused(stripes, build, cause):
    with pytest.raises(cafenet.InputError, match=cause):
        cafenet.run(TINY, model=build, data=stripes, quiet=True)


def test_a_parameter_that_no_reset_reaches_is_named():
    assert reset_parameters(Wired(None, gain=nn.Parameter(torch.ones(3)))) == ["gain"]


def test_edited_widths_are_retrained_beside_the_first_result(cli, run_copy, tmp_path):
    first, networks = read_json(run_copy / "result.json"), file_contents(run_copy / "networks")
    name, width = next(iter(first["searched"]["widths"].items()))
    edited = shutil.copy(run_copy / "widths.json", tmp_path / "edited.json")
    changed = 1 if width > 1 else 2
    text = edited.read_text().replace(f'"{name}": {width}', f'"{name}": {changed}')
    edited.write_text(text, encoding="utf-8-sig", newline="\r\n")

    assert cli("retrain", run_copy, "--widths", edited).status == 0
    result = read_json(run_copy / "result.json")
    (label,) = result["others"]
    assert cafenet.load(run_copy, network=label).get_submodule(name).out_channels == changed
    assert result["searched"] == first["searched"]
    assert networks.items() <= file_contents(run_copy / "networks").items()
