import json
import shutil
import time
from pathlib import Path

import pytest
import timm
import torch
from safetensors import safe_open

import cafenet
from cafenet.engine.hardware import Hardware, Runtime
from cafenet.methods.sources import load_sources, trained_model_request
from tests.support import ROOT, TINY, chain, mlp, read_json, write_stripe_folder

ONCE = ("search.stages", "search.generations", "supernet.epochs", "retrain.epochs")
QUICKLY = ("--epochs=0", "--set=shrink.stages=1", "--set=shrink.refit_passes=1")
OWN = """
from tests.support import blobs, mlp
def build(): return mlp(8, 32, 3)
def loaders(): return {"train": blobs(), "val": blobs(seed=1), "test": blobs(seed=2)}
def mistyped(): return {"train": blobs(), "valid": blobs()}
def single(): return blobs()
def misshapen(): return blobs(), blobs(), [(x[:, :5], y) for x, y in blobs()]
def once(): return loaders() | {"test": iter(blobs()), "metric": lambda outputs, labels: 1e-6}
"""


@pytest.fixture
def own():
    Path("own.py").write_text(OWN)
    torch.save(mlp(8, 32, 3).state_dict(), "weights.pt")
    return "--model=own.py:build", "--weights=weights.pt"


def test_a_finished_run_brings_its_weights_and_its_data(cli, finished):
    command = ("shrink", "--model", finished, "--budget=70%", "--out=a", *QUICKLY)
    outcome = cli(*command, "--export=a.safetensors")
    assert outcome.status == 0
    result, before = read_json("a/result.json"), read_json(finished / "result.json")["searched"]
    assert result["base"]["flops"] == before["flops"]
    assert result["base"]["test_accuracy"] == pytest.approx(before["test_accuracy"], abs=1e-3)
    assert cafenet.evaluate("a") == pytest.approx(result["searched"]["test_accuracy"], abs=1e-3)
    assert "Preset convnet: convolutions carry" in outcome.err
    with safe_open("a.safetensors", "pt") as file:
        assert json.dumps(read_json(finished / "result.json")["input"]["mean"]) in "".join(
            file.metadata().values()
        )


def sources_of(given):
    return load_sources(trained_model_request(given), Runtime(Hardware.choose("cpu")), None)


def test_max_drop_is_judged_on_images_that_neither_train_nor_test(finished):
    data = sources_of({"model": finished, "shrink.max_drop": 1}).own
    assert data.val.split.examples is data.test.split.examples is not data.train.split.examples
    assert sorted([*data.val.split.indices, *data.test.split.indices]) == list(range(30))


def test_another_seed_does_not_train_on_the_test_images_of_a_finished_run():
    write_stripe_folder(Path("pictures"))
    run = shutil.copytree(ROOT / "tests" / "format_1" / "latency-run", "old")
    sources = sources_of({"model": run, "data": "pictures", "seed": 5})
    known = read_json(ROOT / "tests" / "format_1" / "known.json")
    assert sources.own.val.split.indices.tolist() == known["test images"]
    assert sources.card["data"].seed == 0
    assert sources.settings["seed"] == sources.own.train.seed == 5


def test_a_file_gives_the_loaders_and_no_folder_starts_it(cli, own):
    assert (
        cli("shrink", *own, "--data=own.py:loaders", "--budget=50%", "--out=a", *QUICKLY).status
        == 0
    )
    small = read_json("a/result.json")["searched"]
    assert small["test_accuracy"] != small["val_metric"]
    outcome = cli("evaluate", "a", own[0], "--data=own.py:loaders")
    assert f"{small['test_accuracy']:.2f}%" in outcome.out
    assert cli("evaluate", "a", own[0]).refuses("--data")
    assert cli("shrink", "--model=a", "--budget=50%").refuses("--weights a")


def test_the_test_set_is_tried_first_and_may_be_a_generator(cli, own):
    command = ("shrink", *own, "--budget=50%", "--out=a")
    assert cli(*command, "--data=own.py:misshapen", "--out=b").refuses("`test`")
    assert cli(*command, "--data=own.py:once", *QUICKLY).status == 0
    assert read_json("a/result.json")["searched"]["test_metric"] == 1e-6


def test_mistakes_are_refused_by_their_cause(cli, own, finished):
    loaders = (*own, "--budget=50%", "--data=own.py:loaders")
    for cause, options in {
        "is untrained": ("--model=resnet20", "--data=digits", "--budget=50%"),
        "would go unused": ("--model", finished, own[1], "--budget=50%"),
        "Give a budget": (*own, "--data=own.py:loaders"),
        "'valid'": (*loaders, "--data=own.py:mistyped"),
        "must return (train, val)": (*loaders, "--data=own.py:single"),
        "images.size would go unused": (*loaders, "--set=images.size=8"),
        "Unknown format": (*loaders, "--export=small.tflite"),
        "Cannot write": (*loaders, f"--export={__file__}/small.pt2"),
        "time_limit": (*loaders, "--time-limit=soon"),
        "dimensions": (*loaders, "--dimensions=width,height"),
    }.items():
        assert cli("shrink", *options).refuses(cause)
    assert not Path("runs").exists()


