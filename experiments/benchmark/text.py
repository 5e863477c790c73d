"""The text workloads. Their originals are the published models, and are not trained further."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from experiments.benchmark.workload import Batches, Workload

_DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_DISTILGPT2 = "distilbert/distilgpt2"
_SENTENCES_PER_BATCH = 32
_PASSAGES_PER_BATCH = 4
_TOKENS_PER_PASSAGE = 128
# Scoring all test passages would take nearly as long as the run that is scored.
_TEST_STRIDE = 8


@dataclass(frozen=True)
class Shuffled:
    """The middle batch always leads, since FLOPs are counted at the first batch's length."""

    batches: list[Any]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        middle, order = len(self) // 2, torch.randperm(len(self)).tolist()
        yield self.batches[middle]
        yield from (self.batches[index] for index in order if index != middle)


def distilbert_on_sst2(data: Path) -> Workload:
    """The original was trained on the validation sentences too, so it scores high on them."""
    tokenizer = AutoTokenizer.from_pretrained(_DISTILBERT)
    training, dev, test = (
        (data / f"{split}.tsv").read_text(encoding="utf-8").splitlines()
        for split in ("train", "dev", "test")
    )
    held_out = training[::10]
    del training[::10]
    return Workload(
        AutoModelForSequenceClassification.from_pretrained(_DISTILBERT).eval(),
        Shuffled(_by_length(training, tokenizer)),
        _by_length(held_out, tokenizer),
        {"dev": _by_length(dev, tokenizer), "test": _by_length(test, tokenizer)},
        accuracy,
    )


def language_model_on_wikitext2(data: Path) -> Workload:
    """`valid.txt` is the training text. A budget applies to the blocks, and not to the head."""
    tokenizer = AutoTokenizer.from_pretrained(_DISTILGPT2)
    model = AutoModelForCausalLM.from_pretrained(
        _DISTILGPT2, use_cache=False, dtype=torch.float32
    ).eval()
    training, test = (passages(data / name, tokenizer) for name in ("valid.txt", "test.txt"))
    kept = len(training) * 9 // 10
    mixed = torch.randperm(kept, generator=torch.Generator().manual_seed(0))
    return Workload(
        model,
        Shuffled(for_next_token(training[mixed])),
        for_next_token(training[kept:]),
        {"test": for_next_token(test[::_TEST_STRIDE])},
        perplexity,
        exempt_flops=_TOKENS_PER_PASSAGE * model.lm_head.weight.numel(),
    )


def accuracy(model: nn.Module, batches: Batches) -> float:
    hits = torch.cat([model(**batch).logits.argmax(dim=1) == batch["labels"] for batch in batches])
    return 100 * hits.double().mean().item()


def perplexity(model: nn.Module, batches: Batches) -> float:
    losses = [(model(**batch).loss.item(), len(batch["labels"])) for batch in batches]
    return math.exp(sum(loss * size for loss, size in losses) / sum(size for _, size in losses))


def _by_length(lines: list[str], tokenizer: Any) -> list[dict[str, torch.Tensor]]:
    """Random batches would be almost half padding."""
    pairs = [line.split("\t") for line in lines]
    pairs.sort(key=lambda pair: len(tokenizer.tokenize(pair[0])))
    batches = []
    for start in range(0, len(pairs), _SENTENCES_PER_BATCH):
        sentences, labels = zip(*pairs[start : start + _SENTENCES_PER_BATCH], strict=True)
        tokens = tokenizer(
            list(sentences), padding=True, return_token_type_ids=False, return_tensors="pt"
        )
        batches.append({**tokens, "labels": torch.tensor(list(map(int, labels)))})
    return batches


def passages(file: Path, tokenizer: Any, length: int = _TOKENS_PER_PASSAGE) -> torch.Tensor:
    tokens = torch.tensor(tokenizer(file.read_text(encoding="utf-8"), verbose=False).input_ids)
    return tokens.unfold(0, length, length)


def for_next_token(passages: torch.Tensor) -> list[dict[str, torch.Tensor]]:
    batches = passages.contiguous().split(_PASSAGES_PER_BATCH)
    return [{"input_ids": batch, "labels": batch} for batch in batches]
