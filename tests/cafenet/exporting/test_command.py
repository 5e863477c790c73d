import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import cafenet
from tests.support import ROOT, file_contents, read_json, stripe_images

WITHOUT_CAFENET = """
import sys
sys.modules.update(cafenet=None, supernet=None, flops=None, search=None)
import numpy, onnxruntime, torch
images = numpy.load("images.npy")
numpy.save("onnx", onnxruntime.InferenceSession("net.onnx").run(None, {"input": images})[0])
numpy.save("pt2", torch.export.load("net.pt2").module()(torch.tensor(images)).detach())
"""


def test_exports_keep_the_accuracy_and_load_without_cafenet(cli, finished, stripes):
    accuracy = read_json(finished / "result.json")["searched"]["test_accuracy"]
    assert f"{accuracy:.2f}% on 30 images" in cli("evaluate", finished).out
    for kind in ("onnx", "pt2", "safetensors"):
        assert cli("export", finished, "--format", kind, "--out", f"net.{kind}").status == 0
        assert f"{accuracy:.2f}%" in cli("evaluate", f"net.{kind}", "--data", stripes).out

    images = torch.randn(7, 3, 8, 8)
    expected = cafenet.load(finished)(images).detach()
    assert torch.equal(cafenet.load("net.safetensors")(images), expected)
    np.save("images.npy", images)
    subprocess.run([sys.executable, "-c", WITHOUT_CAFENET], check=True)
    for kind in ("onnx", "pt2"):
        np.testing.assert_allclose(np.load(f"{kind}.npy"), expected, rtol=1e-3, atol=1e-4)


def test_an_export_that_differs_is_not_written(cli, finished, monkeypatch, tmp_path):
    def zeros(path, model):
        return (lambda images: torch.zeros(len(images), 3)), {}

    monkeypatch.setattr("cafenet.exporting.export.open_export", zeros)
    assert cli("export", finished, "--out", "net.safetensors").refuses("differ from PyTorch")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "cause"), [("--format=onxx", "'onnx'"), ("--network=unifrom", "'uniform'")]
)
def test_a_mistyped_export_gets_the_nearest_name(cli, finished, options, cause):
    assert cli("export", finished, options).refuses(cause)


def test_images_take_a_metric_of_the_whole_set(finished):
    assert cafenet.evaluate(finished, metric=lambda _, labels: labels.bincount().prod()) == 10**3


def test_other_data_keeps_the_networks_labels(cli, finished):
    pixels, labels = stripe_images(30, seed=1)
    accuracies = []
    for label in range(3):
        np.savez("one.npz", x=pixels[labels == label], y=labels[labels == label])
        line = cli("evaluate", finished, "--data", "one.npz").out
        assert "on 10 images" in line
        accuracies.append(float(line.split()[1].rstrip("%")))
    whole = read_json(finished / "result.json")["searched"]["test_accuracy"]
    assert np.mean(accuracies) == pytest.approx(whole, abs=0.01)


def test_no_command_replaces_a_file_that_it_did_not_write(cli, finished, stripes):
    shutil.copytree(ROOT / "tests" / "format_1" / "latency-run", "a")
    cafenet.export(finished, "w.safetensors")
    assert cli("report", finished, "--out=page.html").status == 0
    before = file_contents(".")
    assert cli("report", finished, "--out=page.html").status == 0
    assert cli("report", finished, "--out=a/run.json").refuses("no report")
    assert cli("profile", finished, "--out=page.html").refuses("no latency profile")
    assert cli("profile", finished, "--out=a/latency.json").refuses("its run depends on")
    shrink = ["shrink", "--model=vgg11", "--weights=w.safetensors", f"--data={stripes}", "--out=b"]
    assert cli(*shrink, "--export=w.safetensors").refuses("original's weights")
    assert cli(*shrink, "--export=b/networks/searched.safetensors").refuses("of the run")
    assert file_contents(".") == before
