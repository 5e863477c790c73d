"""What `save_pretrained` writes of a cut model loads as that model, or not at all."""

import copy
import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import cafenet
from supernet.huggingface.modeling_pruned import load
from tests.stand_ins import sentence_transformer
from tests.supernet.test_transformers import FAMILIES, TEXT, TOKENS, build, logits

AUTO_CLASSES = {
    "bert": "AutoModelForMaskedLM",
    "distilbert": "AutoModelForSequenceClassification",
    "gpt2": "AutoModelForCausalLM",
    "llama": "AutoModelForCausalLM",
    "t5": "AutoModelForSeq2SeqLM",
    "vit": "AutoModelForImageClassification",
}


def cut(model, inputs, dimensions=("width", "heads", "depth")):
    """Half of every other group goes, and the middle one of three blocks."""
    net = cafenet.Supernet(model, inputs, dimensions=dimensions)
    half, groups = net.uniform(0.5), net.groups
    widths = net.widest | {group.name: half[group.name] for group in groups[::2]}
    middle = [each.name for each in net.depth.variables if re.fullmatch(r".\D*\.1", each.name)]
    assert middle or "depth" not in dimensions
    return net.extract(widths | dict.fromkeys(middle, 0)).eval()


def deep(family, **changes):
    return build(family, **{"num_layers" if family == "t5" else "num_hidden_layers": 3} | changes)


@torch.no_grad()
def answers(model, inputs):
    found = [logits(model, inputs)]
    if model.can_generate():
        prompt = {key: each for key, each in inputs.items() if key != "decoder_input_ids"}
        found.append(model.generate(**prompt, min_new_tokens=3, max_new_tokens=3, use_cache=False))
    return found


def trained_by_trainer(model, folder):
    rows = [{"input_ids": row, "labels": label} for label, row in enumerate(TOKENS)]
    options = {"max_steps": 1, "learning_rate": 0.01, "use_cpu": True, "report_to": []}
    arguments = transformers.TrainingArguments("checkpoints", **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    trainer.save_model(folder)
    return model.eval()


def test_folders_load_and_save_again_where_cafenet_is_not_installed(tmp_path):
    cases, expected = {}, {}
    for family, auto_class in AUTO_CLASSES.items():
        inputs = FAMILIES[family][2]
        small = copy.deepcopy(cut(deep(family), inputs))
        if family == "distilbert":
            trained_by_trainer(small, family)
        elif family == "llama":
            Path("llama.pickle").write_bytes(pickle.dumps(small))
        else:
            small.save_pretrained(family)
        cases[family], expected[family] = (auto_class, inputs), answers(small, inputs)
    embedder, sentences = sentence_transformer(), ["very good", "bad"]
    small = cut(embedder, (dict(embedder.preprocess(sentences)),))
    small.save_pretrained("embedder", create_model_card=False)
    cases["embedder"] = "SentenceTransformer", sentences
    expected["embedder"] = [small.encode(sentences, convert_to_tensor=True)]
    torch.save(cases, "cases.pt")
    script = Path(__file__).with_name("load_elsewhere.py")
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run([sys.executable, script], check=True, env=environment)
    assert_close(torch.load("found.pt"), {name: [each, each] for name, each in expected.items()})
    assert all(Path(f"{name}-again/modeling_pruned.py").exists() for name in cases)


class Alternating(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for place, layer in enumerate(self.model.layers):
            layer.self_attn.scaling *= 1 + place


@pytest.mark.parametrize("family", ["t5", "llama"])
def test_a_folder_that_the_config_would_build_otherwise_does_not_load_plainly(family):
    """All shapes fit, but T5's encoder lacks a block, and the other's last block has moved."""
    model, inputs = deep(family), FAMILIES[family][2]
    model = Alternating(model.config).double().eval() if family == "llama" else model
    small = cut(model, inputs, ["depth"])
    small.save_pretrained("small")
    for kind in (type(model), getattr(transformers, AUTO_CLASSES[family])):
        with pytest.raises(ValueError, match="This model is pruned"):
            kind.from_pretrained("small")
    assert_close(logits(load(type(model), "small"), inputs), logits(small, inputs))


def test_with_fewer_layers_alone_the_folder_is_a_plain_one():
    small = cut(deep("bert"), inputs := FAMILIES["bert"][2], ["depth"])
    small.save_pretrained("small")
    loaded = transformers.AutoModelForMaskedLM.from_pretrained("small")
    assert_close(logits(loaded, inputs), logits(small, inputs))
    assert not list(Path("small").glob("*.py"))


def test_a_result_of_a_result_with_a_larger_vocabulary_is_saved_whole():
    inputs = {"input_ids": TOKENS}
    small = cut(cut(deep("llama", num_hidden_layers=4), inputs), inputs)
    small.resize_token_embeddings(TEXT["vocab_size"] + 3, mean_resizing=False)
    small.save_pretrained("small")
    loaded = load(type(small), "small")
    assert_close(answers(loaded, inputs), answers(small, inputs))
    assert type(loaded) is type(small)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.config.num_hidden_layers == len(loaded.model.layers) == 2


def test_an_adapter_does_not_name_the_uncut_checkpoint_as_its_base():
    deep("llama").save_pretrained("original")
    model = transformers.LlamaForCausalLM.from_pretrained("original")
    small = cut(model, {"input_ids": TOKENS}, ["depth"])
    peft.get_peft_model(small, peft.LoraConfig(r=2)).save_pretrained("adapter")
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    assert not config["base_model_name_or_path"]
    assert model.name_or_path == "original"
