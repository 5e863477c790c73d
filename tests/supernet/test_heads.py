"""Attention loses whole heads, and they stay whole for a stored file that lacks them."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import cafenet
from cafenet.engine.latency import read_profile
from cafenet.methods.budgets import resolve_budget
from cafenet.recipes.reading import validate
from cafenet.runs.card import ModelCard
from cafenet.runs.widths_file import read_widths
from cafenet.zoo.network_files import load_network, save_network
from supernet.tensors import Inputs
from tests.support import ROOT, Encoder, assert_right_cuts, read_json

TOKENS = torch.randn(2, 5, 24, generator=torch.Generator().manual_seed(0))
STORED = ROOT / "tests" / "format_1" / "own-data-run"
fused = F.scaled_dot_product_attention


def by_hand(query, key, value):
    return (query @ key.mT / 2).softmax(-1) @ value


def by_einsum(query, key, value):
    weights = torch.einsum("bhid,bhjd->bhij", query, key).softmax(-1)
    return torch.einsum("bhij,bhjd->bhid", weights, value)


def heads_in_the_batch(*parts):
    return by_hand(*(part.flatten(0, 1) for part in parts)).view(parts[0].shape)


class Attention(nn.Module):
    """Four heads of 6 channels. `sizes(self, channels)` is how its reshape names them."""

    def __init__(self, attend, sizes, returned=lambda *parts: ()):
        super().__init__()
        self.attend = attend
        self.sizes = sizes
        self.returned = returned
        self.heads = 4
        self.each = 6
        self.embed, self.qkv = nn.Linear(24, 24), nn.Linear(24, 72)
        self.out, self.head = nn.Linear(24, 24), nn.Linear(24, 3)

    def forward(self, x):
        x = self.embed(x)
        batch, length, channels = x.shape
        parts = (
            self.qkv(x)
            .view(batch, length, 3, *self.sizes(self, channels))
            .permute(2, 0, 3, 1, 4)
            .unbind()
        )
        merged = channels if self.sizes is by_division else -1
        x = x + self.out(self.attend(*parts).transpose(1, 2).reshape(batch, length, merged))
        return self.head(x), *self.returned(*parts)


def by_name(module, channels):
    return module.heads, module.each


def by_division(module, channels):
    return module.heads, channels // module.heads


def size_inferred(module, channels):
    return module.heads, -1


def groups_of(net):
    return {group.name: (group.dimension, group.step) for group in net.groups}


@pytest.mark.parametrize(
    ("attend", "sizes"),
    [
        (fused, by_name),
        (fused, size_inferred),
        (by_hand, by_name),
        (by_hand, size_inferred),
        (by_einsum, by_name),
        (heads_in_the_batch, by_name),
    ],
)
def test_heads_are_a_group_of_their_own(attend, sizes):
    net = assert_right_cuts(Attention(attend, sizes), TOKENS, seeds=[1], widen=1.5)
    assert groups_of(net) == {"embed": ("width", 4), "qkv": ("heads", 18)}
    small = net.extract({"embed": 24, "qkv": 54})
    assert (small.heads, small.each) == (3, 6)


@pytest.mark.parametrize("attend", [fused, by_hand])
def test_heads_that_divide_the_hidden_width_take_it_along(attend):
    net = assert_right_cuts(Attention(attend, by_division), TOKENS, seeds=[1])
    assert groups_of(net) == {"embed": ("heads", 6)}


@pytest.mark.parametrize("options", [{}, {"kdim": 8, "vdim": 8, "add_bias_kv": True}])
def test_torchs_own_attention_loses_heads_with_its_width(options):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Linear(24, 24), nn.Linear(24, 3)
            self.attention = nn.MultiheadAttention(24, 4, batch_first=True, **options)

        def forward(self, x):
            query = self.embed(x)
            memory = x[:, :3, :8] if options else query
            return self.head(self.attention(query, memory, memory)[0])

    net = assert_right_cuts(Model(), TOKENS, seeds=[1])
    assert groups_of(net) == {"embed": ("heads", 6)}
    assert net.extract({"embed": 12}).attention.num_heads == 2


@pytest.mark.parametrize(
    ("returned", "can_change"),
    [
        (lambda query, key, value: [(key, value[:, :, 1:])], True),
        (lambda query, key, value: [key], False),
        (lambda query, key, value: [key, value, query @ key.mT], False),
    ],
)
def test_of_all_outputs_only_a_cache_may_lose_heads(returned, can_change):
    net = cafenet.Supernet(Attention(fused, by_name, returned), TOKENS)
    assert ("qkv" in groups_of(net)) == can_change


def test_a_bias_for_each_head_goes_with_its_head():
    class Biased(Attention):
        def __init__(self):
            super().__init__(self.with_bias, size_inferred)
            self.table = nn.Parameter(torch.randn(9, 4))

        def with_bias(self, query, key, value):
            bias = self.table[torch.arange(5)[:, None] + torch.arange(5)].permute(2, 0, 1)
            return (query @ key.mT + bias).softmax(-1) @ value

    net = assert_right_cuts(Biased(), TOKENS, seeds=[1])
    assert net.extract({"embed": 24, "qkv": 54}).table.shape == (9, 3)


@pytest.mark.parametrize("options", [{"within_heads": True}, {"dimensions": ["width"]}])
def test_heads_of_an_inferred_size_can_be_narrowed_and_all_stay(options):
    net = assert_right_cuts(Attention(by_hand, size_inferred), TOKENS, seeds=[1], **options)
    assert groups_of(net)["qkv"] == ("width", 12)


def test_a_constant_number_of_heads_leaves_the_channels_within_them_to_cut():
    net = assert_right_cuts(Attention(by_hand, lambda *_: (4, -1)), TOKENS, seeds=[1])
    assert groups_of(net)["qkv"] == ("width", 12)


@pytest.fixture(scope="module")
def example():
    return torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def test_released_widths_leave_the_heads_whole(example):
    net = cafenet.Supernet(Encoder(), example)
    stored = read_widths(STORED / "widths.json", net.widest)
    assert net.extract(stored).num_heads == 4
    assert net.flops(stored) == read_json(STORED / "result.json")["searched"]["flops"]
    with pytest.raises(ValueError, match="lack the group 'embed'"):
        net.flops({"qkv": 12, "mlp.0": 24})


def test_a_released_run_keeps_its_groups_and_its_flops(example):
    run = read_json(STORED / "run.json")
    net = cafenet.Supernet(Encoder(), example, frozen=run["frozen"])
    assert list(net.uniform(1.0).items()) == list(run["base"]["widths"].items())
    assert net.flops(net.uniform(1.0)) == run["base"]["flops"]


def test_a_released_profile_serves_with_the_heads_left_whole(example, tmp_path):
    net = cafenet.Supernet(Encoder(), example)
    profile = read_profile(STORED / "latency.json", net, Inputs.of(example))
    (tmp_path / "kept.json").write_text(json.dumps(profile.model_dump()))
    assert read_profile(tmp_path / "kept.json", net, Inputs.of(example)) == profile

    constraints = resolve_budget(net, "flops=60%,latency=100%", validate({}), profile)
    widths = net.space().uniform_baseline(constraints)
    assert widths["qkv"] == 24
    assert widths["embed"] < 8
    terms = read_json(STORED / "latency.json")["terms"]
    filled = {name: -(-width // profile.block) * profile.block for name, width in widths.items()}
    expected = sum(
        ms * torch.tensor([filled[name] for name in names]).prod() for names, ms in terms
    )
    assert profile.predictor()(list(widths.values())) == pytest.approx(float(expected))


def test_a_network_with_fewer_heads_is_saved_and_loaded(example, tmp_path):
    net = cafenet.Supernet(Encoder().eval(), example)
    small = net.extract(net.uniform(0.5))
    card = ModelCard(model="<Encoder>", input={"shape": [3, 8, 8]})
    save_network(tmp_path / "small.safetensors", small, card)
    loaded, _ = load_network(tmp_path / "small.safetensors", Encoder)
    assert loaded.num_heads == 2
    assert_close(loaded(example), small(example))
