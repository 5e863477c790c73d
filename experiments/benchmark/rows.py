"""The models of the benchmark, each with its data and its budget."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_model, save_model

from cafenet.engine.hardware import to_contiguous
from cafenet.errors import InputError
from cafenet.files import replacing
from experiments.benchmark import from_scratch, images, text
from experiments.benchmark.workload import Workload


@dataclass(frozen=True)
class Row:
    title: str
    data: str
    """The option that gives its data folder."""
    load: Callable[[Path], Workload]
    """From that folder."""
    fit: Callable[[Any], None] | None = None
    """Trains the workload's original. Without it, that has the published weights."""
    metric: str = "accuracy"
    percent: float = 25
    """The budget."""
    epochs: float = 5
    """Each method gets the time that Torch-Pruning takes to prune, and to train so many epochs."""

    @property
    def sign(self) -> int:
        """Times the metric, higher is better."""
        return -1 if self.metric == "perplexity" else 1


def _from_timm(title: str, name: str) -> Row:
    return Row(title, "cifar10", partial(images.timm_on_cifar10, name=name), images.fit)


ROWS = {
    "resnet18": _from_timm("ResNet-18", "resnet18.a1_in1k"),
    "mobilenet-v2": _from_timm("MobileNetV2", "mobilenetv2_100.ra_in1k"),
    "unet": Row(
        "U-Net", "camvid", images.unet_on_camvid, partial(images.fit, epochs=12), "mean IoU"
    ),
    "distilbert": Row("DistilBERT", "sst2", text.distilbert_on_sst2, epochs=2),
    "distilgpt2": Row(
        "distilgpt2", "wikitext2", text.language_model_on_wikitext2, None, "perplexity", 60, 0.25
    ),
    # These two show whether the defaults carry over. Nothing of ours is chosen by their results.
    "resnet18-group-norm": Row(
        "ResNet-18 with group norm", "cifar10", images.group_norm_resnet, images.fit
    ),
    "edgenext": replace(_from_timm("EdgeNeXt", "edgenext_xx_small.in1k"), percent=50),
    "vgg11": Row(
        "VGG-11", "cifar10", from_scratch.vgg_on_cifar10, from_scratch.fit_original, percent=25.88
    ),
}


def add_folder_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, help="keeps originals and scores")
    for data in dict.fromkeys(row.data for row in ROWS.values()):
        parser.add_argument(f"--{data}", type=Path, help="the folder of that data")


def loaded(name: str, options: argparse.Namespace, rows: dict[str, Row] = ROWS) -> Workload:
    """An original is trained once, and then kept."""
    row, weights = rows[name], options.out / "originals" / f"{name}.safetensors"
    if not ((folder := getattr(options, row.data)) and folder.is_dir()):
        raise InputError(f"{name} needs the folder of its data: --{row.data} PATH.")
    workload = row.load(folder)
    if row.fit:
        if not weights.exists():
            row.fit(workload)
            with replacing(weights) as unfinished:
                save_model(to_contiguous(workload.original), str(unfinished))
        load_model(workload.original, weights)
        workload.original.eval().zero_grad()
    return workload
