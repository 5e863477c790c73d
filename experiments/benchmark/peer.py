"""A peer in a given wall time: set-up, pruning, and fine-tuning for all that is left."""

import copy
from itertools import islice
from time import perf_counter

import torch
from torch import nn

from experiments.benchmark.fastnas import FastNas
from experiments.benchmark.peer_models import with_linear_layers
from experiments.benchmark.peer_pruning import Pruner
from experiments.benchmark.peer_settings import SCHEDULES, PeerSettings
from experiments.benchmark.peer_teacher import PeerTeacher
from experiments.benchmark.training import Training, seconds_per_epoch
from experiments.benchmark.workload import Workload

_PRUNING_SHARE = 0.3


def prune_and_train(
    workload: Workload, budget: int, seconds: float, seed: int, settings: PeerSettings
) -> nn.Module:
    end = perf_counter() + seconds
    torch.manual_seed(seed)
    model = with_linear_layers(copy.deepcopy(workload.original))
    return pruned_until(end, model, Training(workload, settings), budget, settings)


def pruned_until(
    end: float, model: nn.Module, training: Training, budget: int, settings: PeerSettings
) -> nn.Module:
    workload = training.workload
    teacher = PeerTeacher(workload, training.hardware, settings) if settings.distill else None
    full = workload.flops(model)
    example = workload.example()
    pruner = (
        FastNas(model, training, settings) if settings.fastnas else Pruner(model, example, settings)
    )
    rounds, steps = SCHEDULES[settings.schedule]
    for turn in range(rounds):
        for step in range(turn * steps + 1, (turn + 1) * steps + 1):
            if settings.importance != "magnitude":
                # One shot has only one gradient to go by, so it gets more batches.
                count = settings.gradient_batches * (4 if rounds * steps == 1 else 1)
                _take_gradients(model, training, count)
            pruner.prune_to(round(full * (budget / full) ** (step / (rounds * steps))))
        if teacher:
            training.distillation = teacher.step(model, pruner.kept_features, pruner.kept_hidden)
        if turn == 0:
            start = perf_counter()
        share = 1 if turn + 1 == rounds else _PRUNING_SHARE * (turn + 1) / (rounds - 1)
        training.train(model, (start, end), until=start + share * (end - start))
    return model.eval()


def usual_seconds(workload: Workload, budget: int) -> dict[str, float]:
    """Of `pruning` with the settings that the tuning starts from, and of an `epoch` after it."""
    start = perf_counter()
    model = prune_and_train(workload, budget, 0, 0, PeerSettings())
    return {"pruning": perf_counter() - start, "epoch": seconds_per_epoch(workload, model)}


def _take_gradients(model: nn.Module, training: Training, batches: int) -> None:
    model.zero_grad()
    with training.hardware.training(training.hardware.place(model)):
        # Dropout only adds noise, but the statistics of batch norm are stale after a cut.
        for module in model.modules():
            module.training = isinstance(module, nn.BatchNorm2d)
        for batch in islice(training.batches, batches):
            with training.hardware.autocast():
                loss, _ = training.workload.forward(model, batch)
            loss.backward()
