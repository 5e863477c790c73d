"""Where the time of `shrink` goes, and how much faster its results are in ONNX Runtime."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cafenet
from cafenet.engine.hardware import Hardware, to_contiguous
from cafenet.engine.latency import prepare, time_in_turn
from cafenet.engine.trainer import Trainer
from cafenet.methods.shrinking.result import ShrinkResult
from cafenet.progress import Progress
from cafenet.recipes.schema import Target
from cafenet.seeding import seeded
from cafenet.tasks.batch import Batch
from cafenet.tasks.task import Task
from experiments.harness import cross_entropy
from supernet.tensors import Inputs

TRAINING_IMAGES = 5000
VALIDATION_IMAGES = 1000
_DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_VALIDATION_SENTENCES = 128
_STEPS_PER_PLAIN_ONE = 10
_SECONDS_PER_TIMING = 3.0


def resnet18(data: Path) -> dict[str, Any]:
    """With the defaults of `shrink`, at 64 pixels, after one epoch of fine-tuning."""
    import timm

    with seeded(0):
        model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
        train, val = (_images(data, part) for part in ("train", "test"))
        plain_step = _plain_stepper(model, Hardware.choose())
        for batch in train:
            plain_step(batch)
    result, times = timed_shrink(to_contiguous(model).eval(), train, val, budget="25%", epochs=5)
    examples = {f"{side} pixels": torch.randn(1, 3, side, side) for side in (64, 224)}
    return times | _speed_ups(result, examples)


def distilbert(sst2: Path) -> dict[str, Any]:
    """Without training, which would not change how long a pass takes."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(_DISTILBERT)
    tokenizer: Any = AutoTokenizer.from_pretrained(_DISTILBERT)
    tokenize = partial(tokenizer, return_tensors="pt")

    def collate(lines: list[str]) -> dict[str, torch.Tensor]:
        sentences, labels = zip(*(line.split("\t") for line in lines), strict=True)
        batch = tokenize(list(sentences), padding=True)
        return {**batch, "labels": torch.tensor(list(map(int, labels)))}

    train: Any = (sst2 / "train.tsv").read_text("utf-8").splitlines()
    val: Any = (sst2 / "dev.tsv").read_text("utf-8").splitlines()[:_VALIDATION_SENTENCES]
    loaders = (DataLoader(each, 16, each is train, collate_fn=collate) for each in (train, val))
    result = cafenet.shrink(model, *loaders, budget="25%", epochs=0)
    examples = {
        f"{count} tokens": dict(tokenize("good " * count, truncation=True, max_length=count))
        for count in (32, 128)
    }
    return _speed_ups(result, examples)


def timed_shrink(*arguments: Any, **options: Any) -> tuple[ShrinkResult, dict[str, Any]]:
    """For batches of (inputs, classes). Plain steps run in between, and are off the clock."""
    clocks = _Clocks()
    with clocks.installed(), clocks.of("all"):
        result = cafenet.shrink(*arguments, **options)
    seconds = clocks.seconds
    if not all(seconds[name] for name in ("Training", "Measuring importance", "plain steps")):
        raise RuntimeError(f"Some phase of `shrink` was not timed: {dict(seconds)}")
    with_importance = seconds["steps"] + seconds["Measuring importance"]
    ratios = {
        "step with importance over plain": with_importance - seconds["teacher"],
        "the same with the teacher": with_importance,
    }
    return result, {
        "seconds": {name: round(value, 1) for name, value in seconds.items()},
        **{name: round(value / seconds["plain steps"], 2) for name, value in ratios.items()},
        "share that is not training": round(1 - seconds["Training"] / seconds["all"], 3),
    }


