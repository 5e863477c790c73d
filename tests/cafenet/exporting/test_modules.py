"""`export` of a module, and `load` of a folder that `save_pretrained` wrote."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

import cafenet
from cafenet.zoo.hugging_face import prefixed
from tests.supernet.test_saving import Alternating, answers, cut, deep
from tests.supernet.test_transformers import FAMILIES, TOKENS, build
from tests.support import mlp, shrink

ROWS = torch.randn(16, 6, generator=torch.Generator().manual_seed(0))
INPUTS = {"input_ids": TOKENS}


@pytest.fixture
def shrunk():
    model = mlp(6, 32, 3)
    batches = [(ROWS, model(ROWS).argmax(1))]
    return model, shrink(model, batches, budget="50%", epochs=0, out="run")


def test_a_changed_copy_of_a_result_exports_as_it_is_now(shrunk):
    model, result = shrunk
    for small in map(copy.deepcopy, (result.model, cafenet.load("run", model))):
        next(small.parameters()).data.mul_(2)
        assert cafenet.export(small.train(), "mine.safetensors").inputs == {"input": ["batch", 6]}
        assert_close(cafenet.load("mine.safetensors", model)(ROWS), small(ROWS))
        assert small.training
    assert vars(result.original.model).keys() == vars(mlp(6, 32, 3)).keys()


def test_no_saved_model_holds_the_users_data(shrunk):
    small = shrunk[1].model
    content = pickle.dumps(small)
    files = [cafenet.export(small, f"mine.{kind}").path for kind in ("safetensors", "pt2")]
    for stored in (content, *map(Path.read_bytes, files)):
        assert not any(row.numpy().tobytes() in stored for row in ROWS)
    assert ROWS[0].numpy().tobytes() in Path("run/examples.safetensors").read_bytes()
    assert b"cafenet" not in content
    with pytest.raises(cafenet.InputError, match="example="):
        cafenet.export(pickle.loads(content), "other.safetensors")
    cafenet.export(pickle.loads(content), "other.safetensors", example=ROWS)
    assert_close(cafenet.load("other.safetensors", shrunk[0])(ROWS), small(ROWS))


def test_load_runs_no_code_of_a_saved_folder():
    small = cut(deep("llama"), INPUTS)
    with pytest.warns(UserWarning, match=r"trust_remote_code=True\) or cafenet.load"):
        small.save_pretrained("small")
    Path("small/modeling_pruned.py").write_text("raise SystemExit")
    assert_close(answers(cafenet.load("small"), INPUTS), answers(small, INPUTS))
    with pytest.raises(cafenet.InputError, match="holds a LlamaForCausalLM"):
        cafenet.load("small", transformers.LlamaModel(small.config))


def test_a_saved_class_of_ones_own_must_be_given():
    model = Alternating(deep("llama").config).eval()
    (small := cut(model, INPUTS)).save_pretrained("small")
    with pytest.raises(cafenet.InputError, match="runs no code"):
        cafenet.load("small")
    assert_close(answers(cafenet.load("small", model), INPUTS), answers(small, INPUTS))


def test_a_model_that_brings_code_is_refused_by_name(cli):
    Path("theirs").mkdir()
    config = {"model_type": "theirs", "auto_map": {"AutoConfig": "theirs.Config"}}
    Path("theirs/config.json").write_text(json.dumps(config))
    Path("theirs/theirs.py").write_text("open('ran', 'w')")
    assert "runs no code" in cli("inspect", "--model", "theirs").err
    assert not Path("ran").exists()


def test_a_path_is_not_taken_for_a_name_on_the_hub():
    Path("models").mkdir()
    for path in ("models/typo", "runs/typo", "code/net.py", "code/net.py:build", "resnet2"):
        assert prefixed(path) == path
    assert prefixed("owner/model-0.5B") == prefixed("hf:owner/model-0.5B") == "hf:owner/model-0.5B"


@pytest.mark.parametrize("family", ["gpt2", "t5", "vit", "whisper"])
def test_inspect_makes_its_own_inputs(family, cli):
    build(family).save_pretrained("model")
    assert cli("inspect", "model").out.count(" heads ") == FAMILIES[family][3]
