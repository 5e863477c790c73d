"""The tasks of a run on images: one for the search, and one for the final trainings."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from cafenet.recipes.schema import AugmentSettings, Recipe, SearchSettings, TrainingSettings
from cafenet.tasks.batch import Forward, Model, Shard
from cafenet.tasks.calls import Metric
from cafenet.tasks.distillation import distillation_loss
from cafenet.tasks.images.batches import Batcher, downscaled, even_batches, steps_per_epoch
from cafenet.tasks.images.sets import Batch, Data, Split
from cafenet.tasks.metrics import portable
from cafenet.tasks.objective import Objective, accuracy, mean_over
from cafenet.tasks.outputs import class_dims
from cafenet.tasks.probing import probes_of
from cafenet.zoo.classifier import logits_of
from supernet.pruning.importance import Probe
from supernet.statistics import recalibrate

_PROBED_IMAGES = 512
_MOST_IN_A_PROBE = 128


@dataclass(frozen=True)
class _InputsOf:
    """Re-iterable, and normalised only batch by batch."""

    split: Split
    batcher: Batcher
    batch_size: int

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (inputs for inputs, _ in self.batcher.plain(self.split, self.batch_size))


@dataclass(frozen=True)
class ImageTask:
    train: Split
    validation: Split
    batcher: Batcher
    augment: AugmentSettings
    settings: TrainingSettings
    validation_batch_size: int
    loss: Metric
    metric: Metric

    def batches_per_epoch(self, ranks: int) -> int:
        return steps_per_epoch(self.train, self.settings.batch_size)

    def training_batches(self, seed: int, epoch: int, shard: Shard) -> Iterator[Batch]:
        settings, count = self.settings, self.batches_per_epoch(shard[1])
        batches = self.batcher.epoch(
            self.train, settings.batch_size, self.augment, seed, epoch, shard
        )
        for number, (inputs, labels) in enumerate(batches, start=epoch * count):
            is_early = number < settings.small_images * (count * settings.epochs)
            yield downscaled(inputs) if is_early else inputs, labels

    def calibration_inputs(self, batches: int, batch_size: int = 0) -> Iterable[torch.Tensor]:
        size = batch_size or self.settings.batch_size
        return _InputsOf(self.train.drawn(batches * size), self.batcher, size)

    def probes(self, of_outputs: bool = False) -> list[Probe]:
        def eval_mode(model: torch.nn.Module, batch: Batch) -> Forward:
            # A model may change its input in place.
            return self.forward(model.eval(), (batch[0].clone(), batch[1]))

        size = min(_MOST_IN_A_PROBE, self.settings.batch_size)
        batches = list(self.batcher.plain(self.train.drawn(_PROBED_IMAGES), size))
        return probes_of(eval_mode, batches, [len(inputs) for inputs, _ in batches], of_outputs)

    def recalibrate(self, model: torch.nn.Module, batches: int) -> None:
        recalibrate(model, self.calibration_inputs(batches))

    def forward(self, model: Model, batch: Batch) -> Forward:
        outputs = model(batch[0])
        return Forward(self.loss(outputs, batch[1]), outputs)

    @property
    def validation_batch_count(self) -> int:
        return len(even_batches(self.validation.indices, self.validation_batch_size))

    def evaluate(self, model: Model, batches: slice = slice(None)) -> float:
        chosen = self.batcher.plain(self.validation, self.validation_batch_size, batches)
        return mean_over(model, chosen, self.metric)

    def distillation_loss(
        self, outputs: Any, targets: Any, batch: Batch, temperature: float
    ) -> torch.Tensor:
        dim = next(iter(class_dims(logits_of(outputs), batch[1])), None)
        return distillation_loss(logits_of(outputs), logits_of(targets), batch[1], temperature, dim)

    def soft_label_loss(self, model: Model, batch: Batch, targets: Any) -> torch.Tensor:
        """The cross-entropy with another network's outputs in place of the labels."""
        return Objective().loss()(model(batch[0]), logits_of(targets).detach().float().softmax(1))


class ImageTasks:
    def __init__(
        self,
        data: Data,
        recipe: Recipe,
        objective: Objective,
        device: torch.device,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        self.data, self.recipe = replace(data, train=data.train.to(device)), recipe
        self._objective = objective
        mean, std = recipe.images.mean or [], recipe.images.std or []
        self.batcher = Batcher(mean, std, device, memory_format)

    def for_search(self, settings: TrainingSettings, search: SearchSettings) -> ImageTask:
        """It is scored on training images that it does not train on."""
        own = self._objective.own_metric
        loss = self._objective.loss(self.recipe.supernet.label_smoothing)
        metric = (portable(own) if own else accuracy) if search.metric == "accuracy" else None
        metric = metric or (lambda outputs, labels: -loss(outputs, labels))
        return self._task(*self.search_splits, settings, search.batch_size, metric)

    def for_test(self, settings: TrainingSettings) -> ImageTask:
        """It trains on all training images, and is scored on the test images."""
        size = self.recipe.search.batch_size
        return self._task(self.data.train, self.data.test, settings, size, accuracy)

    def test_scores(self, model: Model) -> dict[str, float]:
        """In fp32, as the user will run it."""
        task, objective = self.for_test(self.recipe.retrain), self._objective
        metrics = {"test_metric": objective.own_metric, "test_loss": objective.own_loss}
        if classifies(model, self.batcher.example(self.data.train), self.data):
            metrics = {"test_accuracy": accuracy, **metrics}
        return {
            key: round(replace(task, metric=portable(metric)).evaluate(model), 4)
            for key, metric in metrics.items()
            if metric
        }

    def card(self) -> dict[str, Any]:
        """What a network's file must tell of its inputs and outputs to be used without its run."""
        data, recipe = self.data, self.recipe
        resizing = {"interpolation": recipe.images.interpolation} if data.has_pixels else {}
        return {
            "input": {
                "shape": list(data.shape),
                "mean": recipe.images.mean,
                "std": recipe.images.std,
            },
            "classes": data.classes,
            "data": {
                "fingerprint": data.fingerprint,
                "has_pixels": data.has_pixels,
                "seed": recipe.seed,
                "test_share": recipe.images.test_share,
                "resized_crop": recipe.augment.resized_crop,
                **resizing,
            },
        }

    @cached_property
    def search_splits(self) -> tuple[Split, Split]:
        images, train = self.recipe.images, self.data.train
        count = min(images.max_validation, round(len(train) * images.validation_share))
        train, validation = train.split(max(2, count), self.recipe.seed)
        return train, validation.in_memory().to(self.batcher.device)

    def _task(
        self, train: Split, validation: Split, settings: TrainingSettings, size: int, metric: Metric
    ) -> ImageTask:
        loss, augment = self._objective.loss(settings.label_smoothing), self.recipe.augment
        return ImageTask(train, validation, self.batcher, augment, settings, size, loss, metric)


@torch.no_grad()
def classifies(model: Model, example: torch.Tensor, data: Data) -> bool:
    """Whether the first output has one logit for each class, so that accuracy is defined."""
    return logits_of(model(example.clone())).shape == (len(example), len(data.classes))
