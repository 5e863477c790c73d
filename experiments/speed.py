"""Time each feature through Python and through the command. It needs an idle machine."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from typing import Any

import numpy as np
import torch

import cafenet
from experiments.harness import in_own_process, publish

MODELS = {"small": ("resnet20", 32), "large": ("torchvision:resnet50", 64)}
IMAGES, BATCH_SIZE, CLASSES = 128, 32, 10
# In the order of the table. The cut writes the folder that the later ones read.
COMMANDS = {
    "start-up": "--help",
    "tracing": "inspect --model {model} --data images.npz",
    "the cut": "shrink --model {model} --weights weights.pt --data images.npz --budget 50% "
    "--epochs 0 --out by-command",
    "the latency profile": "profile --model {model} --data images.npz",
    "export to ONNX": "export by-command --out by-command.onnx",
    "evaluation": "evaluate by-command",
    "loading": None,
    "the report": "report by-command",
}

Seconds = dict[str, float]


def seconds_of(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def python(*arguments: str) -> None:
    ended = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if ended.returncode:
        raise RuntimeError(f"python {' '.join(arguments)} failed:\n{ended.stderr}")


def write_inputs(name: str, side: int) -> None:
    """Random images and weights, since the times do not depend on what a model has learnt."""
    pixels = np.random.default_rng(0).integers(0, 256, (2, IMAGES, side, side, 3), dtype=np.uint8)
    labels = np.arange(IMAGES) % CLASSES
    np.savez("images.npz", x_train=pixels[0], y_train=labels, x_test=pixels[1], y_test=labels)
    torch.manual_seed(0)
    torch.save(cafenet.create_model(name, CLASSES).state_dict(), "weights.pt")


def through_python(name: str) -> Seconds:
    model, arrays = cafenet.create_model(name, CLASSES), np.load("images.npz")
    model.load_state_dict(torch.load("weights.pt"))
    images = torch.tensor(arrays["x_train"]).permute(0, 3, 1, 2).contiguous() / 255
    labels = torch.tensor(arrays["y_train"])
    batches = list(zip(images.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True))
    cut: dict[str, Any] = {"budget": "50%", "epochs": 0, "out": "by-python", "quiet": True}
    calls: dict[str, Callable[[], Any]] = {
        "start-up": partial(python, "-c", "from cafenet import shrink"),
        "tracing": partial(cafenet.Supernet, model, images[:1]),
        "the cut": partial(cafenet.shrink, model, batches, batches, **cut),
        "export to ONNX": partial(cafenet.export, "by-python", "by-python.onnx", model=model),
        "evaluation": partial(cafenet.evaluate, "by-python", batches, model=model),
        "loading": partial(cafenet.load, "by-python", model),
    }
    return {feature: seconds_of(call) for feature, call in calls.items()}


def through_the_command(name: str) -> Seconds:
    return {
        feature: seconds_of(partial(python, "-m", "cafenet", *command.format(model=name).split()))
        for feature, command in COMMANDS.items()
        if command
    }


def main() -> None:
    columns = {}
    for size, (name, side) in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            write_inputs(name, side)
            columns[f"{size}, Python"] = in_own_process(through_python, name)
            columns[f"{size}, command"] = through_the_command(name)
    rows = [
        [feature, *(f"{each[feature]:.2f}" if feature in each else "" for each in columns.values())]
        for feature in COMMANDS
    ]
    publish("experiments.speed", ["seconds", *columns], rows)


if __name__ == "__main__":
    main()
