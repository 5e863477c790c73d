"""The peak memory of `shrink`: beside plain fine-tuning, and for Llamas without training.

Each figure is the peak resident size of a process of its own. Weights and batches are random, and
the batches are made as they are read, so that the data itself takes no room.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import cafenet
from experiments.harness import hide_gpus, in_own_process, peak_gb, publish

MODELS = {"resnet18": "25%", "distilbert": "50%"}
# The batches, and the epochs of `shrink`.
CASES = {
    "plain fine-tuning": (8, None),
    "`shrink`": (8, 1),
    "with ten times the data": (80, 1),
    "with `epochs=0`": (8, 0),
}
# The hidden width, that of the MLPs, and the layers.
LLAMAS = [(768, 2048, 12), (768, 2048, 48), (2048, 5632, 6), (2048, 5632, 22)]
_WORDS = 32_000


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


def training_gb(name: str, batches: int, epochs: int | None) -> float:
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
    return peak_gb()


def llama_row(hidden: int, mlp: int, layers: int) -> list[str]:
    import transformers

    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model("llama", vocab_size=_WORDS, **sizes | heads)
    shrink, before = cafenet.shrink, psutil.Process().memory_info().rss / 1e9
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    batches = [{"input_ids": x, "labels": x} for x in torch.randint(_WORDS, (3, 1, 256))]
    options: Any = {"budget": "params=75%", "epochs": 0, "settings": {"device": "cpu"}}
    result = shrink(model.eval(), batches[1:], batches[:1], quiet=True, **options)
    own, small = (2 * each.params / 1e9 for each in (result.original, result.small))
    sizes_gb = (f"{each:.2f}" for each in (own, small, peak_gb() - before - own - small))
    return [f"{result.original.params / 1e6:.0f}M", str(hidden), str(layers), *sizes_gb]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=("training", "llamas"))
    hide_gpus()
    if parser.parse_args().study == "llamas":
        header = ["parameters", "width", "layers", "weights, GB", "result, GB", "beyond both, GB"]
        rows = [in_own_process(llama_row, *each) for each in LLAMAS]
        return publish("experiments.memory llamas", header, rows)
    rows = []
    for name, budget in MODELS.items():
        peaks = [in_own_process(training_gb, name, *case) for case in CASES.values()]
        rows.append([f"{name} at {budget}", *(f"{peak:.2f} GB" for peak in peaks)])
    publish("experiments.memory training", ["model", *CASES], rows)


if __name__ == "__main__":
    main()
