"""Turn examples into the batches that a model sees. Augmentation works on whole batches."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F

from cafenet.recipes.schema import AugmentSettings
from cafenet.seeding import derive_seed
from cafenet.tasks.images.sets import Batch, BatchIndices, Split
from supernet.tensors import sent


class Batcher:
    def __init__(
        self,
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        self.device, self._memory_format = device, memory_format
        self._scale = 1 / (255 * torch.tensor(std, device=device))
        self._shift = -255 * torch.tensor(mean, device=device) * self._scale

    def normalise(self, inputs: torch.Tensor) -> torch.Tensor:
        inputs = sent(inputs, self.device)
        if inputs.dtype == torch.uint8:
            # `shrink` knows its data by these bits, and addcmul rounds by the processor.
            inputs = inputs.float().mul_(self._scale).add_(self._shift).permute(0, 3, 1, 2)
        return inputs.contiguous(memory_format=self._memory_format) if inputs.ndim == 4 else inputs

    def example(self, part: Split) -> torch.Tensor:
        return self.normalise(part.take(torch.arange(2)).sample(2)[0])

    def plain(self, part: Split, batch_size: int, batches: slice = slice(None)) -> Iterator[Batch]:
        """All examples in order. Batches are about equal, so that none is too small for a norm."""
        requests = [
            BatchIndices(indices) for indices in even_batches(part.indices, batch_size)[batches]
        ]
        for inputs, labels in part.examples.fetch(requests):
            yield self.normalise(inputs), sent(labels, self.device)

    def epoch(
        self,
        part: Split,
        batch_size: int,
        augment: AugmentSettings,
        seed: int,
        epoch: int,
        share: tuple[int, int] = (0, 1),
    ) -> Iterator[Batch]:
        """Full shuffled batches; of each, the part of rank `share[0]` among `share[1]`."""
        generator = torch.Generator().manual_seed(derive_seed(seed, epoch))
        order = part.indices[torch.randperm(len(part), generator=generator)]
        least_area = augment.least_area if augment.resized_crop else None
        requests = [
            BatchIndices(
                indices[share[0] :: share[1]], derive_seed(seed, epoch, step, share), least_area
            )
            for step, indices in enumerate(
                order.split(batch_size)[: steps_per_epoch(part, batch_size)]
            )
        ]
        # Mirroring in turn shows both sides within two epochs, which a coin does not
        # (Jordan, "94% on CIFAR-10 in 3.29 Seconds on a Single GPU", 2024).
        sides = torch.randint(2, (len(part.examples),), generator=generator.manual_seed(seed))
        for request, (inputs, labels) in zip(requests, part.examples.fetch(requests), strict=True):
            inputs = sent(inputs, self.device)
            if inputs.dtype == torch.uint8:
                mirrored = ((sides[request.indices] + epoch) % 2 == 1) & augment.flip
                generator.manual_seed(request.seed)
                inputs = self.normalise(shift_and_mirror(inputs, augment.crop, mirrored, generator))
                inputs = cut_out(inputs, augment.cutout, generator)
            else:
                inputs = self.normalise(inputs)
            yield inputs, sent(labels, self.device)


def even_batches(indices: torch.Tensor, batch_size: int) -> tuple[torch.Tensor, ...]:
    return indices.tensor_split(max(1, min(-(-len(indices) // batch_size), len(indices) // 2)))


def steps_per_epoch(part: Split, batch_size: int) -> int:
    return max(1, len(part) // batch_size)


def downscaled(images: torch.Tensor) -> torch.Tensor:
    return F.interpolate(images, scale_factor=0.75, mode="bilinear")


def shift_and_mirror(
    pixels: torch.Tensor, reach: int, mirrored: torch.Tensor, generator: torch.Generator
) -> torch.Tensor:
    """One gather over (N, H, W, C) does the reflected padding, the crop and the flip."""
    count, height, width, channels = pixels.shape

    def positions(size: int, flipped: torch.Tensor) -> torch.Tensor:
        limit = min(reach, size - 1)
        shifts = torch.randint(-limit, limit + 1, (count, 1), generator=generator)
        shifted = (
            torch.where(flipped[:, None], torch.arange(size).flip(0), torch.arange(size)) + shifts
        )
        return sent(size - 1 - (size - 1 - shifted.abs()).abs(), pixels.device)

    rows, columns = positions(height, torch.zeros_like(mirrored)), positions(width, mirrored)
    rows = rows + torch.arange(count, device=pixels.device)[:, None] * height
    flat = (rows[:, :, None] * width + columns[:, None, :]).flatten()
    return pixels.reshape(-1, channels).index_select(0, flat).view(pixels.shape)


def cut_out(images: torch.Tensor, side: int, generator: torch.Generator) -> torch.Tensor:
    """Blank a square around a random centre of each (N, C, H, W) image, in place."""
    if not side:
        return images

    def inside(size: int) -> torch.Tensor:
        starts = torch.randint(size, (len(images), 1), generator=generator) - side // 2
        offsets = torch.arange(size) - starts
        return sent((offsets >= 0) & (offsets < side), images.device)

    rows, columns = inside(images.shape[2]), inside(images.shape[3])
    return images.masked_fill_(rows[:, None, :, None] & columns[:, None, None, :], 0)
