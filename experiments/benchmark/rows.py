"""The models of the benchmark, each with its data and its budget."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cafenet.errors import InputError
from experiments.benchmark import from_scratch, held_out, images, text
from experiments.benchmark.originals import fit_as_in_examples
from experiments.benchmark.workload import Workload


@dataclass(frozen=True)
class Row:
    title: str
    data: str
    """The option that gives its data folder."""
    load: Callable[[Path], Workload]
    """From that folder."""
    metric: str
    percent: float
    """The budget."""
    epochs: float
    """Each method gets the time that Torch-Pruning takes to prune, and to train so many epochs.
    With 0, it gets the time that a recipe takes."""
    lr: float
    """Where the search for Torch-Pruning's learning rate starts."""
    fit: Callable[[Any], None] | None = None
    """Trains the workload's original. Without it, that has the published weights."""
    untrained_batches: int | None = None
    """All that `shrink` may read with `epochs=0`."""
    seconds: float = 0
    """Its time limit where versions are compared."""
    scored_batches: int | None = None
    """Of the validation data there, if all would take too long."""
    is_held_out: bool = False

    @property
    def sign(self) -> int:
        """Times the metric, higher is better."""
        return -1 if self.metric == "perplexity" else 1


ROWS = {
    "vgg11": Row(
        "VGG-11 at half width on CIFAR-10, from new weights",
        "cifar10",
        from_scratch.vgg_on_cifar10,
        "accuracy",
        percent=25.88,
        epochs=0,
        lr=0.08,
        fit=from_scratch.fit_original,
    ),
    "resnet18": Row(
        "ResNet-18 on 5,000 CIFAR-10 images",
        "cifar10",
        partial(images.timm_on_cifar10, name="resnet18.a1_in1k"),
        "accuracy",
        percent=25,
        epochs=5,
        lr=2e-3,
        seconds=30,
        fit=partial(fit_as_in_examples, epochs=5),
    ),
    "distilbert": Row(
        "DistilBERT on SST-2",
        "sst2",
        text.distilbert_on_sst2,
        "accuracy",
        percent=25,
        epochs=2,
        lr=1e-4,
        seconds=45,
        untrained_batches=32,
    ),
    "unet": Row(
        "U-Net on CamVid",
        "camvid",
        images.unet_on_camvid,
        "mean IoU",
        percent=25,
        epochs=5,
        lr=4e-3,
        seconds=15,
        fit=partial(fit_as_in_examples, epochs=12),
    ),
    "distilgpt2": Row(
        "distilgpt2 on WikiText-2, with a budget for its blocks",
        "wikitext2",
        text.language_model_on_wikitext2,
        "perplexity",
        percent=60,
        epochs=0.25,
        lr=2e-4,
        seconds=65,
        scored_batches=16,
    ),
    "mobilenet-v2": Row(
        "MobileNetV2 on 5,000 CIFAR-10 images",
        "cifar10",
        partial(images.timm_on_cifar10, name="mobilenetv2_100.ra_in1k"),
        "accuracy",
        percent=25,
        epochs=5,
        lr=4e-3,
        seconds=25,
        fit=partial(fit_as_in_examples, epochs=5),
    ),
    "resnet18-group-norm": Row(
        "ResNet-18 with group norm on 5,000 CIFAR-10 images",
        "cifar10",
        held_out.group_norm_resnet,
        "accuracy",
        percent=25,
        epochs=5,
        lr=2e-3,
        seconds=25,
        fit=held_out.fit_in_bf16,
        is_held_out=True,
    ),
    "edgenext": Row(
        "EdgeNeXt-XXS, with convolutions and attention, on 5,000 CIFAR-10 images",
        "cifar10",
        held_out.edgenext,
        "accuracy",
        percent=50,
        epochs=5,
        lr=2e-3,
        seconds=20,
        fit=held_out.fit_in_bf16,
        is_held_out=True,
    ),
}


def add_data_options(parser: argparse.ArgumentParser) -> None:
    for data in dict.fromkeys(row.data for row in ROWS.values()):
        names = ", ".join(name for name, row in ROWS.items() if row.data == data)
        parser.add_argument(f"--{data}", type=Path, help=f"the data of {names}")


def data_folder(name: str, options: argparse.Namespace) -> Path:
    folder = getattr(options, ROWS[name].data)
    if not (folder and folder.is_dir()):
        raise InputError(f"{name} needs the folder of its data: --{ROWS[name].data} PATH.")
    return folder
