"""What a generative model writes. A cut can silence it while its perplexity only doubles."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import nn

from cafenet.runs.result import Generation
from cafenet.seeding import seeded
from cafenet.tasks.batch import IGNORED_LABEL, labels_of
from cafenet.tasks.outputs import token_mask
from cafenet.tasks.task import Task
from supernet.tensors import Inputs, device_of, throwaway

_QUESTIONS = ("What is the capital of France?", "Give me one tip for sleeping well.")
_PROMPTS_OF_THE_DATA = 2
_MOST_PROMPT_TOKENS = 256
_NEW_TOKENS = 20
_SHOWN_TOKENS = 16
# So short an answer may be a class, which two prompts can well share.
_LABEL_TOKENS = 4
# Of a text's tokens. With fewer distinct ones, it only repeats itself.
_LEAST_VARIETY = 0.25

Tokens = list[int]


@dataclass(frozen=True)
class Prompts:
    """A few calls of `generate`, with the original's answers."""

    calls: Sequence[dict[str, torch.Tensor]]
    answers: Sequence[Tokens]
    from_data: int
    """So many of the first calls have prompts from the training data."""
    tokenizer: Any

    @classmethod
    def of(cls, task: Task) -> "Prompts | None":
        """None unless the model is one of transformers that generates from such inputs."""
        model: Any = task.model
        with suppress(Exception):
            if model.can_generate():
                tokenizer = _tokenizer_of(model)
                of_the_data = list(islice(_of_the_data(task), _PROMPTS_OF_THE_DATA))
                calls = [*of_the_data, *_of_chat(tokenizer)]
                return cls(calls, _answers(model, calls), len(of_the_data), tokenizer)
        return None

    def compared(self, small: nn.Module, has_gained: bool) -> tuple[list[Generation], bool]:
        """And whether it fails on half of those that the original answers soundly.

        If it `has_gained` on the data, its answers to prompts from there may loop: training alone,
        without any cut, does that to a small model's greedy text.
        """
        try:
            own = _answers(small, self.calls)
        except Exception as error:
            warnings.warn(f"The small model's `generate` fails: {error!r}", stacklevel=2)
            return [], False
        failures = [
            not _is_sound(after, own, self.answers, may_loop=has_gained and number < self.from_data)
            for number, (before, after) in enumerate(zip(self.answers, own, strict=True))
            if _is_sound(before, self.answers, self.answers)
        ]
        generations = [
            Generation(
                prompt=self._text(_real_tokens(call)[-_SHOWN_TOKENS:]),
                original=self._text(before),
                small=self._text(after),
            )
            for call, before, after in zip(self.calls, self.answers, own, strict=True)
        ]
        return generations, any(failures) and 2 * sum(failures) >= len(failures)

    def _text(self, tokens: Any) -> str:
        tokens = list(map(int, tokens))
        if self.tokenizer is None:
            return " ".join(map(str, tokens))
        return self.tokenizer.decode(tokens, skip_special_tokens=True)


def _real_tokens(call: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Of the first example. Sound and pictures have none."""
    tokens = call.get("input_ids", torch.zeros(1, 0))[0]
    mask = token_mask(call, None) if len(tokens) else None
    return tokens if mask is None else tokens[mask[0]]


def _is_sound(
    answer: Tokens, own: Sequence[Tokens], originals: Sequence[Tokens], may_loop: bool = False
) -> bool:
    """It is not empty, not one phrase over and over, and not the one answer to everything."""
    is_the_only = (
        len(answer) > _LABEL_TOKENS
        and all(each == answer for each in own)
        and len(set(map(tuple, originals))) > 1
    )
    is_varied = len(set(answer)) > _LEAST_VARIETY * len(answer)
    return bool(answer) and (is_varied or may_loop) and not is_the_only


@torch.no_grad()
def _answers(model: Any, calls: Sequence[dict[str, torch.Tensor]]) -> list[Tokens]:
    """Greedy, and without the prompt or the tokens that only frame an answer."""
    model, answers = throwaway(model).eval(), []
    config, weight = model.generation_config, next(model.parameters())
    framing = [config.eos_token_id, config.pad_token_id, config.decoder_start_token_id]
    special = {token for each in framing for token in (each if isinstance(each, list) else [each])}
    config.update(do_sample=False, num_beams=1, max_length=None, max_new_tokens=_NEW_TOKENS)
    config.update(temperature=None, top_k=None, top_p=None, return_dict_in_generate=False)
    if config.pad_token_id is None:
        config.pad_token_id = min(special - {None}, default=0)
    for call in calls:
        given = {
            key: each.to(device_of(model), weight.dtype if each.is_floating_point() else None)
            for key, each in call.items()
        }
        with seeded(0):
            tokens = model.generate(**given)[0].tolist()
        start = 0 if model.config.is_encoder_decoder else call["input_ids"].shape[1]
        answers.append([token for token in tokens[start:] if token not in special])
    return answers


def _of_the_data(task: Task) -> Iterator[dict[str, torch.Tensor]]:
    """An encoder gets all of an example. A decoder gets what has no labels, or else half."""
    model: Any = task.model
    for batch in task.calibration:
        call = task.inputs(model, batch)
        named = dict(zip([model.main_input_name], call.args, strict=False)) | call.kwargs
        named = Inputs.of(named).with_batch_size(1).kwargs
        if model.config.is_encoder_decoder:
            keys = (model.main_input_name, "attention_mask")
            yield {key: named[key] for key in keys if key in named}
            continue
        mask = token_mask(named, None)
        is_real = slice(None) if mask is None else mask[0]
        tokens, labels = named["input_ids"][0, is_real], labels_of(batch)
        length = len(tokens) // 2
        if isinstance(batch, Mapping) and labels is not None:
            length = int((labels[0, is_real] != IGNORED_LABEL).int().argmax()) or length
        yield _prompt(tokens[: max(1, length)][-_MOST_PROMPT_TOKENS:])


def _of_chat(tokenizer: Any) -> Iterator[dict[str, torch.Tensor]]:
    """A chat model that is calibrated on other text loses these first."""
    for question in _QUESTIONS if getattr(tokenizer, "chat_template", None) else ():
        turns = [{"role": "user", "content": question}]
        call = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)
        yield _prompt(torch.tensor(call["input_ids"]))


def _prompt(tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"input_ids": tokens[None], "attention_mask": torch.ones_like(tokens)[None]}


def _tokenizer_of(model: Any) -> Any:
    """The one that is on disk under the model's name, if any. Nothing is downloaded."""
    from transformers import AutoTokenizer

    with suppress(Exception):
        if name := model.name_or_path:
            tokenizer = AutoTokenizer.from_pretrained(
                name, local_files_only=True, trust_remote_code=False
            )
            # A folder without one gives a tokenizer that knows nothing but its special tokens.
            return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None
    return None
