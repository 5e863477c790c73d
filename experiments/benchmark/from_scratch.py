"""VGG-11 from new weights: the recipe `cifar10-quick`, and its rivals against the clock."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import cafenet
from cafenet.recipes.reading import Flat, read_recipe, validate
from cafenet.zoo.resetting import reset_parameters
from experiments.benchmark.comparison import Comparison, Entry
from experiments.benchmark.images import accuracy, cifar_records
from experiments.benchmark.peer import pruned_until
from experiments.benchmark.peer_settings import PeerSettings
from experiments.benchmark.training import Training
from experiments.benchmark.workload import Workload
from supernet.tensors import copied

_QUICK = "cifar10-quick"

_MEAN, _STD = [0.49, 0.48, 0.45], [0.25, 0.24, 0.26]
_RECIPE = validate(read_recipe(_QUICK))
_VALIDATION_IMAGES = 10_000
_ORIGINAL_EPOCHS = 8
_SMALL_SIDE = 0.75
# Of a step on small images, beside one at full size.
_SMALL_STEP_TIME = _SMALL_SIDE**2


@dataclass(frozen=True, kw_only=True)
class Untrained(Workload):
    """Its original is only a reference. `train` is one batch, to count FLOPs on."""

    pixels: torch.Tensor
    labels: torch.Tensor

    def scored_on(self, part: str) -> "Untrained":
        """The validation images are the last training images."""
        kept = None if part == "test" else -_VALIDATION_IMAGES
        return replace(self, pixels=self.pixels[:kept], labels=self.labels[:kept])


def vgg_on_cifar10(data: Path) -> Untrained:
    parts = [cifar_records(data / f"data_batch_{number}.bin") for number in range(1, 6)]
    parts.append(cifar_records(data / "test_batch.bin"))
    parts = [(pixels.permute(0, 2, 3, 1).contiguous(), labels) for pixels, labels in parts]
    validation, test = (
        list(zip(_normalised(pixels).split(100), labels.split(100), strict=True))
        for pixels, labels in parts[-2:]
    )
    pixels, labels = map(torch.cat, zip(*parts[:-1], strict=True))
    torch.manual_seed(0)
    return Untrained(
        cafenet.create_model(_RECIPE.model, 10),
        validation[:1],
        validation,
        {"test": test},
        accuracy,
        nn.CrossEntropyLoss(label_smoothing=_RECIPE.retrain.label_smoothing),
        pixels=pixels,
        labels=labels,
    )


def recipe_entry(comparison: Comparison, name: str, seed: int, part: str, overrides: Flat) -> Entry:
    """The recipe has no time limit. What it took is allowed to the rivals with the same seed."""
    assert isinstance(comparison.workload, Untrained)
    settings = {"budget": str(comparison.budget)} | overrides
    make = partial(run_recipe, comparison.workload.scored_on(part), seed, settings)
    return comparison.entry(part, name, seed, settings, make)


def rival(
    comparison: Comparison, seed: int, part: str, train: Callable[..., nn.Module]
) -> tuple[float, Callable[[], nn.Module]]:
    """The allowed seconds, and the job of one of the functions below."""
    assert isinstance(comparison.workload, Untrained)
    seconds = recipe_entry(comparison, "ours", seed, part, {})["seconds"]
    workload = comparison.workload.scored_on(part)
    return seconds, partial(train, workload, comparison.budget, seconds, seed)


def run_recipe(workload: Untrained, seed: int, settings: Flat) -> nn.Module:
    """As a user does, report included. It is given no test images of its own."""
    pixels, labels = workload.pixels.numpy(), workload.labels.numpy()
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "images.npz"), Path(folder, "run")
        np.savez(data, x_train=pixels, y_train=labels, x_test=pixels[:100], y_test=labels[:100])
        settings = {"images.mean": _MEAN, "images.std": _STD, "device": "cpu"} | settings
        cafenet.run(
            _QUICK, data=data, out=out, seed=seed, baseline=False, settings=settings, quiet=True
        )
        return cafenet.load(out)


def fit_original(workload: Untrained) -> None:
    training, model = RecipeTraining(workload, _RECIPE.retrain.muon_lr, 0), workload.original
    steps = _ORIGINAL_EPOCHS * len(workload.labels) // _RECIPE.retrain.batch_size
    optimizer = training.optimizer(model)
    with training.hardware.training(model):
        for step in range(steps):
            progress = step / steps
            training.step(model, optimizer, training.batch(progress), training.rate(progress, step))


def train_uniform(workload: Untrained, budget: int, seconds: float, seed: int) -> nn.Module:
    """For all of the time, since it has nothing to search."""
    start = perf_counter()
    net = cafenet.Supernet(workload.original, workload.example(), align=_RECIPE.space.align)
    model = _with_new_weights(net.extract(net.widths_for(str(budget))), seed)
    training = RecipeTraining(workload, _RECIPE.retrain.muon_lr, seed)
    training.train(model, (perf_counter(), start + seconds), start + seconds)
    return model.eval()


def train_and_prune(
    workload: Untrained, budget: int, seconds: float, seed: int, settings: PeerSettings
) -> nn.Module:
    start = perf_counter()
    model = _with_new_weights(copied(workload.original), seed)
    training = RecipeTraining(workload, settings.lr, seed)
    trained = start + settings.first_share * seconds
    training.train(model, (start, trained), trained)
    return pruned_until(start + seconds, model, training, budget, settings)


class RecipeTraining(Training):
    """With the augmentation, optimizer and schedule of the recipe's retraining."""

    def __init__(self, workload: Untrained, muon_lr: float, seed: int) -> None:
        super().__init__(workload, PeerSettings())
        self.schedule = _RECIPE.retrain.model_copy(update={"muon_lr": muon_lr})
        self.batches = _augmented(workload.pixels, workload.labels, seed)

    def batch(self, progress: float) -> Any:
        (images, labels), share = next(self.batches), self.schedule.small_images
        # The recipe's share is of the steps.
        small_time = share * _SMALL_STEP_TIME / (share * _SMALL_STEP_TIME + 1 - share)
        if progress < small_time:
            images = F.interpolate(images, scale_factor=_SMALL_SIDE, mode="bilinear")
        return images, labels


def _augmented(pixels: torch.Tensor, labels: torch.Tensor, seed: int) -> Iterator[Any]:
    """Each image is shifted within mirrored borders, and is flipped in every other epoch."""
    reach, size, side = _RECIPE.augment.crop, _RECIPE.retrain.batch_size, pixels.shape[1]
    padded = F.pad(pixels.permute(0, 3, 1, 2), [reach] * 4, "reflect")
    crops = padded.unfold(2, side, 1).unfold(3, side, 1).permute(0, 2, 3, 4, 5, 1)
    generator = torch.Generator().manual_seed(seed)
    for epoch in count():
        order = torch.randperm(len(labels), generator=generator)
        for chosen in order.split(size)[: max(1, len(order) // size)]:
            rows, columns = torch.randint(2 * reach + 1, (2, len(chosen)), generator=generator)
            images, is_flipped = crops[chosen, rows, columns], (chosen + epoch) % 2 == 1
            images[is_flipped] = images[is_flipped].flip(2)
            yield _normalised(images), labels[chosen]


def _normalised(pixels: torch.Tensor) -> torch.Tensor:
    """They come with their channels last, and stay so in memory."""
    images = (pixels.contiguous() / 255 - torch.tensor(_MEAN)) / torch.tensor(_STD)
    return images.permute(0, 3, 1, 2)


def _with_new_weights(model: nn.Module, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    reset_parameters(model)
    return model
