"""Bring pictures of any mode, orientation and size to one shape of pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from cafenet.errors import InputError
from cafenet.recipes.schema import ImageSettings

_LARGEST_KEPT = 256
_USUAL_SIZE = 224
_CENTRAL_SHARE = 0.875
_LEAST_WHITE = 16
_LEAST_16_BIT_WHITE = 1 << 14


class Depth(NamedTuple):
    mode: str
    low: float
    high: float


@dataclass(frozen=True)
class ResizeTransform:
    channels: int
    height: int
    width: int
    central_share: float
    interpolation: str

    @classmethod
    def choose(
        cls,
        sizes: Sequence[tuple[int, int]],
        channels: int,
        images: ImageSettings,
        crops: bool,
        usual_size: int | None,
    ) -> "ResizeTransform":
        """From the settings, or else from the (width, height) of the training pictures.

        Large ones go to `usual_size`, where the model is made for large ones of that size.
        """
        if images.size:
            width = height = images.size
        elif len(set(sizes)) == 1 and max(sizes[0]) <= _LARGEST_KEPT:
            width, height = sizes[0]
        else:
            side = median_low(min(size) for size in sizes)
            width = height = side if side <= _LARGEST_KEPT else max(_USUAL_SIZE, usual_size or 0)
        return cls.of((images.channels or channels, height, width), crops, images.interpolation)

    @classmethod
    def of(cls, shape: Sequence[int], crops: bool, interpolation: str) -> "ResizeTransform":
        return cls(shape[0], shape[1], shape[2], _CENTRAL_SHARE if crops else 1.0, interpolation)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def pixels(self, picture: Image.Image, least_area: float | None) -> torch.Tensor:
        """(H, W, C) uint8: the picture's middle, or a random crop if `least_area` is set."""
        picture = _opaque(ImageOps.exif_transpose(picture)).convert("RGB")
        if least_area is None:
            scale = min(picture.width / self.width, picture.height / self.height)
            width, height = (
                side * scale * self.central_share for side in (self.width, self.height)
            )
            left, top = max(picture.width - width, 0) / 2, max(picture.height - height, 0) / 2
        else:
            from torchvision.transforms import RandomResizedCrop

            top, left, height, width = RandomResizedCrop.get_params(
                picture, [least_area, 1.0], [3 / 4, 4 / 3]
            )
        box = (left, top, min(left + width, picture.width), min(top + height, picture.height))
        kernel = Image.Resampling[self.interpolation.upper()]
        picture = picture.resize((self.width, self.height), kernel, box)
        array = np.array(picture.convert("L") if self.channels == 1 else picture)
        return torch.from_numpy(np.atleast_3d(array))


def channels_last(pixels: np.ndarray) -> np.ndarray:
    """A batch of (N, H, W), (N, C, H, W) or (N, H, W, C) as the last of these."""
    if pixels.ndim == 3:
        return pixels[..., None]
    if pixels.ndim != 4:
        raise InputError(f"An image needs 2 or 3 dimensions, but has shape {pixels.shape[1:]}.")
    return pixels.transpose(0, 2, 3, 1) if pixels.shape[1] < pixels.shape[3] else pixels


def as_picture(item: Image.Image | np.ndarray | torch.Tensor) -> Image.Image:
    if isinstance(item, Image.Image):
        return item
    pixels = channels_last(np.asarray(item)[None])[0]
    if pixels.shape[2] > 4:
        raise InputError(f"Cannot resize images of {pixels.shape[2]} channels. Give float tensors.")
    return Image.fromarray(np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def depth_of(picture: Image.Image) -> Depth | None:
    """None for the usual 8 bits."""
    if not picture.mode.startswith(("I", "F")):
        return None
    values = np.asarray(picture)
    return Depth(picture.mode, values.min().item(), values.max().item())


def check_depths(depths: Mapping[str, Depth]) -> None:
    """Deep pictures, by name. No file says where white is, so it must be where 8 bits put it."""
    for is_16_bit in (True, False):
        alike = {
            name: each for name, each in depths.items() if each.mode.startswith("I;16") == is_16_bit
        }
        if not alike:
            continue
        # The median, so that one hot pixel does not speak for all pictures.
        name = sorted(alike, key=lambda name: alike[name].high)[len(alike) // 2]
        (_, low, high), everywhere = alike[name], alike.values()
        fits_bytes = all(each.low >= 0 and each.high <= 255 for each in everywhere)
        if not (high >= _LEAST_16_BIT_WHITE if is_16_bit else fits_bytes and high > _LEAST_WHITE):
            raise InputError(
                f"Pictures such as {name} have mode {alike[name].mode} and values from {low:g} to "
                f"{high:g}, which would lose their grey levels in 8 bits. Scale them to the whole "
                "range of 8 or 16 bits, or give them as float tensors."
            )


def _opaque(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):
        # PIL's own conversion clips at 255, which would turn the picture white.
        return Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
