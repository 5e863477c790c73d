"""The rows of the benchmark."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from experiments.benchmark import from_scratch, images, text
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

    @property
    def sign(self) -> int:
        """Times the metric, higher is better."""
        return -1 if self.metric == "perplexity" else 1


ROWS = {
    "a": Row(
        "VGG-11 at half width on CIFAR-10, from new weights",
        "cifar10",
        from_scratch.vgg_on_cifar10,
        "accuracy",
        percent=25.88,
        epochs=0,
        lr=0.08,
        fit=from_scratch.fit_original,
    ),
    "b": Row(
        "ResNet-18 on 5,000 CIFAR-10 images",
        "cifar10",
        partial(images.timm_on_cifar10, name="resnet18.a1_in1k"),
        "accuracy",
        percent=25,
        epochs=5,
        lr=2e-3,
        fit=partial(fit_as_in_examples, epochs=5),
    ),
    "c": Row(
        "DistilBERT on SST-2",
        "sst2",
        text.distilbert_on_sst2,
        "accuracy",
        percent=25,
        epochs=2,
        lr=1e-4,
        untrained_batches=32,
    ),
    "d": Row(
        "U-Net on CamVid",
        "camvid",
        images.unet_on_camvid,
        "mean IoU",
        percent=25,
        epochs=5,
        lr=4e-3,
        fit=partial(fit_as_in_examples, epochs=12),
    ),
    "e": Row(
        "distilgpt2 on WikiText-2, with a budget for its blocks",
        "wikitext2",
        text.language_model_on_wikitext2,
        "perplexity",
        percent=60,
        epochs=0.25,
        lr=2e-4,
    ),
    "f": Row(
        "MobileNetV2 on the images of row b",
        "cifar10",
        partial(images.timm_on_cifar10, name="mobilenetv2_100.ra_in1k"),
        "accuracy",
        percent=25,
        epochs=5,
        lr=4e-3,
        fit=partial(fit_as_in_examples, epochs=5),
    ),
}
