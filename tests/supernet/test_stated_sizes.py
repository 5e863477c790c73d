"""What a model states of itself stays true after a cut: attributes, adapters and saved folders."""

import copy
import warnings

import peft
import pytest
import timm
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import cafenet
from supernet.fit_config import ConfigShapes
from supernet.tensors import Inputs
from tests.support import shrink

ROWS = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
TOKENS = {"input_ids": torch.arange(12).view(2, 6)}


class Stating(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.layer = use, nn.Linear(32, 64)
        self.in_features, self.out_features, self.expected, self.max_length = 32, 64, 32, 32

    def forward(self, x):
        return self.layer(self.use(self, x))


def halved(model, example):
    with warnings.catch_warnings(action="error"):
        net = cafenet.Supernet(model.eval(), example)
    return net.extract(net.uniform(0.5))


def checking(module, x):
    assert x.shape[1:] == (module.expected,)
    return x


@pytest.mark.parametrize(
    ("use", "sizes"),
    [
        (lambda m, x: x, (16, 32, 32)),
        (checking, (16, 32, 16)),
        (lambda m, x: x * m.in_features**-0.5, (32, 32, 32)),
        (lambda m, x: -x if m.in_features == m.out_features else x, (32, 64, 32)),
    ],
)
def test_a_size_follows_unless_forward_computes_with_it(use, sizes):
    small = halved(nn.Sequential(nn.Linear(6, 32), Stating(use), nn.Linear(64, 2)), ROWS)[1]
    assert small.layer.weight.shape == (32, 16)
    assert (small.in_features, small.out_features, small.expected) == sizes
    assert small.max_length == 32


def assert_states_its_features(model):
    maps = model.forward_intermediates(IMAGES, intermediates_only=True)
    assert [tap["num_chs"] for tap in model.feature_info] == [each.shape[1] for each in maps]
    model.reset_classifier(7)
    assert model(IMAGES).shape == (2, 7)


def test_a_timm_model_states_its_features_also_when_it_is_loaded(tmp_path):
    model = timm.create_model("test_resnet", num_classes=3).eval()
    result = shrink(model, [(IMAGES, torch.tensor([0, 1]))], budget="20%", epochs=0, out=tmp_path)
    assert result.model.num_features < model.num_features
    assert_states_its_features(result.model)
    assert_states_its_features(cafenet.load(tmp_path, model))


def test_a_dropped_block_leaves_the_list_of_features():
    model = timm.create_model("test_vit", img_size=16, patch_size=8, depth=3).eval()
    net = cafenet.Supernet(model, IMAGES, dimensions=["depth"])
    small = net.extract(net.widest | {"blocks.1": 0})
    assert [tap["module"] for tap in small.feature_info] == ["blocks.0", "blocks.1"]
    assert len(model.feature_info) == 3


def lora(rank=16, **options):
    return peft.LoraConfig(r=rank, target_modules=["1"], init_lora_weights=False, **options)


def adapted(**options):
    layers = nn.Linear(6, 32), nn.Linear(32, 32), nn.Linear(32, 2)
    return peft.get_peft_model(nn.Sequential(*layers), lora(**options))


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["2"]}])
def test_resting_and_new_adapters_fit(options):
    model = adapted(**options)
    model.add_adapter("resting", lora(**options))
    small = halved(model, ROWS)
    assert small.base_model.model[1].base_layer.weight.shape == (16, 16)
    assert model.active_adapters == small.active_adapters == ["default"]
    small.add_adapter("new", lora())
    for name in ("resting", "new"):
        small.set_adapter(name)
        assert small(ROWS).shape == (4, 2)


def test_a_merged_adapter_can_be_taken_out_again():
    model = adapted()
    model.merge_adapter()
    small = halved(model, ROWS)
    merged = small(ROWS)
    small.unmerge_adapter()
    assert_close(small(ROWS), merged)


def test_an_adapter_keeps_the_rank_that_its_config_states(tmp_path):
    small = halved(adapted(), ROWS)
    small.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(small).unload(), tmp_path)
    assert_close(loaded(ROWS), small(ROWS))


def llama(layers=2, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=layers, **sizes, **options)
    return transformers.LlamaForCausalLM(config).eval()


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize(
    "build",
    [
        lambda: with_lora(llama()),
        lambda: llama(attn_implementation="eager", output_attentions=True),
    ],
)
def test_a_fitted_config_loads_in_silence(build, tmp_path):
    net = cafenet.Supernet(build(), TOKENS)
    shapes = ConfigShapes(net, Inputs.of(TOKENS))
    shapes.write(small := net.extract(shapes.least), shapes.least)
    small = getattr(small, "merge_and_unload", lambda: small)()
    with warnings.catch_warnings(action="error", category=UserWarning):
        small.save_pretrained(tmp_path)
    loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert loaded.config.intermediate_size < 32
    assert_close(loaded(**TOKENS).logits, small(**TOKENS).logits)
