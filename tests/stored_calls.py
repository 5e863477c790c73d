"""The calls with which release 0.1 wrote `format_1/calls/`. They must stay as they are."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

import cafenet
from tests.support import ROOT, batches_of, stripe_images, write_stripes

STORED = ROOT / "tests" / "format_1" / "calls"


class Residual(nn.Sequential):
    def forward(self, features):
        return features + super().forward(features)


def convnet():
    def block(inputs, outputs, kernel):
        convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
        return convolution, nn.BatchNorm2d(outputs), nn.ReLU()

    residual = Residual(*block(8, 8, 3), *block(8, 8, 1))
    pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*block(3, 8, 3), residual, *pooling, nn.Linear(8, 3))


def deberta():
    """Release 0.1 cut the channels within its heads, and not their number."""
    import transformers

    sizes = {"hidden_size": 16, "pooler_hidden_size": 16, "intermediate_size": 16}
    counts = {"num_attention_heads": 2, "num_hidden_layers": 1, "num_labels": 3}
    config = transformers.DebertaV2Config(
        vocab_size=12, max_position_embeddings=8, **sizes, **counts
    )
    return transformers.DebertaV2ForSequenceClassification(config)


def image_batches():
    pixels, labels = map(torch.tensor, stripe_images(96))
    return batches_of(pixels.permute(0, 3, 1, 2).contiguous() / 255, labels, size=24)


def token_batches():
    """A text's class is the remainder of its second token."""
    tokens = torch.tensor(np.random.default_rng(0).integers(1, 12, (96, 6)))
    return [{"input_ids": part, "labels": part[:, 1] % 3} for part in tokens.split(24)]


class Shrinking:
    def __init__(self, build, batches, **options):
        self.build, self.data, self.options = build, batches, options

    def model(self):
        model = self.build()
        model.load_state_dict(load_file(STORED / f"{self.build.__name__}.safetensors"))
        return model.eval()

    def __call__(self, out):
        batches = self.data()
        return cafenet.shrink(self.model(), batches, batches, out=out, quiet=True, **self.options)


class Running:
    def __init__(self, recipe, **options):
        self.recipe, self.options = recipe, options

    def model(self):
        """A folder builds the zoo's model by itself."""

    def data(self):
        return write_stripes(Path("stripes.npz"))

    def __call__(self, out):
        given = {"model": "vgg11@0.02", "data": self.data(), "budget": "60%"}
        return cafenet.run(self.recipe, out=out, quiet=True, **given, **self.options)


CALLS = {
    "budget": Shrinking(
        convnet,
        image_batches,
        budget="30%",
        epochs=10,
        baseline=True,
        settings={"shrink.stages": 3},
    ),
    "max-drop": Shrinking(convnet, image_batches, max_drop=5, epochs=2),
    "time-limit": Shrinking(convnet, image_batches, budget="50%", time_limit=5),
    "deberta": Shrinking(deberta, token_batches, budget="40%", epochs=3),
    "quick": Running("cifar10-quick"),
    "new-classifier": Running(
        None,
        weights=STORED / "two-classes.safetensors",
        settings={
            "images.validation_share": 0.25,
            "supernet": {"epochs": 1, "batch_size": 24},
            "search": {"stages": 1, "population": 4, "generations": 1, "finalists": 2},
            "retrain": {"epochs": 2, "batch_size": 24, "distill": 0.5},
        },
    ),
}


def outputs_of(model, name):
    """On the first three examples of a call's data."""
    with torch.no_grad():
        if name == "deberta":
            return model(input_ids=token_batches()[0]["input_ids"][:3]).logits
        return model(image_batches()[0][0][:3])
