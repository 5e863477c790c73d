"""How much of a sentence embedder survives at half its FLOPs, without labels.

python -m experiments.embedder SST2
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from torch.utils.data import DataLoader

import cafenet
from cafenet.cli.process import tune_process
from experiments.harness import publish

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EPOCHS = 3
BATCH_SIZE = 32
NEIGHBOURS = 10


def sentences_of(path: Path) -> list[str]:
    return [line.split("\t")[0] for line in path.read_text(encoding="utf-8").splitlines()]


def batches_of(sentences: list[str], model: SentenceTransformer) -> DataLoader[Any]:
    """Sentences of like length need little padding. The batches come in a random order."""
    ordered = sorted(sentences, key=lambda each: len(model.tokenizer.tokenize(each)))
    starts = range(0, len(ordered), BATCH_SIZE)
    batches: Any = [(model.preprocess(ordered[at : at + BATCH_SIZE]),) for at in starts]
    return DataLoader(batches, batch_size=None, shuffle=True)


def neighbour_overlap(own: torch.Tensor, wanted: torch.Tensor) -> float:
    ours, theirs = (
        (each @ each.T).fill_diagonal_(-torch.inf).topk(NEIGHBOURS).indices
        for each in map(F.normalize, (own, wanted))
    )
    return (ours[:, :, None] == theirs[:, None]).any(dim=2).float().mean().item()


def main(data: Path) -> None:
    tune_process()
    model = SentenceTransformer(MODEL)
    train, dev, test = (sentences_of(data / f"{split}.tsv") for split in ("train", "dev", "test"))
    wanted = model.encode(test, convert_to_tensor=True)
    loaders = batches_of(train, model), batches_of(dev, model)
    result = cafenet.shrink(model, *loaders, budget="50%", epochs=EPOCHS)
    print(result)
    with TemporaryDirectory() as folder:
        small: Any = result.model
        small.save_pretrained(folder)
        loaded = SentenceTransformer(folder, trust_remote_code=True)
        own = loaded.encode(test, convert_to_tensor=True)
    share = result.small.flops / result.original.flops
    cosine, overlap = F.cosine_similarity(own, wanted).mean(), neighbour_overlap(own, wanted)
    row = [f"{share:.1%}", f"{cosine:.3f}", f"{overlap:.1%}"]
    publish("experiments.embedder", ["FLOPs", "cosine", "neighbours kept"], [row])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
