"""What a step and an epoch of the supernet cost."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from cafenet.cli.process import tune_process
from cafenet.engine.optimizer import Optimizer
from cafenet.engine.steps import PlainStep, Step
from cafenet.engine.trainer import Trainer
from cafenet.methods.supernet_steps import MinMinStep
from cafenet.methods.widths.pipeline import Pipeline
from cafenet.recipes.schema import TrainingSettings
from cafenet.tasks.images.task import ImageTask
from experiments.harness import cross_entropy
from experiments.speed import peer
from experiments.speed.turns import default_pipeline, in_turns, ratio, spread

STEPS_PER_TURN = {"resnet20": 6, "vgg11": 3, "mobilenet_v2_cifar": 2}
# At 128, three processes that train MobileNetV2 need over 20 GB.
BATCH_SIZES = {"resnet20": 128, "vgg11": 128, "mobilenet_v2_cifar": 64}
TURNS = 5
WARM_UP = 1


def steps(data: Path) -> dict[str, Any]:
    found = {}
    for model in STEPS_PER_TURN:
        workloads = {
            "plain": partial(_plain_steps, model, data),
            "r=0": partial(_supernet_steps, model, data, 0),
            "r=1": partial(_supernet_steps, model, data, 1),
        }
        seconds, peaks = in_turns(workloads, TURNS, WARM_UP)
        found[model] = {
            "seconds": {name: spread(values) for name, values in seconds.items()},
            "r=0 over plain": ratio(seconds["r=0"], seconds["plain"]),
            "r=1 over r=0": ratio(seconds["r=1"], seconds["r=0"]),
            "peak GB": peaks,
        }
    return found


def epochs(data: Path) -> dict[str, Any]:
    """Short epochs, with data but without checkpoints, over the very widths that the peer draws."""
    found = {}
    for model, per_turn in STEPS_PER_TURN.items():
        widths = peer.sampled_widths(model, per_turn * (WARM_UP + TURNS))
        workloads = {
            "CafeNet": partial(_our_epochs, model, data, widths),
            "peer": partial(_peer_epochs, model, data, widths, tuned=False),
            "tuned peer": partial(_peer_epochs, model, data, widths, tuned=True),
        }
        seconds, peaks = in_turns(workloads, TURNS, WARM_UP)
        images = per_turn * BATCH_SIZES[model]
        found[model] = {
            "images a second": {
                name: spread([images / each for each in values]) for name, values in seconds.items()
            },
            **{
                f"{name} over CafeNet": ratio(seconds[name], seconds["CafeNet"])
                for name in ("peer", "tuned peer")
            },
            "peak GB": peaks,
        }
    return found


def profile(data: Path) -> dict[str, Any]:
    """Where a step at r = 0 spends its time, and how far it is from plain matrix products."""
    workloads = [{model: partial(_profiled_steps, model, data)} for model in STEPS_PER_TURN]
    return {
        model: values[0] for each in workloads for model, values in in_turns(each, 1)[0].items()
    }


class _LowRateOptimizer(Optimizer):
    """Ignores the schedule, so that repeated steps on one batch do not diverge."""

    def step(self, factor: float) -> None:
        super().step(0.01)


def _task_on_first(pipeline: Pipeline, images: int, settings: TrainingSettings) -> ImageTask:
    """With the bare cross-entropy, which the peer has too."""
    task = pipeline.tasks.for_test(settings)
    return replace(task, train=task.train.take(torch.arange(images)), loss=F.cross_entropy)


def _step_timer(
    pipeline: Pipeline, model: nn.Module, step: Step, task: ImageTask, decay_unused: bool
) -> Callable[[int], float]:
    """From a seed to the seconds of one step, with all of the task's images as the batch."""
    optimizer = partial(_LowRateOptimizer, decay_unused=decay_unused)
    trainer = Trainer("step", model, task, task.settings, 0, pipeline.runtime, None, optimizer)

    def timed_step(seed: int) -> float:
        rng = np.random.default_rng(seed)
        batches = list(task.batcher.plain(task.train, len(task.train)))
        with pipeline.runtime.hardware.training(model):
            started = time.perf_counter()
            trainer.take_step(step, batches, rng).item()
            return time.perf_counter() - started

    return timed_step


def _seeds(model: str) -> Iterator[range]:
    """Those of each turn's steps. A seed decides the widths, which all workloads share."""
    return (
        range(first, first + STEPS_PER_TURN[model]) for first in count(0, STEPS_PER_TURN[model])
    )


def _plain_steps(model: str, data: Path) -> Iterator[float]:
    tune_process()
    with default_pipeline(model, data, {}) as pipeline:
        task = _task_on_first(pipeline, BATCH_SIZES[model], pipeline.recipe.retrain)

        def steady_step(seed: int) -> float:
            network = pipeline.net.extract(pipeline.net.sample(seed))
            step = PlainStep(network, task)
            timed_step = _step_timer(pipeline, network, step, task, decay_unused=True)
            # The first step builds the kernels and the momentum, which a plain model does once.
            return [timed_step(seed) for _ in range(2)][-1]

        for seeds in _seeds(model):
            yield float(np.mean([steady_step(seed) for seed in seeds]))


