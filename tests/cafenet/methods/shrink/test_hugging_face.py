"""Ten families, from tiny configs: their layers go, and what is left can be saved and read."""

import copy
import re

import pytest
import torch
import transformers
from torch.testing import assert_close

import cafenet
from experiments.cut_check import randomise
from supernet.fit_config import ConfigTrials
from supernet.huggingface.configs import whole_numbers
from supernet.tensors import Inputs
from tests.supernet.test_transformers import FAMILIES, TEXT, TOKENS, build, counted_flops, logits
from tests.support import shrink

DEPTHS = {"t5": ["num_layers"], "whisper": ["encoder_layers", "decoder_layers"]}


def deep(family, layers=3):
    return build(family, **dict.fromkeys(DEPTHS.get(family, ["num_hidden_layers"]), layers))


def cut(family, model, settings, **options):
    labels = torch.tensor([0, 1]) if "Classification" in type(model).__name__ else TOKENS
    settings = {"shrink.stages": 1, "shrink.refit_passes": 1} | settings
    train = [FAMILIES[family][2] | {"labels": labels}]
    return shrink(model, train, budget="40%", epochs=0, settings=settings, **options)


def generated(model, inputs, **options):
    prompt = {key: value for key, value in inputs.items() if key != "decoder_input_ids"}
    options |= {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    return transformers.GenerationMixin.generate(model, **prompt, **options)


def bypassed(model, names):
    def bypass(block, args, kwargs, result):
        given = args[0] if args else kwargs["hidden_states"]
        return (given, *result[1:]) if isinstance(result, tuple) else given

    model = copy.deepcopy(model)
    for name in names:
        model.get_submodule(name).register_forward_hook(bypass, with_kwargs=True)
    return model


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_dropped_layer_is_a_bypassed_one_also_in_generate(family):
    model, inputs = deep(family), FAMILIES[family][2]
    net = cafenet.Supernet(model, inputs, dimensions=["depth"])
    dropped = [group.name for group in net.groups if re.fullmatch(r"\w+\D*\.1", group.name)]
    assert len(dropped) == 1 + (family in DEPTHS), net.found.fixed_blocks
    widths = net.uniform(1.0) | dict.fromkeys(dropped, 0)
    small, by_hand = net.extract(widths), bypassed(model, dropped)
    assert_close(logits(small, inputs), logits(by_hand, inputs))
    assert all(len(small.get_submodule(name[:-2])) == 2 for name in dropped)
    saved = counted_flops(model, inputs) - counted_flops(small, inputs)
    assert saved == 2 * (net.flops(net.uniform(1.0)) - net.flops(widths)) > 0
    if model.can_generate():
        assert generated(small, inputs).equal(generated(by_hand, inputs, use_cache=False))


@pytest.mark.parametrize("family", FAMILIES)
def test_any_shape_is_read_back_through_cafenet(family, tmp_path):
    model, inputs = deep(family), FAMILIES[family][2]
    result = cut(family, model, {"space.min_ratio": 0.75}, out=tmp_path)
    assert len(result.model.state_dict()) < len(model.state_dict())
    again = cafenet.load(tmp_path, model)
    assert_close(logits(again, inputs), logits(result.model, inputs))
    assert whole_numbers(again.config) == whole_numbers(result.model.config)
    if model.can_generate():
        assert generated(again, inputs).equal(generated(result.model, inputs, use_cache=False))


@pytest.mark.parametrize("family", FAMILIES)
def test_with_fit_config_plain_from_pretrained_reads_it(family, tmp_path):
    model, inputs = deep(family), FAMILIES[family][2]
    config = model.config.to_dict()
    result = cut(family, model, {"space.fit_config": True})
    result.model.save_pretrained(tmp_path)
    again, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_close(logits(again, inputs), logits(result.model, inputs))
    assert 0.25 < counted_flops(again, inputs) / counted_flops(model, inputs) <= 0.4
    assert model.config.to_dict() == config


OTHER_CACHES = {
    "MistralForCausalLM": {"num_key_value_heads": 2, "sliding_window": 4},
    "GPTNeoForCausalLM": {"attention_types": [[["global", "local", "local"], 1]], "window_size": 4},
}


@pytest.mark.parametrize("name", OTHER_CACHES)
@torch.no_grad()
def test_layers_with_a_sliding_window_go_too(name):
    kind, inputs = getattr(transformers, name), {"input_ids": TOKENS}
    config = kind.config_class(**TEXT | OTHER_CACHES[name] | {"num_hidden_layers": 3})
    model = randomise(kind(config)).eval()
    net = cafenet.Supernet(model, inputs, dimensions=["depth"])
    middle, last = net.widest
    small, by_hand = net.extract({middle: 0, last: 1}), bypassed(model, [middle])
    assert generated(small, inputs).equal(generated(by_hand, inputs, use_cache=False))


class EndingApart(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[-1].mlp.act_fn = torch.nn.Tanh()


def test_with_fit_config_a_last_layer_that_is_built_otherwise_stays():
    config = transformers.LlamaConfig(**TEXT | {"num_hidden_layers": 3})
    model, inputs = randomise(EndingApart(config)).eval(), Inputs.of({"input_ids": TOKENS})
    net = cafenet.Supernet(model, inputs, dimensions=["depth"])
    assert ConfigTrials(net, inputs, {}).countable_blocks() == ["model.layers.1"]
