"""Models of token sequences, one for each way in which their channels can pass an operation."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import DeformConv2d

import cafenet
from tests.support import Wired, assert_right_cuts, searchable_layers

TOKENS = torch.randn(2, 5, 6, generator=torch.Generator().manual_seed(0))
IMAGES = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))


class OnTokens(nn.Module):
    """`first` makes 16 channels, `wiring(self, x, order)` makes 16 too, and `last` reads those."""

    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring, self.first, self.last = wiring, nn.Linear(6, 16), nn.Linear(16, 3)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, tokens):
        return self.last(self.wiring(self, self.first(tokens).tanh(), tokens[..., 0].argsort(1)))


def routed(m, x, order):
    rows, result = x.flatten(0, 1), torch.zeros(10, x.size(-1), dtype=x.dtype)
    chosen = m.router(rows).argmax(1)
    for number, expert in enumerate(m.experts):
        (at,) = torch.where(chosen == number)
        if not len(at):
            continue
        if number:
            result[at] = expert(rows[at])
        else:
            result.index_add_(0, at, expert(rows.index_select(0, at)))
    return result


def expert():
    return nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 16))


KINDS = {
    "addmm": lambda: OnTokens(
        lambda m, x, _: torch.addmm(m.a.bias, x.flatten(0, 1), m.a.weight.T), a=nn.Linear(16, 16)
    ),
    "einsum with an ellipsis": lambda: OnTokens(
        lambda m, x, _: torch.einsum("...i,oi->...o", x, m.a.weight), a=nn.Linear(16, 16, False)
    ),
    "gather": lambda: OnTokens(lambda m, x, at: x.gather(1, at[..., None].expand(x.shape))),
    "take_along_dim": lambda: OnTokens(lambda m, x, at: x.take_along_dim(at[..., None], 1)),
    "index tensors": lambda: OnTokens(lambda m, x, at: x[torch.arange(2)[:, None], at]),
    "index tensors apart": lambda: OnTokens(lambda m, x, at: x.mT[torch.arange(2), :, at[:, 0]]),
    "repeated index": lambda: OnTokens(
        lambda m, x, at: x.gather(1, at[..., None].repeat(1, 1, x.size(2)))
    ),
    "scatter": lambda: OnTokens(lambda m, x, at: x.scatter(1, at[..., None].expand_as(x), x)),
    "list of tokens": lambda: OnTokens(lambda m, x, _: x[:, [0, 3]]),
    "topk": lambda: OnTokens(lambda m, x, _: x.topk(2, dim=1).values),
    "recurrent cell": lambda: OnTokens(lambda m, x, _: m.a(x[:, 0])[0], a=nn.LSTMCell(16, 16)),
    "mask": lambda: OnTokens(lambda m, x, at: x[at > 1]),
    "state sized by a layer": lambda: OnTokens(
        lambda m, x, _: x.new_ones(m.first.out_features) + x
    ),
    "state sized by a number": lambda: OnTokens(
        lambda m, x, _: torch.full((1, m.size), 2.0) * x, size=16
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_channels_pass(kind):
    assert "first" in searchable_layers(assert_right_cuts(KINDS[kind](), TOKENS, seeds=[1]))


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x, at: x[..., torch.arange(16).flip(0)],
        lambda m, x, at: x.gather(2, at[..., None].expand(x.shape)),
        lambda m, x, at: x.new_ones(16) + x,
        lambda m, x, at: x.view(-1, m.size) * m.size,
    ],
)
def test_channels_that_are_picked_or_counted_stay(wiring):
    assert not cafenet.Supernet(OnTokens(wiring, size=16), TOKENS).groups


def test_routed_experts_narrow_though_their_tokens_change():
    model = OnTokens(routed, router=nn.Linear(16, 2), experts=nn.ModuleList([expert(), expert()]))
    model.router.bias.detach().sub_(model.router(model.first(TOKENS).tanh()).mean((0, 1)).detach())
    net = cafenet.Supernet(model, TOKENS)
    assert searchable_layers(net) >= {"first", "experts.0.0", "experts.1.0", "experts.1.2"}
    assert net.extract(net.uniform(0.5))(TOKENS).shape == (10, 3)


def test_an_expert_that_the_example_misses_keeps_its_inputs():
    experts = nn.ModuleList(expert() for _ in range(3))
    model = OnTokens(routed, router=nn.Linear(16, 3), experts=experts)
    model.router.bias.detach()[2] = -100
    assert "sends nothing to experts.2" in cafenet.Supernet(model, TOKENS).frozen["first"]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_the_inputs_of_a_recurrent_layer_narrow(kind):
    layer = kind(16, 8, num_layers=2, bidirectional=True, batch_first=True)
    net = assert_right_cuts(OnTokens(lambda m, x, _: m.a(x)[0], a=layer), TOKENS, seeds=[1])
    assert net.extract({"first": 4}).a.input_size == 4


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize("normed", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_a_layer_with_weight_norm_narrows(normed):
    model = OnTokens(lambda m, x, _: x)
    normed(model.first)
    small = cafenet.Supernet(model, TOKENS).extract({"first": 8})
    torch.testing.assert_close(small.first(TOKENS), model.first(TOKENS)[..., :8])


def test_a_deformable_convolution_costs_what_a_plain_one_does():
    offsets, layer = nn.Conv2d(16, 18, 1), DeformConv2d(16, 16, 3, padding=1)
    model = Wired(lambda m, x: m.a(x, m.offsets(x)), a=layer, offsets=offsets)
    net = cafenet.Supernet(model, IMAGES)
    others = 36 * (3 * 16 * 9 + 16 * 18 + 16 * 24) + 24 * 5
    assert net.flops(net.uniform(1.0)) == others + 36 * 16 * 16 * 9
    assert searchable_layers(net) == {"first.0", "a", "last.0"}


@pytest.mark.parametrize(
    ("wiring", "name"),
    [
        (lambda m, x, _: m.a(x, x), "`bilinear` in a"),
        (lambda m, x, _: torch.cdist(x, m.a.weight[0]), "`cdist`"),
        (lambda m, x, _: x * F.tanh(x @ m.a.bias)[..., None], "`matmul`"),
    ],
)
def test_products_that_cannot_be_counted_are_named(wiring, name):
    with pytest.warns(UserWarning, match=name):
        cafenet.Supernet(OnTokens(wiring, a=nn.Bilinear(16, 16, 16)), TOKENS)


def test_a_width_that_a_cached_tensor_has_stays_whole():
    def wiring(model, x):
        if "gain" not in model.cache:
            model.cache["gain"] = model.gain.exp()
        return x * model.cache["gain"]

    model = Wired(wiring, cache={}, gain=nn.Parameter(torch.zeros(16, 1, 1)))
    net = cafenet.Supernet(model, torch.randn(2, 3, 4, 4))
    assert "caches" in net.frozen["first.0"]
    assert [group.name for group in net.groups] == ["last.0"]
