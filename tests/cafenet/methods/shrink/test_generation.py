"""Generative models are judged by their perplexity and by what they write."""

import math
from pathlib import Path

import pytest
import torch

from cafenet.methods import generation
from tests.stand_ins import chat_model, llama
from tests.supernet.test_transformers import FAMILIES, build
from tests.support import shrink

TOKENS = torch.tensor([[5, 6, 7, 5, 6, 7, 5, 6], [7, 7, 6, 5, 5, 6, 7, 7]])
BATCHES = [{"input_ids": each, "labels": each} for each in (TOKENS, TOKENS.flip(0))]


def size(model, batches):
    """A metric that a cut lowers, so that no loop is excused by a gain."""
    return float(sum(each.abs().sum() for each in model.parameters()))


def test_the_table_has_the_perplexity_and_the_result_what_both_models_write():
    model = llama()
    result = shrink(model, BATCHES, epochs=0)
    assert f"{math.exp(model(**BATCHES[0]).loss.item()):.4g}" in str(result).splitlines()[1]
    written = next(each for each in result["generations"] if each["prompt"] == "5 6 7 5")
    for role, network in {"original": model, "small": result.model}.items():
        tokens = network.generate(TOKENS[:1, :4], max_new_tokens=20, do_sample=False)[0, 4:]
        assert written[role].split() == [str(each) for each in tokens.tolist() if each != 2]


def test_a_chat_model_is_also_asked_in_its_own_template_and_its_text_stays_text():
    model = chat_model("chat")
    result = shrink(model, BATCHES, epochs=0, out="run")
    assert result["generations"][-1]["prompt"] == "bad good <"
    assert "<td>bad good &lt;</td>" in Path("run/report.html").read_text()


@pytest.mark.filterwarnings("ignore:The small model has collapsed")
@pytest.mark.parametrize(
    ("original", "small", "is_mute"),
    [
        ([[5, 6], [6, 7]], [[7, 6], [6, 5]], False),
        ([[5, 6], [6, 7]], [[], [6, 5]], True),
        ([[5, 6], [6, 7]], [[5, 6] * 8, [6] * 8], True),
        ([[5, 6], [6, 7]], [[5, 7, 6, 4, 3]] * 2, True),
        ([[5], [6]], [[5], [5]], False),
        ([[], [6] * 8], [[], []], False),
    ],
)
def test_empty_or_repeated_answers_are_a_collapse_unless_the_originals_are(
    monkeypatch, original, small, is_mute
):
    answers = iter([original, small])
    monkeypatch.setattr(generation, "_answers", lambda *_: next(answers))
    result = shrink(llama(), BATCHES, epochs=0, evaluate=size)
    assert result["is_mute"] == result["collapsed"] == is_mute
    assert ("empty, or repeats itself" in str(result)) == is_mute


@pytest.mark.filterwarnings("ignore:The small model has collapsed")
@pytest.mark.parametrize(
    ("to_the_data", "to_the_chat", "is_mute"),
    [
        ([[6] * 8, [5] * 8], [[7, 5], [4, 6]], False),
        ([[], []], [[7, 5], [4, 6]], True),
        ([[7, 5], [4, 6]], [[6] * 8, [5] * 8], True),
    ],
)
def test_a_model_that_gained_on_the_data_may_loop_on_its_prompts(
    monkeypatch, to_the_data, to_the_chat, is_mute
):
    answers = iter([[[5, 6], [6, 7], [7, 6], [4, 5]], to_the_data + to_the_chat])
    monkeypatch.setattr(generation, "_answers", lambda *_: next(answers))
    result = shrink(chat_model("chat"), BATCHES, epochs=10)
    assert result.small.metric > result.original.metric
    assert result["is_mute"] == is_mute


def test_an_encoder_decoder_answers_whole_examples():
    batch = FAMILIES["t5"][2]
    result = shrink(build("t5"), [batch | {"labels": batch["input_ids"]}], epochs=0)
    assert result["generations"][0]["prompt"].split() == list(
        map(str, batch["input_ids"][0].tolist())
    )
