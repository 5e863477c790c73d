"""The guide for deploying, without training: what a cut and int8 give, alone and together."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import cafenet
from cafenet.cli.process import tune_process
from experiments.benchmark.originals import original_weights, train_original
from experiments.benchmark.rows import ROWS
from experiments.harness import publish

MODELS = {"resnet18": "ResNet-18", "distilbert": "DistilBERT"}
_BATCHES = 28


def rows_of(name: str, data: Path, out: Path) -> list[list[str]]:
    workload = ROWS[name].load(data)
    if fit := ROWS[name].fit:
        train_original(workload, fit, original_weights(out, name))
    workload = workload.shortened(_BATCHES)
    options: dict[str, Any] = {"budget": "50%", "epochs": 0, "settings": {"latency.threads": 1}}
    test = next(iter(workload.tests.values()))
    result = cafenet.shrink(workload.original, workload.train, test, **options)
    with tempfile.TemporaryDirectory() as scratch:
        rows = result.export(Path(scratch, "small.onnx"), quantize="int8").rows
    return [
        [
            f"{MODELS[name]}, {row.name}",
            f"{row.metric:.1f}",
            f"{row.latency_ms:.2f} ms",
            f"{row.file_bytes / 1e6:.1f} MB",
        ]
        for row in rows
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in MODELS:
        parser.add_argument(f"--{ROWS[name].data}", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="keeps originals")
    options = parser.parse_args()
    tune_process()
    rows = [
        row
        for name in MODELS
        for row in rows_of(name, getattr(options, ROWS[name].data), options.out)
    ]
    publish("experiments.int8", ["file", "accuracy", "latency", "size"], rows)


if __name__ == "__main__":
    main()
