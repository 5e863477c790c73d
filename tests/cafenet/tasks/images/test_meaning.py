"""What a user gave is used as it was meant, or named."""

import multiprocessing
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

from cafenet import InputError
from cafenet.tasks.images import sets
from tests.support import (
    load,
    read_as_run,
    stripe_images,
    stripe_sets,
    write_stripe_folder,
    write_stripes,
)


def prepared(data, settings=None):
    return read_as_run(settings, data, quiet=False)


def twice(inputs, labels):
    return (list(zip(inputs, labels, strict=True)),) * 2


def test_the_summary_says_what_was_read(capsys):
    prepared(stripe_sets())
    assert capsys.readouterr().err.splitlines() == [
        "Read 48 training examples and 12 test examples, of shape 3x8x8; uint8 from 0 to 245.",
        "3 classes: 0 16+4, 1 16+4, 2 16+4.",
    ]


PIXELS, LABELS = stripe_images(12)
FLOATS = torch.randn(12, 3, 8, 8)
NAMED = {
    "3 parts": (([(*item, 0.5) for item in stripe_sets()[0]],) * 2, {}),
    "4 channels.*alpha": (twice(np.tile(PIXELS[..., :2], 2), LABELS), {}),
    r"augment\.cutout goes unused": (twice(FLOATS, LABELS), {"augment.cutout": 2}),
    "if they hold positions": (twice(PIXELS, torch.rand(12, 4)), {"augment.flip": True}),
    "test set is constant": ((twice(FLOATS, LABELS)[0], twice(0 * FLOATS, LABELS)[0]), {}),
    "on different": ((twice(FLOATS, LABELS)[0], twice(FLOATS.abs(), LABELS)[0]), {}),
    "nearly black": (twice(PIXELS // 16, LABELS), {}),
    "resized and cropped": (twice(PIXELS, torch.rand(12, 4)), {"images.size": 6}),
    "test_share goes unused": (stripe_sets(), {"images.test_share": 0.5}),
    "different scales": ((twice(FLOATS, LABELS)[0], twice(255 * FLOATS, LABELS)[0]), {}),
}
MASKS = [Image.fromarray(each[..., 0] // 128) for each in PIXELS]
REFUSED = {
    r"augment\.flip moves the images": (twice(PIXELS, MASKS), {"augment.flip": True}),
    r"augment\.crop moves the images": (twice(PIXELS, MASKS), {"augment.crop": 1}),
    "Divide them by 255": (stripe_sets(), {"images.mean": [120.0] * 3, "images.std": [60.0] * 3}),
    "item 1 .*label has shape": (twice(PIXELS, [np.zeros((1 + each, 4)) for each in LABELS]), {}),
    "item 0 .*NaN": (twice(FLOATS.log(), LABELS), {}),
}


@pytest.mark.parametrize("cause", NAMED)
def test_what_may_not_be_meant_gets_a_warning(cause):
    with pytest.warns(UserWarning, match=cause):
        prepared(*NAMED[cause])


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_meant_is_refused(cause):
    with pytest.raises(InputError, match=cause):
        prepared(*REFUSED[cause])


@pytest.mark.filterwarnings("error")
def test_ordinary_masks_and_floats_get_no_warning():
    assert prepared(twice(PIXELS, MASKS))[1].train.sample(12)[1].shape == (12, 8, 8)
    assert not prepared(twice(FLOATS, LABELS))[0].augment.flip


def test_four_bands_are_kept_or_refused_but_never_resized_as_alpha():
    bands = np.tile(stripe_images(96)[0][..., :2], 2)
    path = write_stripes("a.npz", x_train=bands, x_test=bands[:30])
    assert load(path).shape == (4, 8, 8)
    with pytest.raises(InputError, match="4-channel"):
        load(path, images={"size": 6})


def test_a_random_transform_is_drawn_again_for_each_batch():
    class Noisy(list):
        def __getitem__(self, index):
            pixels, label = super().__getitem__(index)
            return pixels // np.random.randint(1, 9), label

    train, test = stripe_sets()
    examples = load((Noisy(train), test)).train.examples
    first, second = examples.fetch([sets.BatchIndices(torch.arange(8), seed) for seed in (1, 2)])
    assert not torch.equal(first[0], second[0])
    assert isinstance(load((train, test)).train.examples, sets.InMemory)


@pytest.mark.parametrize(("method", "has_workers"), [("fork", True), ("spawn", False)])
def test_workers_start_unasked_only_where_processes_fork(method, has_workers, monkeypatch):
    asked = []
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda **_: method)
    monkeypatch.setattr(sets, "DataLoader", lambda *_, **options: asked.append(options) or [])
    list(sets.Streamed([], None).fetch([sets.BatchIndices(torch.arange(10_000))]))
    assert bool(asked[0]["num_workers"]) == has_workers


def test_a_cached_batch_is_let_go_before_the_next_but_one_is_read():
    alive = []

    class Watched:
        def fetch(self, requests):
            for _ in requests:
                assert sum(each() is not None for each in alive) <= 1
                alive.append(weakref.ref(inputs := torch.zeros(1)))
                yield inputs, torch.zeros(1)

    assert len(sets.InMemory.of(Watched(), torch.arange(2000))) == 8


def test_input_past_the_limits_is_refused_by_its_cause(tmp_path, monkeypatch):
    root = write_stripe_folder(tmp_path / "pictures")
    limits = {
        "PIL.Image.MAX_IMAGE_PIXELS": (root, "too large"),
        "cafenet.tasks.images.layout.MAX_FILES": (root, "limit of 10 files"),
        "cafenet.tasks.images.npz.MAX_BYTES": (write_stripes("a.npz"), "unpacks to over"),
    }
    for limit, (source, cause) in limits.items():
        with monkeypatch.context() as patch:
            patch.setattr(limit, 10)
            with pytest.raises(InputError, match=cause):
                load(source)
