import json

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

import cafenet
from tests.support import batches_of, blobs, conv, mlp, shrink


class Tagger(nn.Module):
    """Several inputs by name, a dict of outputs, and a loss only where it gets labels."""

    def __init__(self):
        super().__init__()
        self.embedding, self.body = nn.Embedding(10, 8), mlp(8, 32, 3)

    def forward(self, tokens, mask, labels=None):
        scores = self.body(self.embedding(tokens)) * mask[..., None]
        outputs = {"logits": scores.sum(1), "scores": scores}
        if labels is not None:
            outputs["loss"] = F.cross_entropy(outputs["logits"], labels)
        return outputs


def sentences(count, length):
    tokens = torch.randint(10, (count, length))
    return {"tokens": tokens, "mask": (tokens > 1).float(), "labels": tokens[:, 0] % 3}


def test_named_inputs_of_any_batch_size_and_length():
    model, batches = Tagger(), [sentences(16, length) for length in (4, 6, 5)]
    result = shrink(model, batches, epochs=0, out="a")
    export = cafenet.export("a", "a.onnx", model=model)
    assert export.inputs == {"tokens": ["batch", "sequence"], "mask": ["batch", "sequence"]}
    session, new = onnxruntime.InferenceSession("a.onnx"), sentences(5, 17)
    del new["labels"]
    expected = result.model(**new)
    outputs = session.run(list(expected), {key: each.numpy() for key, each in new.items()})
    torch.testing.assert_close(list(map(torch.from_numpy, outputs)), list(expected.values()))
    card = json.loads(session.get_modelmeta().custom_metadata_map["cafenet.json"])
    assert (card["input"]["mean"], card["input"]["std"]) == (None, None)

    loaded = torch.export.load(result.export("a.pt2").path)
    torch.testing.assert_close(loaded.module()(**new), expected)
    assert loaded.example_inputs is None
    for target in ("a", "a.onnx", "a.pt2"):
        assert cafenet.evaluate(target, batches, model=model) == pytest.approx(result.small.metric)


def test_a_lower_resolution_is_exported_stated_and_evaluated_as_it_was_measured():
    model = nn.Sequential(conv(3, 8, 3), nn.Conv2d(8, 2, 3, stride=2, padding=1)).eval()
    images = torch.randn(32, 3, 16, 24)
    batches = batches_of(images, model(images).detach(), 16)
    options = {"budget": "25%", "dimensions": ["resolution"], "loss": F.mse_loss}
    result = shrink(model, batches, epochs=0, out="a", **options)
    assert (result.original.input_shape, result.small.input_shape) == ((3, 16, 24), (3, 8, 12))
    assert "images of 8x12 pixels, in place of 16x24" in str(result)
    assert result.export("a.pt2").inputs == {"input": ["batch", 3, 8, 12]}
    card = {"cafenet.json": ""}
    torch.export.load("a.pt2", extra_files=card)
    assert json.loads(card["cafenet.json"])["input"]["resized_from"] == [3, 16, 24]
    for target in ("a", "a.pt2"):
        value = cafenet.evaluate(target, batches, model=model, loss=F.mse_loss)
        assert value == pytest.approx(result.small.metric, rel=1e-4)


def test_a_detector_takes_no_targets_and_is_evaluated_on_all_images():
    backbone = nn.Sequential(nn.AvgPool2d(4), conv(3, 8, 3))
    backbone.out_channels = 8
    model = FasterRCNN(
        backbone,
        min_size=32,
        rpn_anchor_generator=AnchorGenerator(((16,),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        box_head=nn.Sequential(nn.Flatten(), nn.Linear(32, 16), nn.ReLU()),
        box_predictor=FastRCNNPredictor(16, 2),
        box_detections_per_img=1,
    )
    target = {"boxes": torch.tensor([[4.0, 4, 20, 20]]), "labels": torch.tensor([1])}
    batches = [(list(torch.rand(2, 3, 32, 32)), [target, target])]

    def summed_scores(model, batches):
        return sum(each["scores"].sum() for images, _ in batches for each in model(images)).item()

    result = shrink(
        model,
        batches,
        batch_loss=lambda model, batch: sum(model(*batch).values()),
        evaluate=summed_scores,
        budget="90%",
        epochs=0,
        settings={"shrink.stages": 1, "shrink.refit_passes": 0},
    )
    assert result.export("a.onnx").inputs == {"images_0": [3, 32, 32]}
    value = cafenet.evaluate("a.onnx", batches, evaluate=summed_scores)
    assert value == pytest.approx(result.small.metric, rel=1e-4)
    assert value > 0


class Conditional(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.body = nn.Embedding(3, 8), mlp(8, 32, 3)

    def forward(self, inputs, turn, labels=None):
        return self.body(inputs if labels is None else inputs + self.embedding(labels)) @ turn


def test_labels_that_are_read_stay_and_a_shared_tensor_is_no_batch():
    def summed(model, batches):
        return sum(model(x, labels=y, turn=torch.eye(3).to(x)).sum().item() for x, y in batches)

    def batch_loss(model, batch):
        return model(batch[0], torch.eye(3).to(batch[0]), batch[1]).square().mean()

    result = shrink(Conditional(), blobs(), batch_loss=batch_loss, evaluate=summed, epochs=0)
    rows = {name: shape[0] for name, shape in result.export("a.pt2").inputs.items()}
    assert rows == {"inputs": "batch", "turn": 3, "labels": "batch"}
    assert cafenet.evaluate("a.pt2", blobs(), evaluate=summed) == pytest.approx(result.small.metric)


def test_an_evaluation_says_what_it_omits_or_ignores():
    def batch_loss(model, batch):
        return F.cross_entropy(model(-batch[0]), batch[1])

    model = mlp(8, 32, 3)
    file = shrink(model, blobs(), batch_loss=batch_loss, epochs=0).export("a.safetensors")
    with pytest.warns(UserWarning, match="batch_loss of your own"):
        cafenet.evaluate(file, blobs(), model=model)
    with pytest.raises(cafenet.InputError, match="one network"):
        cafenet.evaluate(file, blobs(), model=model, network="uniform")


def test_a_16_bit_model_is_evaluated_on_16_bit_batches():
    model, batches = mlp(8, 32, 3).bfloat16(), [(x.bfloat16(), y) for x, y in blobs()]
    result = shrink(model, batches, epochs=0)
    for file in map(result.export, ("a.pt2", "a.safetensors")):
        assert cafenet.evaluate(file, batches, model=model) == result.small.metric
