"""The models that are cut without training. Only the calibration batches stand in for `train`."""

from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Dinov2ForImageClassification

from experiments.benchmark import images, text
from experiments.benchmark.rows import Row
from experiments.benchmark.workload import Batches, Workload

_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DINO = "facebook/dinov2-small"
_TOKENS = 256
_PASSAGES = 64
_SIDE = 98
_IMAGES = 2048
_CALIBRATION_BATCHES = 16
_BATCH_SIZE = 32


@dataclass(frozen=True, kw_only=True)
class _Probed(Workload):
    probed: Batches
    """On these, a linear probe is fitted as its last layer."""


def smol_on_wikitext2(data: Path) -> Workload:
    tokenizer = AutoTokenizer.from_pretrained(_SMOL)
    model = AutoModelForCausalLM.from_pretrained(_SMOL, use_cache=False, dtype=torch.float32)
    valid, test = (text.passages(data / f"{x}.txt", tokenizer, _TOKENS) for x in ("valid", "test"))
    kept = len(valid) * 4 // 5
    return Workload(
        model.eval(),
        text.for_next_token(valid[torch.randperm(kept)[:_PASSAGES]]),
        text.for_next_token(valid[kept::12]),
        {"test": text.for_next_token(test[::36])},
        text.perplexity,
    )


def distilbert_on_sst2(data: Path) -> Workload:
    """It has learnt the training sentences, so it is validated on the dev ones."""
    workload = text.distilbert_on_sst2(data)
    return replace(
        workload,
        train=list(islice(workload.train, _CALIBRATION_BATCHES)),
        validation=workload.tests["dev"],
        tests={"test": workload.tests["test"]},
    )


def dino_on_cifar10(data: Path) -> Workload:
    model = Dinov2ForImageClassification.from_pretrained(_DINO, num_labels=10).eval()
    drawn = torch.randperm(10_000)[: _CALIBRATION_BATCHES * _BATCH_SIZE]
    train, validation = (
        _images(data / "data_batch_1.bin", drawn),
        _images(data / "data_batch_2.bin"),
    )
    probed, test = _images(data / "data_batch_3.bin"), _images(data / "test_batch.bin")
    return _Probed(model, train, validation, {"test": test}, text.accuracy, probed=probed)


@torch.no_grad()
def fit_linear_probe(workload: _Probed) -> None:
    model, batches, features = workload.original, workload.probed, []
    head = model.get_submodule("classifier")
    assert isinstance(head, nn.Linear)
    with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
        for batch in batches:
            model(**batch)
    labels = torch.cat([batch["labels"] for batch in batches])
    probe = LogisticRegression(C=0.01, max_iter=1000).fit(torch.cat(features), labels)
    head.weight.copy_(torch.from_numpy(probe.coef_))
    head.bias.copy_(torch.from_numpy(probe.intercept_))


def _images(file: Path, chosen: torch.Tensor | None = None) -> Batches:
    chosen = torch.arange(_IMAGES) if chosen is None else chosen
    pixels, labels = (each[chosen] for each in images.cifar_records(file))
    enlarged = F.interpolate((pixels / 255 - 0.45) / 0.225, _SIDE, mode="bicubic")
    pairs = zip(enlarged.split(_BATCH_SIZE), labels.split(_BATCH_SIZE), strict=True)
    return [{"pixel_values": own, "labels": classes} for own, classes in pairs]


CUT = {
    "smol": Row("SmolLM2-135M", "wikitext2", smol_on_wikitext2, metric="perplexity"),
    "dino": Row("DINOv2-small", "cifar10", dino_on_cifar10, fit_linear_probe),
    "distilbert": Row("DistilBERT", "sst2", distilbert_on_sst2),
}
"""torch's generator draws their calibration batches."""
