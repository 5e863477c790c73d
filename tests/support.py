"""Small models, small data and the checks that several test files share."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import cafenet
from cafenet.engine.distributed import Ranks
from cafenet.engine.trainer import Trainer
from cafenet.methods.request import Request
from cafenet.progress import Progress
from cafenet.recipes.reading import flatten, validate
from cafenet.tasks.data_file import UserData
from cafenet.tasks.dry_run import dry_run
from cafenet.tasks.images.loading import load_data
from cafenet.tasks.images.settings import read_images
from cafenet.tasks.loader import Loader
from experiments.cut_check import counted_flops, cut_error, difference, randomise

ROOT = Path(__file__).parent.parent
TINY = ROOT / "tests" / "tiny.toml"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def refuses(self, *causes):
        assert self.status == 2, self
        assert self.err.count("Error: ") == 1, self.err
        assert "Training" not in self.err
        for cause in causes:
            assert str(cause) in self.err, self.err
        return True


def stripe_images(count, seed=0, side=8):
    """Three classes that a mirror keeps apart: noise with rows, with columns, or alone."""
    labels = np.arange(count) % 3
    pixels = np.random.default_rng(seed).integers(0, 96, (count, side, side, 3), dtype=np.uint8)
    pixels[labels == 0, ::2] += 150
    pixels[labels == 1, :, ::2] += 150
    return pixels, labels


def write_stripes(path, **replaced):
    (x_train, y_train), (x_test, y_test) = stripe_images(96), stripe_images(30, seed=1)
    arrays = {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}
    np.savez(path, **arrays | replaced)
    return path


def load(source, **settings):
    return load_data(source, validate(flatten(settings)), Progress(quiet=True))


def pixels_and_labels(part):
    inputs, labels = part.sample(len(part))
    return inputs.numpy(), labels.tolist()


def image_task(images, labels, validation=None):
    """Of one batch of float inputs, with the cross-entropy."""
    train, val = (
        Loader([(each, labels)], name, torch.device("cpu"))
        for name, each in (("train", images), ("val", images if validation is None else validation))
    )
    classes = nn.Linear(images[0].numel(), int(labels.max()) + 1)
    options = {"calibration_examples": 1, "seed": 0, "is_trained": False, "trains": False}
    model = nn.Sequential(nn.Flatten(), classes)
    return dry_run(model, train, val, UserData(), **options, deadline=None, ranks=Ranks())


def read_as_run(settings=None, source=None, quiet=True):
    """The recipe and the data that `run` makes of these."""
    request = Request(settings or {}, images=source)
    settings, data = read_images(request.settings(), "run", source, Progress(quiet))
    return validate(settings), data


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def file_contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def conv(inputs, outputs, kernel=1, **options):
    layer = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU())


class Wired(nn.Module):
    """`first` makes 16 channels, `wiring(self, x)` makes `width`, and `last` reads those."""

    def __init__(self, wiring, width=16, **parts):
        super().__init__()
        self.wiring, self.first = wiring, conv(3, 16, 3)
        for name, part in parts.items():
            setattr(self, name, part)
        self.last, self.head = conv(width, 24), nn.Linear(24, 5)

    def forward(self, images):
        return self.head(self.last(self.wiring(self, self.first(images))).mean((2, 3)))


def chain(*widths):
    layers = [conv(inputs, outputs, 3) for inputs, outputs in pairwise(widths)]
    pooling = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, *pooling, nn.Linear(widths[-1], 3))


def searchable_layers(net):
    return {layer for group in net.groups for layer in group.layers}


@torch.no_grad()
def assert_right_cuts(model, example, seeds=(0, 1), **options):
    """Costs against torch's count; outputs against the full model with dropped weights zeroed."""
    net = randomise(cafenet.Supernet(model, example, **options))
    example = example.double()
    for seed in seeds:
        widths = net.sample(seed)
        small = net.extract(widths).eval()
        assert net.flops(widths) * len(example) == counted_flops(small, example)
        assert net.params(widths) == sum(parameter.numel() for parameter in small.parameters())
        # Zeroing a channel is not dropping it where a layer normalises across channels.
        unmixed = widths | {group.name: group.max_width for group in net.groups if group.mixed}
        for training in (True, False):
            net.train(training)
            for pattern in range(net.patterns):
                extracted = net.extract(widths, pattern)(example)
                assert difference(extracted, net(example, widths, pattern)) < 1e-9
                assert cut_error(net, example, unmixed, pattern) < 1e-7
    return net


def write_stripe_folder(root):
    """As BMP, whose bytes depend on no compressor."""
    for number, (pixels, label) in enumerate(zip(*stripe_images(60), strict=True)):
        folder = root / ("rows", "columns", "noise")[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.bmp")
    return root


class Encoder(nn.Module):
    """A transformer over the rows of an image, whose heads format 1's tracer could not cut."""

    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.out = nn.Linear(24, 8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.mlp = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
        self.head, self.num_heads, self.head_dim = nn.Linear(8, 3), 4, 2

    def forward(self, images):
        x = self.embed(images.transpose(1, 2).flatten(2))
        heads = self.qkv(x).view(*x.shape[:2], 3, self.num_heads, self.head_dim)
        attended = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return self.head((x + self.mlp(x)).mean(1))


def stripe_sets():
    """A training set and a test set of (uint8 image, label), as a user would pass them."""
    return tuple(list(zip(*stripe_images(*each), strict=True)) for each in ((48, 0), (12, 1)))


def mlp(*widths):
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def batches_of(inputs, labels, size=32):
    return list(zip(inputs.split(size), labels.split(size), strict=True))


def blobs(count=128, seed=0):
    """Batches of 8 features, whose class is the largest of the first three."""
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return batches_of(inputs, inputs[:, :3].argmax(dim=1))


def shrink(model, train, val=None, **options):
    usual = {"budget": "50%", "epochs": 1, "quiet": True}
    return cafenet.shrink(model, train=train, val=train if val is None else val, **usual | options)


class Killed(BaseException):
    pass


def kill_at(count, monkeypatch):
    """Once, in place of that step. The list gets each step's number within its training."""
    steps, take_step = [], Trainer.take_step

    def dying(trainer, *arguments):
        steps.append(trainer.steps_done)
        if len(steps) == count:
            raise Killed
        return take_step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "take_step", dying)
    return steps


def torchrun(*arguments, **variables):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    interface = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*launcher, *loopback, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | interface | variables, capture_output=True, text=True, timeout=200
    )