def test_a_hub_model_gets_its_own_size_and_interpolation(monkeypatch):
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: chain(3, 2))
    torch.save(chain(3, 2).state_dict(), "weights.pt")
    given = {"model": "timm:resnet18.a1_in1k", "weights": "weights.pt", "budget": "50%"}
    given["data"] = str(write_stripe_folder(Path("pictures")))
    for settings, side in (({}, 224), ({"images.size": 12}, 12)):
        card = sources_of(given | settings).card
        assert card["input"].shape == [3, side, side]
        assert card["data"].interpolation == "bicubic"


def test_own_weights_get_a_warning_unless_their_normalisation_is_given(stripes, recwarn):
    torch.save(cafenet.create_model("vgg11@0.0625", 3).state_dict(), "weights.pt")
    given = {
        "model": "vgg11@0.0625",
        "weights": "weights.pt",
        "budget": "50%",
        "data": str(stripes),
    }
    stated = {"images.mean": [0.5] * 3, "images.std": [0.25] * 3}
    assert sources_of(given | stated).card["input"].std == [0.25] * 3
    assert not recwarn
    with pytest.warns(UserWarning, match="set images.mean"):
        sources_of(given)


@pytest.fixture
def of_other_classes(stripes):
    torch.save(cafenet.create_model("vgg11@0.0625", 2).state_dict(), "weights.pt")
    model = ("--model=vgg11@0.0625", "--weights=weights.pt")
    return "shrink", *model, "--data", stripes, "--budget=50%", "--out=a", *QUICKLY


def test_a_run_keeps_its_new_classifier_and_how_it_read_its_images(
    cli, of_other_classes, monkeypatch
):
    at_first = ("--seed=3", "--set=shrink.batch_size=12", "--set=images.mean=[0.1, 0.2, 0.3]")
    assert cli(*of_other_classes, *at_first).status == 0
    monkeypatch.delattr("cafenet.methods.sources.fit_on_features")
    assert "is finished" in cli(*of_other_classes).err
    assert cli(*of_other_classes, "--set=shrink.batch_size=16").refuses("there: 12; here: 16")


def test_the_fit_of_a_new_classifier_counts_towards_the_time_limit(
    cli, of_other_classes, monkeypatch
):
    fits, real = [], time.perf_counter
    monkeypatch.setattr("time.perf_counter", lambda: real() + 3600 * len(fits))
    fit = "cafenet.methods.sources.fit_on_features"
    monkeypatch.setattr(fit, lambda *_: fits.append(True))
    assert cli(*of_other_classes, "--time-limit=50m").refuses("too short")


def test_run_skips_the_baseline_and_measures_an_original_that_came_trained(cli, finished, stripes):
    model, brief = cafenet.load(finished), dict.fromkeys(ONCE, 1)
    result = cafenet.run(
        TINY,
        model=model,
        weights="pretrained",
        data=stripes,
        baseline=False,
        settings=brief,
        out="a",
    )
    trained = read_json(finished / "result.json")["searched"]
    assert result["base"]["test_accuracy"] == trained["test_accuracy"]
    assert result["uniform"] is None
    assert len(list(Path("a/checkpoints").glob("retrain-*"))) == 1
    assert "the original" in Path("a/report.html").read_text()
    assert cli("export", "a", "--network=uniform").refuses("without a baseline")


def test_a_run_at_a_lower_resolution_is_stated_evaluated_and_reused_at_it(cli):
    data = ("--data", write_stripe_folder(Path("pictures")), "--set=images.size=16")
    brief = [f"--set={key}=1" for key in ONCE]
    options = ("--dimensions=resolution", "--budget=30%", "--no-baseline", "--out=a")
    outcome = cli("run", TINY, *data, *brief, *options)
    side = read_json("a/widths.json")["resolution"]
    assert f"images of {side}x{side} pixels, in place of 16x16" in outcome.out

    assert f"{side} of 16" in Path("a/report.html").read_text()
    accuracy = read_json("a/result.json")["searched"]["test_accuracy"]
    assert cafenet.evaluate("a") == pytest.approx(accuracy, abs=1e-3)
    assert cafenet.export("a", "a.safetensors").inputs == {"input": ["batch", 3, side, side]}
    shown = cli("inspect", "--model=a", "--dimensions=depth").out
    assert f"on input 3x{side}x{side}" in shown
    assert "Blocks that can be dropped: 0" in shown
