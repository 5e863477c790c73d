"""An original is trained once, and then kept."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from safetensors.torch import load_model, save_model

from cafenet.engine.hardware import Hardware, to_contiguous
from cafenet.files import replacing
from experiments.benchmark.workload import Workload


def fit_as_in_examples(workload: Workload, epochs: int) -> None:
    hardware, fit = Hardware.choose("cpu", "fp32"), import_module("examples.plain_training").fit
    with hardware.training(hardware.place(workload.original)):
        fit(workload.original, workload.train, workload.loss, epochs)


def original_weights(out: Path, name: str) -> Path:
    return out / "originals" / f"{name}.safetensors"


def train_original(workload: Workload, fit: Callable[[Any], None], weights: Path) -> None:
    model = workload.original
    if not weights.exists():
        fit(workload)
        with replacing(weights) as partial:
            save_model(to_contiguous(model), str(partial))
    load_model(model, weights)
    model.eval().zero_grad()
