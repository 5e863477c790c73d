"""The guide for deploying, without training: what a cut and int8 give, alone and together."""

import argparse
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import cafenet
from cafenet.cli.process import tune_process
from experiments.benchmark.rows import ROWS, add_folder_options, loaded
from experiments.harness import publish

MODELS = ("resnet18", "distilbert")
_BATCHES = 28


def rows_of(name: str, folders: argparse.Namespace) -> list[list[str]]:
    workload = loaded(name, folders)
    parts = workload.train, next(iter(workload.tests.values()))
    train, test = (list(islice(each, _BATCHES)) for each in parts)
    options: dict[str, Any] = {"budget": "50%", "epochs": 0, "settings": {"latency.threads": 1}}
    result = cafenet.shrink(workload.original, train, test, **options)
    with tempfile.TemporaryDirectory() as scratch:
        rows = result.export(Path(scratch, "small.onnx"), quantize="int8").rows
    return [
        [
            f"{ROWS[name].title}, {row.name}",
            f"{row.metric:.1f}",
            f"{row.latency_ms:.2f} ms",
            f"{row.file_bytes / 1e6:.1f} MB",
        ]
        for row in rows
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_folder_options(parser)
    options = parser.parse_args()
    tune_process()
    rows = [row for name in MODELS for row in rows_of(name, options)]
    publish("experiments.int8", ["file", "accuracy", "latency", "size"], rows)


if __name__ == "__main__":
    main()
