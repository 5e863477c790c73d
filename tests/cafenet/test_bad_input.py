import numpy as np
import pytest
import torch
from torch import nn

import cafenet
from cafenet.methods.request import Request
from cafenet.recipes.reading import BUNDLED, flatten, read_recipe, validate
from cafenet.runs.widths_file import read_widths
from tests.support import TINY, chain, write_stripes

MODELS = """
from torch import nn

def rigid():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 3))

def for_larger_images():
    return nn.Sequential(nn.Conv2d(3, 8, 11), nn.Flatten(), nn.Linear(8, 3))

def no_classifier():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten())
"""


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--model=resnet02", "Did you mean 'resnet20'"),
        ("--model=resnet50", "Did you mean 'torchvision:resnet50'"),
        ("--model=torchvision:resnet81", "Did you mean 'resnet18'"),
        ("--model=absent.py:build", "absent.py does not exist"),
        ("--model=models.py:rigd", "Did you mean 'rigid'"),
        ("--model=models.py:rigid", "nothing to search"),
        ("--model=models.py:for_larger_images", "does not fit images of shape (3, 8, 8)"),
        ("--model=models.py:no_classifier", "does not fit the data's 3 classes"),
        ("--weights=absent.pt", "absent.pt does not exist"),
        ("--weights=pickled.pt", "state_dict()"),
        ("--weights=other.pt", "do not fit"),
        ("--weights=pretrained", "no pretrained weights"),
        ("--data=cifar-10", "Did you mean 'cifar10'"),
        ("--data=~nobody_here", "~nobody_here"),
        ("--weights=~nobody_here", "~nobody_here"),
        ("--data=", "data should have at least 1 character"),
        ("--data=truncated.npz", "truncated.npz is truncated"),
        ("--budget=0.01%", "below the narrowest"),
        ("--budget=300%", "above the widest"),
        ("--budget=50", "ambiguous"),
        ("--set=retrain.epoch=3", "Did you mean 'retrain.epochs'"),
        ("--set=retrain.epochs=many", "retrain.epochs should be a valid integer"),
        ("--set=retrain.lr=-1", "retrain.lr should be greater than 0"),
        ("--set=retrain.lr=nan", "retrain.lr should be a finite number"),
        ("--set=retrain.epochs", "KEY=VALUE"),
        ("--set=space.offset=40", "less than or equal to 6"),
        ("--set=search.population=1000000000", "less than or equal to 10000"),
        ("--set=images.size=100000", "less than or equal to 4096"),
        ("--set=space.freeze=featurs.0", "Did you mean 'features.0'"),
        ("--set=search.bins=even", "'sensitive' or 'equal'"),
        ("--set=device=abacus", "'abacus' is not available"),
        ("--out=models.py/run", "Cannot write a run"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(cli, stripes, tmp_path, option, cause):
    (tmp_path / "models.py").write_text(MODELS)
    torch.save(chain(3, 8), "pickled.pt")
    torch.save(chain(3, 8).state_dict(), "other.pt")
    (tmp_path / "truncated.npz").write_bytes(write_stripes(tmp_path / "a.npz").read_bytes()[:999])
    assert cli("run", TINY, "--data", stripes, option).refuses(cause)
    assert not (tmp_path / "runs").exists()


def test_an_unknown_or_broken_recipe_is_named(cli, tmp_path):
    assert cli("run", "cifar10-quik").refuses("Did you mean 'cifar10-quick'")
    (tmp_path / "mine.toml").write_text('data = "C:\\Users\\me"')
    assert cli("run", "mine.toml").refuses("mine.toml", "line 1", "single quotes")
    (tmp_path / "mine.toml").write_text("")
    assert cli("run", "mine.toml").refuses("mine.toml is empty")


@pytest.mark.parametrize("command", ["search", "retrain", "evaluate", "export", "report"])
def test_a_folder_that_is_no_run_is_named(cli, command):
    assert cli(command, "nowhere").refuses("nowhere", "does not exist")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": 8, "a": 16}', "'a' twice"),
        ("[8, 16]", "must map"),
        ('{"a": 8}', "'a' is no width group"),
        ("{", "line 1"),
    ],
)
def test_a_faulty_widths_file_is_named(cli, run_copy, tmp_path, text, cause):
    (tmp_path / "mine.json").write_text(text)
    assert cli("retrain", run_copy, "--widths", "mine.json").refuses("mine.json", cause)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_as_clean_ones(tmp_path, encoding):
    path = tmp_path / "saved"
    path.write_text(f"# café\n{TINY.read_text()}", encoding=encoding, newline="\r\n")
    assert read_recipe(path) == read_recipe(TINY)
    path.write_text('{\n  "café": 8\n}\n', encoding=encoding, newline="\r\n")
    assert read_widths(path, {"café": 16, "tea": 16}) == {"café": 8, "tea": 16}


@pytest.mark.parametrize("name", BUNDLED)
def test_bundled_recipes_are_valid(name):
    assert name.startswith(validate(read_recipe(name)).data)


def test_numpy_numbers_are_numbers():
    recipe = validate(flatten({"seed": np.int64(3), "images": {"mean": np.full(3, 0.5)}}))
    assert (recipe.seed, recipe.images.mean) == (3, [0.5] * 3)


def test_adamw_gets_a_rate_of_its_own_unless_one_is_given():
    given = {"retrain.optimizer": "adamw", "trial.optimizer": "adamw", "trial.lr": 0.01}
    recipe = Request(given).recipe()
    assert (recipe.supernet.lr, recipe.retrain.lr, recipe.trial.lr) == (0.1, 0.001, 0.01)


def test_torchvision_does_not_ignore_the_input_channels():
    with pytest.raises(cafenet.InputError, match="3 input channels"):
        cafenet.create_model("torchvision:resnet18", in_channels=1)


def test_a_rule_is_for_a_class():
    with pytest.raises(TypeError, match="class ReLU"):
        cafenet.register_rule(nn.ReLU())


@pytest.mark.parametrize(
    ("text", "cause"),
    [("#" * 5_000_000, "limit of 4 MB"), ("a = " + "[" * 9999, "not valid")],
    ids=["long", "deep"],
)
def test_a_recipe_that_no_person_wrote_is_refused(cli, tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text)
    assert cli("run", "mine.toml").refuses("mine.toml", cause)
