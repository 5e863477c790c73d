"""Seeded draws of what users bring. Each gives the clean result, or a refusal with its cause."""

import random

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from cafenet import InputError
from cafenet.tasks.images.settings import summary
from tests.support import load, pixels_and_labels

CLASSES = ["ant", "bee", "cow"]
SPLIT_NAMES = [
    ("train", "test"),
    ("TrainSet", "TestSet"),
    ("Training Data", "Validation Data"),
    ("train2017", "val2017"),
    ("traindata", "TEST"),
    ("lernen", "prüfen"),
]


def grey(number):
    """With black and white in it, and higher than wide."""
    pixels = np.random.default_rng(number).integers(0, 256, (6, 4), np.uint8)
    pixels[0, :2] = 0, 255
    return pixels


def read_or_refused(source, causes):
    """None where the refusal names one of `causes`."""
    try:
        return load(source)
    except InputError as error:
        refusal = str(error)
    assert any(cause in refusal for cause in causes), refusal
    return None


def assert_holds(split, numbers):
    pixels, labels = pixels_and_labels(split)
    assert np.array_equal(pixels[..., 0], np.stack([grey(number) for number in numbers]))
    assert labels == [number // 10 for number in numbers]


@pytest.mark.parametrize("seed", range(40))
def test_folder_layouts(seed, tmp_path):
    rng, root = random.Random(seed), tmp_path / "data"
    splits, is_flat, has_loop = rng.choice(SPLIT_NAMES), rng.random() < 0.15, rng.random() < 0.15
    numbers = ([0, 1, 10, 11, 20, 21], rng.choice([[2, 12, 22], [12, 22]]))
    for split, own in zip(splits, numbers, strict=True):
        for number in own:
            folder = root / split / ("" if is_flat else CLASSES[number // 10])
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(grey(number)).save(folder / f"{number:02}.png")
    strays = rng.sample(
        ["loose.png", f"{splits[0]}/lost.png", f"{splits[0]}/bee/a.tga"], rng.randrange(3)
    )
    for stray in [] if is_flat else strays:
        Image.fromarray(grey(0)).save(root / stray)
    if has_loop and not is_flat:
        (root / splits[0] / "bee" / "latest").symlink_to(rng.choice([".", ".."]))

    is_unknown = splits[0] == "lernen"
    causes = ["train/CLASS"] * (is_flat or is_unknown) + ["count twice"] * has_loop
    if data := read_or_refused(root, causes):
        if is_flat:
            assert data.classes == ["lernen", "prüfen"]  # Nothing tells these from two classes.
            return
        assert data.classes == CLASSES
        assert_holds(data.train, numbers[0])
        assert_holds(data.test, numbers[1])
        assert all(stray.rpartition("/")[2].removeprefix("a") in summary(data) for stray in strays)


MODES = {
    "8 bits": lambda pixels: Image.fromarray(pixels),
    "palette": lambda pixels: Image.fromarray(pixels).convert("P"),
    "opaque alpha": lambda pixels: Image.fromarray(pixels).convert("LA"),
    "16 bits": lambda pixels: Image.fromarray(pixels.astype(np.uint16) * 257),
    "bytes in 32 bits": lambda pixels: Image.fromarray(pixels.astype(np.int32)),
    "refused: 12 bits": lambda pixels: Image.fromarray(pixels.astype(np.uint16) * 16),
    "refused: 16 in 32 bits": lambda pixels: Image.fromarray(pixels.astype(np.int32) * 257),
    "refused: signed": lambda pixels: Image.fromarray(pixels.astype(np.int32) - 100),
    "refused: floats": lambda pixels: Image.fromarray(pixels.astype(np.float32) / 255),
}


@pytest.mark.parametrize("seed", range(40))
def test_image_modes_and_orientations(seed, tmp_path):
    rng, numbers = random.Random(seed), [0, 1, 10, 11]
    mode, turns, as_files = rng.choice(list(MODES)), rng.randrange(4), rng.random() < 0.7
    if as_files:
        tag = Image.Exif()
        suffix = "tif" if "32" in mode or "refused" in mode else rng.choice(["tif", "png"])
        tag[ExifTags.Base.Orientation] = (1, 6, 3, 8)[turns]
        for split in ("train", "test"):
            for number in numbers:
                (folder := tmp_path / split / CLASSES[number // 10]).mkdir(
                    parents=True, exist_ok=True
                )
                MODES[mode](np.rot90(grey(number), turns)).save(
                    folder / f"{number}.{suffix}", exif=tag
                )
    items = [(MODES[mode](grey(number)), number // 10) for number in numbers]
    data = read_or_refused(tmp_path if as_files else (items, items), ["grey levels"])
    assert (data is None) == mode.startswith("refused")
    if data:
        assert_holds(data.train, numbers)


ARRAYS = {
    "uint8": lambda pixels: pixels,
    "int64": lambda pixels: pixels.astype(np.int64),
    "float bytes": lambda pixels: pixels.astype(np.float64),
    "unit floats": lambda pixels: pixels / np.float32(255),
}


@pytest.mark.parametrize("seed", range(30))
def test_array_types(seed, tmp_path):
    rng, numbers = random.Random(seed), [0, 1, 10, 11]
    kinds, axis = rng.choices(list(ARRAYS), k=2), rng.choice([(), 1, 3])
    train, test = (
        np.expand_dims(ARRAYS[kind](np.stack(list(map(grey, numbers)))), axis) for kind in kinds
    )
    labels = np.array(numbers) // 10
    extra = rng.choice([{}, {"x_val": test, "y_val": [0] * 4}, {"ids": numbers}])
    np.savez(tmp_path / "a.npz", x_train=train, y_train=labels, x_test=test, y_test=labels, **extra)
    data = read_or_refused(tmp_path / "a.npz", ["one scale"])
    assert (data is None) == (kinds.count("unit floats") == 1)
    if data and data.has_pixels:
        assert_holds(data.test, numbers)
    elif data:
        torch.testing.assert_close(data.test.sample(4)[0].flatten(), torch.tensor(test).flatten())
    assert not data or all(name in summary(data) for name in extra)