class _Clocks:
    """Phases are known by the titles of their progress bars."""

    def __init__(self) -> None:
        self.seconds: Any = Counter()
        self._paused = 0.0

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        started = time.perf_counter() - self._paused
        yield
        self.seconds[name] += time.perf_counter() - self._paused - started

    @contextmanager
    def _pause(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._paused += time.perf_counter() - started

    @contextmanager
    def installed(self) -> Iterator[None]:
        task, train = Progress.task, Trainer.train

        @contextmanager
        def timed_task(progress: Progress, title: str, *rest: int) -> Iterator[Any]:
            name = "Training" if title.startswith("Training") else title.partition(",")[0]
            with self.of(name), task(progress, title, *rest) as advance:
                yield advance

        def timed_training(trainer: Trainer, *arguments: Any, **options: Any) -> None:
            with self._beside_plain_steps(trainer):
                train(trainer, *arguments, **options)

        with (
            patch.object(Progress, "task", timed_task),
            patch.object(Trainer, "train", timed_training),
        ):
            yield

    @contextmanager
    def _beside_plain_steps(self, trainer: Trainer) -> Iterator[None]:
        """From one cut to the next, so all steps have the same shapes."""
        take_step, forward, first = Trainer.take_step, Task.forward, trainer.steps_done
        plain: list[float] = []
        with self._pause():
            net = trainer._model
            plain_step = _plain_stepper(net.extract(net.widest), trainer._runtime.hardware)

        def timed_forward(*arguments: Any) -> Any:
            if torch.is_grad_enabled():
                return forward(*arguments)
            with self.of("teacher"):
                return forward(*arguments)

        def timed_step(_: Trainer, step: Any, batches: list[Batch], rng: Any) -> Any:
            with self.of("steps"), patch.object(Task, "forward", timed_forward):
                loss = take_step(trainer, step, batches, rng)
                loss.item()
            if (trainer.steps_done - first) % _STEPS_PER_PLAIN_ONE == 1:
                with self._pause():
                    # The first step builds the optimizer's state.
                    seconds = [plain_step(batches[0]) for _ in range(1 if plain else 2)][-1]
                plain.append(seconds / len(batches[0][0]))
            examples.append(len(batches[0][0]))
            return loss

        examples: list[int] = []
        with patch.object(Trainer, "take_step", timed_step):
            yield
        self.seconds["plain steps"] += sum(examples) * median(plain or [0])


def _plain_stepper(model: nn.Module, hardware: Hardware) -> Callable[[Batch], float]:
    """A loop that a user would write, in our precision and layout. A step returns its seconds."""
    hardware = replace(hardware, own_kernels=False)
    optimizer = torch.optim.AdamW(hardware.place(model).parameters(), 1e-3, fused=True)

    def step(batch: Batch) -> float:
        with hardware.training(model):
            started = time.perf_counter()
            with hardware.autocast():
                loss = cross_entropy(model, [each.to(hardware.device) for each in batch])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            return time.perf_counter() - started

    return step


def _images(data: Path, part: str) -> DataLoader[Any]:
    with np.load(data) as arrays:
        pixels, labels = (torch.from_numpy(arrays[f"{axis}_{part}"]) for axis in "xy")
    images = F.interpolate(
        pixels.permute(0, 3, 1, 2).contiguous() / 255 * 4 - 2, 64, mode="bilinear"
    )
    return DataLoader(TensorDataset(images, labels.long()), 64, shuffle=part == "train")


def _speed_ups(result: ShrinkResult, examples: dict[str, Any]) -> dict[str, Any]:
    target, found = Target(runtime="onnxruntime", threads=torch.get_num_threads()), {}
    both = result.original, result.small
    for name, example in examples.items():
        passes = [prepare(each.model, Inputs.of(example), target) for each in both]
        before, after = time_in_turn(passes, target, _SECONDS_PER_TIMING)
        found[name] = round(before / after, 2)
    return {
        "share of the FLOPs": round(result.small.flops / result.original.flops, 3),
        "accuracy before and after": [round(each.metric, 2) for each in both],
        "speed-up in ONNX Runtime": found,
    }
