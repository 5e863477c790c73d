"""The peak memory of `shrink`, over that of plainly fine-tuning the same model.

Each figure is the peak resident size of a process of its own. Weights and batches are random, and
the batches are made as they are read, so that the data itself takes no room.
"""

import resource
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import cafenet

MODELS = {"resnet18": "25%", "distilbert": "50%"}
# The batches, and the epochs of `shrink`.
CASES = {
    "plain fine-tuning": (8, None),
    "`shrink`": (8, 1),
    "with ten times the data": (80, 1),
    "with `epochs=0`": (8, 0),
}


@dataclass(frozen=True)
class Batches:
    model: str
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self.count):
            if self.model == "resnet18":
                yield torch.randn(64, 3, 64, 64), torch.randint(10, (64,))
            else:
                yield {
                    "input_ids": torch.randint(30_000, (32, 16)),
                    "labels": torch.randint(2, (32,)),
                }


def build(name: str) -> nn.Module:
    if name == "resnet18":
        return torchvision.models.resnet18(num_classes=10)
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    return DistilBertForSequenceClassification(DistilBertConfig())


def peak_gb(name: str, batches: int, epochs: int | None) -> float:
    """Of `shrink` for so many epochs; with None, of one plain epoch with AdamW."""
    torch.manual_seed(0)
    model, train = build(name), Batches(name, batches)
    if epochs is None:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        for batch in train:
            optimizer.zero_grad()
            is_pair = isinstance(batch, tuple)
            (
                F.cross_entropy(model(batch[0]), batch[1]) if is_pair else model(**batch).loss
            ).backward()
            optimizer.step()
    else:
        options: Any = {"budget": MODELS[name], "epochs": epochs, "settings": {"device": "cpu"}}
        cafenet.shrink(model, train, Batches(name, 2), quiet=True, **options)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main() -> None:
    # Not at the top, where it would load CafeNet into the plain process too.
    from experiments.harness import publish

    rows = []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, budget in MODELS.items():
            peaks = [pool.submit(peak_gb, name, *case).result() for case in CASES.values()]
            rows.append([f"{name} at {budget}", *(f"{peak:.2f} GB" for peak in peaks)])
    publish("experiments.memory", ["model", *CASES], rows)


if __name__ == "__main__":
    main()
