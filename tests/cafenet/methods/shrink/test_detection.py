"""Detectors: lists of images, losses in train mode alone, and choices in the middle of a pass."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from torchmetrics.detection import MeanAveragePrecision
from torchvision.ops import StochasticDepth

import cafenet
from tests.detectors import backbone, faster_rcnn, retinanet, squares, ssdlite, summed_losses
from tests.support import conv, read_json, shrink

ONE_CUT = {"shrink.stages": 1}


def mean_ap(model, batches):
    metric = MeanAveragePrecision(iou_thresholds=[0.1])
    metric.warn_on_many_detections = False
    for images, targets in batches:
        metric.update(model(images), targets)
    return metric.compute()["map"]


def shrunk(model, train, **options):
    usual = {"batch_loss": summed_losses, "settings": ONE_CUT, "epochs": 0}
    return shrink(model, train, **usual | options)


class Idle(nn.Module):
    """A costly block that adds next to nothing, and in training only at times."""

    def __init__(self):
        super().__init__()
        self.branch, self.drop = conv(16, 16, 5), StochasticDepth(0.5, "row")

    def forward(self, x):
        return x + 1e-4 * self.drop(self.branch(x))


@pytest.mark.parametrize("epochs", [0, 1])
@pytest.mark.parametrize("build", [ssdlite, retinanet, faster_rcnn])
@torch.no_grad()
def test_a_detector_loses_channels_and_an_idle_block(build, epochs):
    model, train = build(backbone(Idle())).eval(), squares(3)
    out = None if epochs else "run"
    options = {"budget": "20%", "epochs": epochs, "settings": ONE_CUT | {"device": "cpu"}}
    result = shrunk(model, train, evaluate=mean_ap, out=out, **options)
    small, images = result.model, train[0][0]

    assert len(small.backbone) == 2
    assert small.backbone[0][0].out_channels * small.backbone[1][0].out_channels < 16 * 16
    assert not any(module.training for module in small.modules())
    assert result.small.metric == mean_ap(small, train)
    # The small model's own proposals may be more or fewer than those that were counted.
    for each in [result.original] if build is faster_rcnn else [result.original, result.small]:
        with FlopCounterMode(display=False) as counter:
            each.model(images)
        assert each.flops == pytest.approx(counter.get_total_flops() / 2 / len(images), rel=1e-3)
    if out:
        assert_close(cafenet.load(out, model=model)(images), small(images))
        assert read_json("run/result.json")["input"]["shape"] == [3, 32, 32]
        assert not any(each.any() for name, each in small.named_buffers() if "mean" in name)


def test_the_train_mode_of_the_loss_drops_no_block_at_random():
    model, train = ssdlite(backbone(StochasticDepth(0.9, "row"))), squares(2)
    steady = copy.deepcopy(model).eval()
    steady.training = True
    loss = sum(summed_losses(steady, batch).item() for batch in train) / len(train)
    assert shrunk(model, train).original.metric == pytest.approx(-loss)


@torch.no_grad()
def test_the_head_is_refitted_on_the_originals_proposals():
    """Its hidden layer can lose half without harm, while the RPN's cut moves all proposals."""
    head = nn.Sequential(nn.Flatten(), nn.Linear(64, 2), nn.Linear(2, 16))
    model = faster_rcnn(backbone(), head).eval()
    for weight in (each for each in model.parameters() if each.ndim > 1):
        nn.init.kaiming_normal_(weight)
    model.rpn.head.bbox_pred.weight /= 10
    train, fixed = squares(4), ["backbone", "roi_heads.box_head.1"]
    settings = ONE_CUT | {"space.freeze": fixed, "space.min_ratio": 0.5}
    small = shrunk(model, train, budget="params=4.38k", settings=settings).model

    assert small.roi_heads.box_head[2].out_features == small.rpn.head.cls_logits.in_channels == 8
    hidden = torch.randn(32, 2)
    scores, wanted = (
        each.roi_heads.box_predictor(each.roi_heads.box_head[2](hidden))[0]
        for each in (small, model)
    )
    assert (scores - wanted).norm() < 0.01 * wanted.norm()


class Pyramid(nn.Module):
    """One head for two levels, which show it different features."""

    def __init__(self, *head):
        super().__init__()
        self.head = nn.Sequential(*head)

    def forward(self, x):
        is_first = torch.arange(8, device=x.device) < 4
        return torch.cat([self.head(x * is_first), self.head(x * ~is_first)], dim=1)


@torch.no_grad()
def test_a_shared_head_is_refitted_on_all_its_levels():
    model = Pyramid(nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 3))
    train = [(torch.randn(64, 8), torch.randn(64, 6)) for _ in range(4)]
    settings = ONE_CUT | {"space.min_ratio": 0.5, "precision": "fp32"}
    options = {"loss": F.mse_loss, "epochs": 0, "settings": settings}
    small = shrink(model, train, budget="0.304k", **options).model
    unseen = torch.randn(64, 8)
    assert_close(small(unseen), model(unseen), atol=0.01, rtol=0)


@torch.no_grad()
def test_a_shared_norm_gets_the_mean_of_all_its_levels():
    model = Pyramid(nn.BatchNorm1d(8), nn.Linear(8, 16), nn.Linear(16, 3))
    net, inputs = cafenet.Supernet(model, torch.ones(2, 8)), torch.randn(32, 8) + 3
    net.calibrate(inputs.split(16), net.uniform(1.0))
    assert_close(net.model.head[0].running_mean, inputs.mean(dim=0) / 2)


def test_the_heads_norm_is_measured_on_the_regions_that_it_trains_on():
    """With one proposal, training adds the true box to it, and eval mode does not."""
    head = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 16))
    model, train = faster_rcnn(backbone(), head), squares(2, size=4)
    model.rpn._post_nms_top_n = {"training": 1, "testing": 1000}
    small = shrunk(model, train, epochs=1).model

    measured, means = small.roi_heads.box_head[1].running_mean.clone(), []
    small.train().roi_heads.box_head[0].register_forward_hook(
        lambda *call: means.append(call[-1].mean(dim=0))
    )
    for batch in train:
        small(*batch)
    assert_close(measured, sum(means) / len(means))


def test_a_last_batch_of_one_large_image_is_refused_before_training():
    model, train = ssdlite(backbone(nn.AdaptiveAvgPool2d(1))), squares(2)
    train.append(([torch.rand(3, 64, 64)], train[1][1][:1]))
    with pytest.raises(cafenet.InputError, match="drop_last"):
        shrunk(model, train, epochs=1)


def test_boxes_are_not_rounded_to_bf16_unless_that_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    is_cast = set()

    def watched_loss(model, batch):
        is_cast.add(torch.is_autocast_enabled("cpu"))
        return summed_losses(model, batch)

    settings = ONE_CUT | {"device": "cpu"}
    shrunk(ssdlite(backbone()), squares(2), batch_loss=watched_loss, epochs=1, settings=settings)
    assert is_cast == {False}


def test_a_head_that_gets_no_region_is_not_taken_as_free_in_silence():
    model = faster_rcnn(backbone())
    model.rpn.score_thresh = 0.99
    with pytest.warns(UserWarning, match="roi_heads.box_head.fc6 no region"):
        shrunk(model, squares(2))
