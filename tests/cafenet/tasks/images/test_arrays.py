import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from cafenet import InputError
from cafenet.tasks.images.batches import Batcher, cut_out, shift_and_mirror
from cafenet.tasks.images.sets import Streamed
from tests.support import load, pixels_and_labels, read_as_run, stripe_images, write_stripes

PIXELS, LABELS = stripe_images(96)


@pytest.mark.parametrize(
    "replaced",
    [
        {},
        {"x_train": PIXELS.transpose(0, 3, 1, 2)},
        {"x_train": PIXELS.astype(np.float64)},
        {"y_train": LABELS[:, None].astype(np.float32)},
        {"y_train": np.eye(3)[LABELS]},
        {"y_train": LABELS + 1, "y_test": np.arange(30) % 3 + 1},
    ],
)
def test_npz_files_read_alike_however_they_were_saved(tmp_path, replaced):
    pixels, labels = pixels_and_labels(load(write_stripes(tmp_path / "a.npz", **replaced)).train)
    assert np.array_equal(pixels, PIXELS)
    assert labels == LABELS.tolist()


@pytest.mark.parametrize(
    ("replaced", "cause"),
    [
        ({"y_train": LABELS[:50]}, "one class for each image"),
        ({"y_test": np.full(30, 7)}, "only the test labels have the class 7"),
        ({"x_train": np.full((96, 8, 8, 3), np.nan)}, "not finite"),
        ({"y_train": np.array([{}] * 96)}, "plain arrays"),
    ],
)
def test_a_faulty_npz_names_its_fault(tmp_path, replaced, cause):
    with pytest.raises(InputError, match=cause):
        load(write_stripes(tmp_path / "a.npz", **replaced))


@pytest.mark.parametrize(
    "as_item", [Image.fromarray, np.asarray, lambda pixels: torch.tensor(pixels).permute(2, 0, 1)]
)
def test_pictures_in_data_sets_get_our_preprocessing(as_item):
    items = [(as_item(pixels), label) for pixels, label in zip(PIXELS, LABELS, strict=True)]
    data = load((items, items[:9]))
    inputs, _ = next(Batcher([0.5] * 3, [0.25] * 3, torch.device("cpu")).plain(data.test, 9))
    expected = (torch.tensor(PIXELS[:9]).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    torch.testing.assert_close(inputs, expected)


def test_float_tensors_pass_as_they_are():
    floats = TensorDataset(torch.randn(12, 5, 4, 4), torch.arange(12) % 2)
    inputs, _ = next(
        Batcher([0.5], [0.25], torch.device("cpu")).plain(load((floats, floats)).test, 12)
    )
    assert torch.equal(inputs, floats.tensors[0])


def test_augmentation_is_a_crop_of_the_reflected_image():
    mirrored, generator = torch.arange(96) % 2 == 1, torch.Generator().manual_seed(0)
    changed = shift_and_mirror(torch.tensor(PIXELS), 2, mirrored, generator).numpy()
    padded, shifts = np.pad(PIXELS, [(0, 0), (2, 2), (2, 2), (0, 0)], "reflect"), set()
    for source, image, is_mirrored in zip(padded, changed, mirrored, strict=True):
        image = image[:, ::-1] if is_mirrored else image
        (shift,) = [
            (y, x) for y, x in np.ndindex(5, 5) if (source[y : y + 8, x : x + 8] == image).all()
        ]
        shifts.add(shift)
    assert len(shifts) > 20


def test_cutout_blanks_one_square_of_every_channel():
    blanked = cut_out(torch.ones(200, 3, 16, 16), 4, torch.Generator().manual_seed(0)) == 0
    assert (blanked == blanked[:, :1]).all()
    assert set(blanked[:, 0].sum((1, 2)).tolist()) <= {4, 6, 8, 9, 12, 16}


def float_sets():
    inputs, labels = torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255, torch.tensor(LABELS)
    return TensorDataset(inputs, labels), TensorDataset(inputs[:9].clone(), labels[:9])


def test_data_sets_are_told_apart_by_their_last_item():
    train, test = float_sets()
    before = load((train, test)).fingerprint
    train.tensors[0][-1] += 1
    assert load((train, test)).fingerprint != before


def test_arrays_above_the_memory_limit_stream(stripes):
    train = load(stripes, images={"memory_gb": 0}).train
    assert isinstance(train.examples, Streamed)
    assert np.array_equal(pixels_and_labels(train)[0], PIXELS)


@pytest.mark.parametrize("setting", [{"images.mean": [0.5] * 3}, {"images.size": 16}])
def test_floats_take_no_preprocessing_in_silence(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        read_as_run(setting, float_sets())


def test_a_network_for_pixels_is_not_judged_on_floats(cli, finished):
    np.savez("floats.npz", x=PIXELS.transpose(0, 3, 1, 2) / 255, y=LABELS)
    assert cli("evaluate", finished, "--data", "floats.npz").refuses("uint8")


def test_large_grey_images_suit_the_default_model():
    np.savez("grey.npz", x=stripe_images(15, side=72)[0][..., 0], y=LABELS[:15])
    recipe, data = read_as_run({"data": "grey.npz"})
    assert (recipe.model, data.shape) == ("torchvision:resnet18", (3, 72, 72))


def test_normalised_pixels_round_as_on_a_processor_without_fused_products():
    pixels = np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1)
    scale = 1 / (255 * np.float32(0.3))
    expected = pixels * scale + -255 * np.float32(0.4) * scale
    normalised = Batcher([0.4], [0.3], torch.device("cpu")).normalise(torch.tensor(pixels))
    assert normalised.flatten().tolist() == expected.flatten().tolist()
