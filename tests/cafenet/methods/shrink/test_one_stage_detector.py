"""A tiny detector with the habits of the YOLO family."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cafenet


class Halves(nn.Module):
    """An exporter may run `by_split` in place of `forward`."""

    def __init__(self):
        super().__init__()
        self.half_width, self.patience = 16, 16
        self.expand, self.mix = nn.Conv2d(3, 32, 3, 4, 1), nn.Conv2d(16, 16, 3, padding=1)

    def forward(self, images):
        return self._joined(*self.expand(images).relu().chunk(2, 1))

    def by_split(self, images):
        return self._joined(*self.expand(images).relu().split(self.half_width, 1))

    def _joined(self, first, second):
        return torch.cat([first, self.mix(second).relu()], 1)


class Criterion:
    def __init__(self, gain):
        self.gain = gain

    def __call__(self, maps, batch):
        errors = F.mse_loss(maps.mean(2)[batch["owners"].long()], batch["boxes"], reduction="none")
        return self.gain * errors.mean(0), {"total": errors.mean().detach()}


class Detector(nn.Module):
    """It returns its loss for a whole batch, decodes in eval mode, and caches what it can."""

    def __init__(self):
        super().__init__()
        self.body, self.head = Halves(), nn.Conv2d(32, 4, 1)
        self.gain, self.criterion, self.shape = 1.0, None, None

    def forward(self, given):
        if isinstance(given, dict):
            self.criterion = self.criterion or Criterion(self.gain)
            outputs = self.forward(given["images"])
            return self.criterion(outputs if self.training else outputs[1], given)
        maps = self.head(self.body(given)).flatten(2)
        if self.training:
            return maps
        if self.shape != maps.shape:
            self.shape, self.anchors = maps.shape, torch.arange(maps.shape[2])
        return maps.sigmoid() + self.anchors, maps


def batch_of(owners):
    """The boxes of all images are in one table, which comes before them."""
    images = torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8)
    return {"owners": torch.tensor(owners), "boxes": torch.rand(len(owners), 4), "images": images}


def own_loss(model, batch):
    return model(batch | {"images": batch["images"] / 255})[0].sum()


@pytest.fixture(scope="module")
def shrunk():
    torch.manual_seed(0)
    model, train = Detector(), [batch_of([0.0, 1, 1, 2, 3, 3]) for _ in range(4)]
    val = [batch_of([0.0, 0, 0])]
    with warnings.catch_warnings(action="error"):  # None of a constant `val`, for its owners.
        return cafenet.shrink(model, train, val, budget="50%", batch_loss=own_loss, epochs=2)


def test_the_network_within_a_models_own_loss_is_what_is_counted(shrunk):
    assert shrunk.original.flops == 16 * (27 * 32 + 144 * 16 + 32 * 4)
    assert shrunk.small.flops <= shrunk.original.flops / 2


def test_a_size_that_only_another_method_splits_by_follows(shrunk):
    body, images = pickle.loads(pickle.dumps(shrunk.model)).body, torch.rand(2, 3, 16, 16)
    assert body.half_width < body.patience == 16
    assert torch.equal(body.by_split(images), body(images))


def test_the_result_builds_its_criterion_anew(shrunk):
    model, batch = copy.deepcopy(shrunk.model), batch_of([0.0, 2])
    model.gain = 0.0
    assert own_loss(model, batch) == 0


def test_anchors_that_are_cached_by_shape_leave_the_batch_size_free(shrunk):
    assert shrunk.export("small.pt2").inputs == {"input": ["batch", 3, 16, 16]}
    images = torch.rand(5, 3, 16, 16)
    boxes = torch.export.load("small.pt2").module()(images)[0]
    torch.testing.assert_close(boxes, shrunk.model(images)[0])


@pytest.mark.parametrize(
    ("model", "way_out"),
    [(Detector(), "give batch_loss="), (Detector().requires_grad_(False), r"requires_grad_\(\)")],
)
def test_the_first_mistakes_name_their_way_out(model, way_out):
    batches = [batch_of([0.0, 1])]
    with pytest.raises(cafenet.InputError, match=way_out):
        cafenet.shrink(model, batches, batches, budget="50%")
