"""Run by `test_second_device.py` in a process of its own. pytest does not collect it otherwise."""

import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import recall_score
from torch import nn

import cafenet
from cafenet.runs.folder import METRICS, RunFolder
from cafenet.seeding import same_streams, seeded
from experiments.accelerator.workloads import RowReader, convolutional, splits, trained
from tests.second_device import NAME
from tests.support import TINY, blobs, chain, mlp, stripe_sets


def test_the_device_refuses_a_mix_up():
    there = torch.ones(2, device=NAME)
    with pytest.raises(RuntimeError, match="two devices"):
        there + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()


@pytest.mark.parametrize("build", [convolutional, RowReader])
def test_shrink_with_its_defaults_gives_what_the_cpu_gives(build):
    model, ((images, labels), *_) = trained(build), splits()[0]
    batches = [(images.contiguous(memory_format=torch.channels_last), labels)]
    # A CPU with bf16 would round otherwise, and so keep other channels where two are nearly tied.
    options = {"budget": "50%", "settings": {"precision": "fp32"}}
    ours, theirs = (
        cafenet.shrink(copy.deepcopy(model).to(device), batches, batches, out=device, **options)
        for device in (NAME, "cpu")
    )
    assert {each.device.type for each in ours.model.state_dict().values()} == {NAME}
    assert (ours.original.flops, ours.small.widths) == (theirs.original.flops, theirs.small.widths)
    assert ours["timed_in"].endswith(f"at batch size {len(images)}, on {NAME}:0")
    expected = theirs.model(images)
    torch.testing.assert_close(ours.model(images.to(NAME)).cpu(), expected, atol=5e-3, rtol=0)
    torch.testing.assert_close(cafenet.load(NAME, model=model)(images), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"weights": "pretrained", "retrain.distill": 0.5, "retrain.inherit": True},
        {"supernet.step": "masked", "retrain.optimizer": "muon", "search.scorer": "exhaustive"},
    ],
)
def test_run_gives_what_the_cpu_gives(settings):
    model, brief = (
        chain(3, 16, 16),
        {"retrain.epochs": 1, "supernet.epochs": 1, "augment.cutout": 2},
    )
    for device in (NAME, "cpu"):
        own = {"device": device, "latency.device": device, "precision": "fp32"}
        cafenet.run(
            TINY, model=model, data=stripe_sets(), out=device, settings=brief | settings | own
        )
    ours, theirs = (
        [line["loss"] for line in RunFolder(each).lines(METRICS)] for each in (NAME, "cpu")
    )
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_shrink_searches_the_resolution_within_a_drop_and_a_time_limit():
    batches = [(torch.randn(8, 3, 16, 16), torch.arange(8) % 3)]
    aims = {"budget": "60%", "max_drop": 100, "time_limit": "1h", "epochs": 1}
    model = chain(3, 16, 16).to(NAME)
    result = cafenet.shrink(model, batches, batches, dimensions=["resolution"], out="out", **aims)
    assert result.small.flops < result.original.flops


def test_labels_in_float64_are_narrowed():
    def loss(outputs, labels):
        return F.mse_loss(outputs[:, 0], labels)

    batches = [(inputs, labels.double()) for inputs, labels in blobs(32)]
    options = {"loss": loss, "settings": {"device": NAME}}
    result = cafenet.shrink(mlp(8, 32, 1), batches, batches, budget="50%", epochs=0, **options)
    assert result.small.flops < result.original.flops

    examples = [(inputs, float(label)) for inputs, label in zip(*blobs(32)[0], strict=True)]
    options["settings"] |= {"search.stages": 1, "supernet.epochs": 1, "retrain.epochs": 1}
    result = cafenet.run(TINY, model=mlp(8, 32, 1), data=(examples, examples), out="run", **options)
    assert result["searched"]["test_loss"] > 0


def test_a_metric_that_needs_numpy_works_as_on_the_cpu():
    def recall(outputs, labels):
        return recall_score(labels, outputs.argmax(1), average="macro", zero_division=0)

    model, batches = mlp(8, 32, 3), blobs(32)
    options = {"metric": recall, "settings": {"device": NAME}}
    result = cafenet.shrink(model, batches, batches, budget="50%", epochs=0, **options)
    assert result.original.metric == recall(model(batches[0][0]), batches[0][1])

    options["settings"] |= {"search.stages": 1, "supernet.epochs": 1, "retrain.epochs": 1}
    train, test = stripe_sets()
    result = cafenet.run(TINY, model=chain(3, 16), data=(train, test), out="run", **options)
    assert result["searched"]["test_metric"] > 0


def test_the_devices_draws_follow_the_seed_and_leave_the_callers_stream():
    def draw():
        return torch.rand(4, device=NAME).tolist()

    with same_streams():
        expected = draw()
    draws = []
    for seed in (0, 0, 1):
        with seeded(seed):
            draws.append(draw())
    assert draws[0] == draws[1] != draws[2]
    assert draw() == expected


class Noisy(nn.Module):
    def forward(self, inputs):
        return inputs + torch.randn_like(inputs)


def test_noise_on_the_device_freezes_no_width():
    model = mlp(8, 32, 3).insert(0, Noisy()).to(NAME)
    assert len(cafenet.Supernet(model, torch.randn(2, 8)).groups) == 1
