"""One model for each way in which operations tie channels together."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import Wired, assert_right_cuts, conv, searchable_layers


def through(layer, width=16):
    return Wired(lambda m, x: m.a(x), width, a=layer)


def added_in_place(m, x):
    y = m.b(m.a(x)).clone()
    y += x
    return y


def gated_halves(m, x):
    value, gate = m.a(x).chunk(2, dim=1)
    return value * gate.sigmoid()


def split_and_rejoined(m, x):
    kept, passed, third = m.a(x).split(x.shape[1], dim=1)
    return torch.cat([third, m.b(passed), kept + x], dim=1)


def excited(m, x):
    gate = m.b(m.a(x.mean((2, 3))).relu()).sigmoid()
    return x * gate[:, :, None, None]


def shuffled(m, x):
    y = m.a(x)
    return y.reshape(len(y), 4, -1, *y.shape[2:]).swapaxes(1, 2).flatten(1, 2)


def on_tokens(m, x):
    tokens = x.flatten(2).mT
    tokens = tokens + m.scale * m.b(F.gelu(m.a(m.norm(tokens))))
    return tokens.mT.unflatten(2, x.shape[2:])


def attended(m, x):
    tokens = m.a(x.flatten(2).mT)
    return tokens.mT.reshape(x.shape)


def attended_by_hand(m, x):
    query, key, value = (layer(x).flatten(2) for layer in (m.query, m.key, m.a))
    return (value @ (query.mT @ key).softmax(-1)).unflatten(2, x.shape[2:])


def flattened(m, x):
    return m.a(torch.cat([x, m.b(x)], 1)[:, :, :2, :2].flatten(1))[:, :, None, None]


def literally_viewed(m, x):
    return m.b(m.a(x).view(-1, 8 * 36))[:, :, None, None]


def tied_weights():
    model = Wired(lambda m, x: m.b(m.c(m.a(x))), a=conv(16, 16), b=conv(16, 16), c=nn.Tanh())
    model.b[0].weight = model.a[0].weight
    return model


# Each kind: the model, and the layers besides `last.0` whose width must be searchable.
KINDS = {
    "sum in place": (
        lambda: Wired(added_in_place, a=conv(16, 24), b=conv(24, 16)),
        "first.0 a.0 b.0",
    ),
    "product": (
        lambda: Wired(lambda m, x: m.a(x) * m.b(x), 32, a=conv(16, 32), b=conv(16, 32)),
        "first.0 a.0 b.0",
    ),
    "concatenation with repeats": (
        lambda: Wired(
            lambda m, x: m.norm(torch.cat([x, x, m.a(x), x], 1)),
            72,
            a=conv(16, 24),
            norm=nn.BatchNorm2d(72),
        ),
        "first.0 a.0",
    ),
    "concatenation, then depthwise": (
        lambda: Wired(
            lambda m, x: m.b(torch.cat([m.a(x), x], 1)),
            40,
            a=conv(16, 24),
            b=conv(40, 40, 3, groups=40),
        ),
        "first.0 a.0 b.0",
    ),
    "concatenation added to one layer": (
        lambda: Wired(
            lambda m, x: torch.cat([m.a(x), x], 1) + m.b(x), 40, a=conv(16, 24), b=conv(16, 40)
        ),
        "first.0 a.0 b.0",
    ),
    "concatenation along the rows": (
        lambda: Wired(lambda m, x: torch.cat([x, m.a(x)], 2), a=conv(16, 16)),
        "first.0 a.0",
    ),
    "chunks": (lambda: Wired(gated_halves, 24, a=conv(16, 48)), "first.0 a.0"),
    "glu": (lambda: through(nn.Sequential(nn.Conv2d(16, 48, 1), nn.GLU(1)), 24), "first.0 a.0"),
    "split, then concatenation": (
        lambda: Wired(split_and_rejoined, 56, a=conv(16, 48), b=conv(16, 24)),
        "first.0 a.0 b.0",
    ),
    "half by a slice": (lambda: Wired(lambda m, x: x[:, x.shape[1] // 2 :], 8), "first.0"),
    "stack": (
        lambda: Wired(lambda m, x: torch.stack([x, m.a(x)], 1).amax(1), a=conv(16, 16)),
        "first.0 a.0",
    ),
    "layer used twice": (
        lambda: Wired(
            lambda m, x: torch.cat([m.b(x), m.b(m.a(x))], 1), 48, a=conv(16, 16), b=conv(16, 24)
        ),
        "first.0 a.0 b.0",
    ),
    "tied weights": (tied_weights, "first.0 a.0 b.0"),
    "one-channel gate": (lambda: Wired(lambda m, x: x * m.a(x), a=conv(16, 1)), "first.0"),
    "gate from a channel mean": (
        lambda: Wired(lambda m, x: x * x.mean(1, keepdim=True)),
        "first.0",
    ),
    "squeeze and excite": (
        lambda: Wired(excited, a=nn.Linear(16, 8), b=nn.Linear(8, 16)),
        "first.0 a b",
    ),
    "shuffle by reshapes": (lambda: Wired(shuffled, 32, a=conv(16, 32)), "first.0"),
    "shuffle by the layer": (lambda: through(nn.ChannelShuffle(2)), "first.0"),
    "channels last": (
        lambda: Wired(
            on_tokens,
            norm=nn.LayerNorm(16),
            a=nn.Linear(16, 32),
            b=nn.Linear(32, 16),
            scale=nn.Parameter(torch.ones(16)),
        ),
        "first.0 a b",
    ),
    "attention layer": (
        lambda: Wired(attended, a=nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)),
        "a.linear1",
    ),
    "attention by hand": (
        lambda: Wired(attended_by_hand, 24, query=conv(16, 8), key=conv(16, 8), a=conv(16, 24)),
        "first.0 query.0 key.0 a.0",
    ),
    "padded channels": (
        lambda: Wired(
            lambda m, x: m.b(m.a(x)) + F.pad(x, (0, 0, 0, 0, 0, 8)),
            24,
            a=conv(16, 32),
            b=conv(32, 24),
        ),
        "a.0",
    ),
    "branch on the image size": (
        lambda: Wired(
            lambda m, x: m.a(F.avg_pool2d(x, 2) if x.shape[-1] > 4 else x), a=conv(16, 16)
        ),
        "first.0 a.0",
    ),
    "branch on the mode": (
        lambda: Wired(lambda m, x: x + m.a(x) if m.training else x, a=conv(16, 16)),
        "first.0 a.0",
    ),
    "flattened concatenation": (
        lambda: Wired(flattened, a=nn.Linear(160, 16), b=conv(16, 24)),
        "first.0 a b.0",
    ),
    "literal view": (
        lambda: Wired(literally_viewed, a=conv(16, 8), b=nn.Linear(288, 16)),
        "first.0 b",
    ),
    "grouped": (lambda: through(conv(16, 48, 3, groups=4), 48), "first.0 a.0"),
    "depth multiplier": (lambda: through(conv(16, 48, 3, groups=16), 48), "first.0 a.0"),
    "transposed": (lambda: through(nn.ConvTranspose2d(16, 24, 2, 2), 24), "first.0 a"),
    "transposed and grouped": (
        lambda: through(nn.ConvTranspose2d(16, 24, 2, 2, groups=2), 24),
        "first.0 a",
    ),
    "transposed and depthwise": (
        lambda: through(nn.ConvTranspose2d(16, 16, 2, 2, groups=16)),
        "first.0 a",
    ),
    "same padding": (
        lambda: through(nn.Conv2d(16, 24, 3, padding="same", dilation=2), 24),
        "first.0 a",
    ),
    "group norm": (lambda: through(nn.GroupNorm(2, 16)), "first.0"),
    "instance norm": (lambda: through(nn.InstanceNorm2d(16, affine=True)), "first.0"),
    "prelu": (lambda: through(nn.Sequential(nn.PReLU(16), nn.PReLU())), "first.0"),
    "pixel shuffle": (
        lambda: through(nn.Sequential(nn.Conv2d(16, 64, 1), nn.PixelShuffle(2))),
        "first.0 a.0",
    ),
    "pixel unshuffle": (lambda: through(nn.PixelUnshuffle(2), 64), "first.0"),
    "upsampling": (lambda: through(nn.Upsample(scale_factor=2, mode="bilinear")), "first.0"),
    "position code of the batch's size": (
        lambda: Wired(
            lambda m, x: x + m.a(x.new_ones(len(x), 2, 6, 6).cumsum(2)), a=nn.Conv2d(2, 16, 1)
        ),
        "first.0 a",
    ),
    "learnt token": (
        lambda: Wired(
            lambda m, x: x + m.a(m.token.expand(len(x), -1, -1, -1)),
            token=nn.Parameter(torch.ones(1, 16, 1, 1)),
            a=nn.Tanh(),
        ),
        "first.0",
    ),
    "einsum": (
        lambda: Wired(
            lambda m, x: torch.einsum("nchw,oc->nohw", x, m.a.weight),
            24,
            a=nn.Linear(16, 24, bias=False),
        ),
        "first.0 a",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_searchable_and_cut_rightly(kind):
    build, layers = KINDS[kind]
    net = assert_right_cuts(build(), torch.randn(3, 3, 6, 6), widen=1.5)
    assert searchable_layers(net) >= {"last.0", *layers.split()}


@pytest.mark.parametrize(
    ("wiring", "operation"),
    [
        (lambda m, x: x.sort(dim=1).values, "sort"),
        (lambda m, x: x.cumsum(1), "cumsum"),
        (lambda m, x: x.roll(1, 1), "roll"),
        (lambda m, x: x.flip(1) + x, "flip"),
        (lambda m, x: x[:, list(range(15, -1, -1))], "getitem"),
        (lambda m, x: x * torch.linspace(1, 2, 16)[:, None, None], "mul"),
        (lambda m, x: x.reshape(-1, 16, 6, 6), "reshape"),
    ],
)
def test_what_cannot_be_followed_is_frozen_with_its_operation(wiring, operation):
    net = assert_right_cuts(Wired(wiring), torch.randn(3, 3, 6, 6))
    assert searchable_layers(net) == {"last.0"}
    assert f"`{operation}`" in net.frozen["first.0"]