def _supernet_steps(model: str, data: Path, offset: int) -> Iterator[float]:
    tune_process()
    with default_pipeline(model, data, {"space.offset": offset}) as pipeline:
        timed_step = _supernet_timer(pipeline)
        for seeds in _seeds(model):
            yield float(np.mean([timed_step(seed) for seed in seeds]))


def _supernet_timer(pipeline: Pipeline) -> Callable[[int], float]:
    net, settings = pipeline.net, pipeline.recipe.supernet
    task = _task_on_first(pipeline, BATCH_SIZES[pipeline.recipe.model], settings)
    step = MinMinStep(net, cross_entropy, net.sample, pipeline.runtime.ranks)
    return _step_timer(pipeline, net, step, task, settings.decay_unused)


def _profiled_steps(model: str, data: Path) -> Iterator[dict[str, Any]]:
    tune_process()
    with default_pipeline(model, data, {"space.offset": 0}) as pipeline:
        net, timed_step = pipeline.net, _supernet_timer(pipeline)
        warm_up = range(WARM_UP * STEPS_PER_TURN[model])
        timed = range(len(warm_up), 2 * len(warm_up))
        for seed in warm_up:
            timed_step(seed)
        # The first step at some widths also compiles their kernels; the second finds them cached.
        first, second = np.mean([(timed_step(seed), timed_step(seed)) for seed in timed], axis=0)
        # Recording disturbs the heap at first, so the second recording counts.
        for _ in range(2):
            with torch.profiler.profile() as profiler:
                for seed in timed[-3:]:
                    timed_step(seed)
        # The backward pass costs twice the forward pass.
        flops = 3 * BATCH_SIZES[model] * np.mean([net.flops(net.sample(seed)) for seed in timed])
        matrix = torch.randn(2048, 2048, device=pipeline.runtime.hardware.device)
        with pipeline.runtime.hardware.autocast():
            product_seconds = min(_product_seconds(matrix) for _ in range(10))
    times = {event.key: event.self_cpu_time_total for event in profiler.key_averages()}
    dearest = sorted(times, key=times.__getitem__, reverse=True)[:12]
    yield {
        "new widths over repeated ones": round(first / second, 2),
        "G multiply-adds a second": {
            "step": round(flops / first / 1e9, 1),
            "matrix product": round(len(matrix) ** 3 / product_seconds / 1e9, 1),
        },
        "share of a repeated step": {
            name: round(times[name] / sum(times.values()), 3) for name in dearest
        },
    }


def _product_seconds(matrix: torch.Tensor) -> float:
    started = time.perf_counter()
    (matrix @ matrix)[0, 0].item()
    return time.perf_counter() - started


def _our_epochs(model: str, data: Path, widths: list[dict[str, int]]) -> Iterator[float]:
    tune_process()
    with default_pipeline(
        model,
        data,
        {"space.offset": 0, "supernet.epochs": 1, "supernet.batch_size": BATCH_SIZES[model]},
    ) as pipeline:
        runtime, settings = pipeline.runtime, pipeline.recipe.supernet
        net = runtime.hardware.place(pipeline.net)
        replayed = ({group.name: each[group.name] for group in net.groups} for each in widths)
        step = MinMinStep(net, cross_entropy, lambda rng: next(replayed), runtime.ranks)
        task = _task_on_first(pipeline, STEPS_PER_TURN[model] * BATCH_SIZES[model], settings)
        optimizer = partial(Optimizer, decay_unused=settings.decay_unused)
        for seed in count():
            started = time.perf_counter()
            Trainer("epoch", net, task, settings, seed, runtime, None, optimizer).train(step)
            yield time.perf_counter() - started


def _peer_epochs(
    model: str, data: Path, widths: list[dict[str, int]], tuned: bool
) -> Iterator[float]:
    """`tuned` gives the peer our precision, layout, allocator settings, batches and fused SGD.

    That is all that its user could set. Our own batch norm and 1x1 convolution are not among it.
    """
    with default_pipeline(model, data, {}) as pipeline, ExitStack() as stack:
        hardware, images = pipeline.runtime.hardware, STEPS_PER_TURN[model] * BATCH_SIZES[model]
        hardware = replace(hardware, own_kernels=False)
        if tuned:
            tune_process()
        else:
            hardware = replace(hardware, bf16=False, memory_format=torch.contiguous_format)
        supernet = hardware.place(peer.autonas_supernet(model)).train()
        optimizer = torch.optim.SGD(
            supernet.parameters(), 0.01, 0.9, weight_decay=5e-4, fused=tuned or None
        )
        loader = peer.usual_loader(data, images, True, BATCH_SIZES[model])
        split = pipeline.tasks.data.train.take(torch.arange(images))
        if tuned:
            stack.enter_context(hardware.training(supernet))
        peer.reseed(0)
        for turn in count():
            started = time.perf_counter()
            ours = pipeline.tasks.batcher.epoch(
                split, BATCH_SIZES[model], pipeline.recipe.augment, 0, turn
            )
            for inputs, labels in ours if tuned else loader:
                with hardware.autocast():
                    loss = F.cross_entropy(
                        supernet(inputs.to(hardware.device)), labels.to(hardware.device)
                    )
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            loss.item()
            seconds = time.perf_counter() - started
            if peer.current_widths(supernet) != widths[(turn + 1) * STEPS_PER_TURN[model] - 1]:
                raise RuntimeError("The peer has drawn other widths than CafeNet was given.")
            yield seconds
