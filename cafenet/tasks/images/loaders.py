"""The images that CafeNet reads, as loaders like a user's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cafenet.recipes.schema import AugmentSettings, Recipe, TrainingSettings
from cafenet.runs.card import ImageCard, InputCard
from cafenet.tasks.batch import Shard
from cafenet.tasks.images.batches import Batcher, downscaled, even_batches, steps_per_epoch
from cafenet.tasks.images.sets import Batch, Data, Split
from cafenet.tasks.loader import Loader
from cafenet.tasks.task import Task

_CALIBRATION_BATCHES = 20


@dataclass
class TrainingBatches:
    """Shuffled and augmented. `batch_size` is over all ranks, of which each gets its `shard`."""

    split: Split
    batcher: Batcher
    batch_size: int
    augment: AugmentSettings
    seed: int
    shard: Shard = (0, 1)
    small_steps: float = 0
    """So many batches, from the first epoch's start, have smaller images."""
    epoch: int = 0
    is_sharded = True

    def unsharded(self) -> "TrainingBatches":
        return replace(self, shard=(0, 1))

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return steps_per_epoch(self.split, self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        batches = self.batcher.epoch(
            self.split, self.batch_size, self.augment, self.seed, self.epoch, self.shard
        )
        for step, (inputs, labels) in enumerate(batches, start=self.epoch * len(self)):
            yield downscaled(inputs) if step < self.small_steps else inputs, labels


@dataclass(frozen=True)
class PlainBatches(Sequence[Batch]):
    """In order, and normalised only as they are read."""

    split: Split
    batcher: Batcher
    batch_size: int

    def __len__(self) -> int:
        return len(even_batches(self.split.indices, self.batch_size))

    def __iter__(self) -> Iterator[Batch]:
        return self.batcher.plain(self.split, self.batch_size)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self.batcher.plain(self.split, self.batch_size, index))
        return self[index : index + 1 or None][0]


@dataclass(frozen=True)
class ImageLoaders:
    data: Data
    recipe: Recipe
    batcher: Batcher
    shard: Shard = (0, 1)

    def training(self, batch_size: int, seed: int) -> TrainingBatches:
        augment = self.recipe.augment
        return TrainingBatches(self.data.train, self.batcher, batch_size, augment, seed, self.shard)

    def plain(self, split: Split, batch_size: int) -> PlainBatches:
        return PlainBatches(split, self.batcher, batch_size)

    def for_training(
        self, task: Task, settings: TrainingSettings, seed: int, holds_out: bool
    ) -> Task:
        split = self._search_splits[0] if holds_out else self.data.train
        size, batches = settings.batch_size, self.training(settings.batch_size, seed)
        small_steps = settings.small_images * (steps_per_epoch(split, size) * settings.epochs)
        train = replace(batches, split=split, small_steps=small_steps)
        task = task.on(Loader(train, "train", self.batcher.device), None, settings.label_smoothing)
        return task.with_calibration(self.plain(split.drawn(_CALIBRATION_BATCHES * size), size))

    def held_out(self, batch_size: int) -> Sequence[Batch]:
        return self.plain(self._search_splits[1], batch_size)

    def card(self) -> dict[str, Any]:
        """What a model card says of them."""
        data, images = self.data, self.recipe.images
        mean, std = (images.mean, images.std) if data.has_pixels else (None, None)
        reading = ImageCard(
            fingerprint=data.fingerprint,
            has_pixels=data.has_pixels,
            seed=self.recipe.seed,
            test_share=images.test_share,
            resized_crop=self.recipe.augment.resized_crop,
            interpolation=images.interpolation,
        )
        shape = InputCard(shape=list(data.shape), mean=mean, std=std)
        return {"input": shape, "classes": data.classes, "data": reading}

    @cached_property
    def _search_splits(self) -> tuple[Split, Split]:
        images, train = self.recipe.images, self.data.train
        count = min(images.max_validation, round(len(train) * images.validation_share))
        rest, held_out = train.split(max(2, count), self.recipe.seed)
        return rest, held_out.in_memory().to(self.batcher.device)
