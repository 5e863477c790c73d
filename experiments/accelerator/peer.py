"""`shrink` beside Torch-Pruning: a ResNet-18 at a quarter of its FLOPs, in the same time.

Both get the same batches of CIFAR-10, enlarged to 64 pixels. On a CPU, a few digits stand in.
"""

import copy
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import cafenet
from cafenet.engine.hardware import Hardware
from cafenet.errors import import_extra
from cafenet.progress import Progress
from cafenet.recipes.reading import validate
from cafenet.tasks.images.batches import Batcher
from cafenet.tasks.images.loaders import ImageLoaders
from cafenet.tasks.images.loading import load_data, pixel_statistics
from experiments.accelerator.isolation import Findings
from experiments.accelerator.workloads import Batches
from supernet.tensors import Inputs
from supernet.tracing.counting import dispatched_flops

_SHARE = 0.25
_RATE = 2e-3
_WARMUP = 0.1
_PRUNING_STEPS = 40
_SHARES_OF_THE_TIME = (1, 1 / 2, 1 / 4, 1 / 8)


@dataclass
class _Enlarged:
    batches: Any
    side: int

    def __len__(self) -> int:
        return len(self.batches)

    def set_epoch(self, epoch: int) -> None:
        self.batches.set_epoch(epoch)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return _enlarged(self.batches, self.side)


def _enlarged(batches: Iterable[Any], side: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    return ((F.interpolate(images, side, mode="bilinear"), labels) for images, labels in batches)


def peer(device: str, cifar10: str) -> Findings:
    import_extra("torch_pruning", "peers")
    hardware = Hardware.choose(device)
    is_small = hardware.device.type == "cpu"
    side, seconds = (8, 6) if is_small else (64, 25)
    recipe = validate({"images.channels": 3, "augment.flip": not is_small})
    data = load_data("digits" if is_small else cifar10, recipe, Progress(quiet=True))
    batcher = Batcher(*pixel_statistics(data), hardware.device, hardware.memory_format)
    data = replace(data, train=data.train.to(hardware.device))
    loaders = ImageLoaders(data, recipe, batcher)
    train = _Enlarged(loaders.training(256, seed=0), side)
    test = list(_enlarged(loaders.plain(data.test, 500), side))
    model = (
        cafenet.create_model("resnet20@0.5")
        if is_small
        else torchvision.models.resnet18(num_classes=10)
    )
    _train(model, train, time.perf_counter() + 1.4 * seconds, hardware)
    example = Inputs.of(test[0][0][:1])

    @torch.no_grad()
    def measured(network: nn.Module, started: float) -> Findings:
        taken = time.perf_counter() - started
        right = torch.cat([network(images).argmax(dim=1) == labels for images, labels in test])
        share = dispatched_flops(network, example) / dispatched_flops(model, example)
        accuracy = round(right.float().mean().item() * 100, 1)
        return {"accuracy": accuracy, "seconds": round(taken, 1), "FLOPs left": round(share, 3)}

    found = {"original": {"accuracy": measured(model, 0)["accuracy"]}}
    started = time.perf_counter()
    small = _pruned(copy.deepcopy(model), list(islice(train, 4)))
    theirs = measured(_train(small, train, started + seconds, hardware), started)
    found["Torch-Pruning"], least = theirs, None
    options: Any = {"budget": f"{_SHARE:.0%}", "settings": {"device": device}, "quiet": True}
    for share in _SHARES_OF_THE_TIME:
        started = time.perf_counter()
        try:
            small = cafenet.shrink(
                model, train, test[:1], time_limit=share * seconds, **options
            ).model
        except cafenet.InputError as refusal:
            found[f"CafeNet in {share * seconds:g} s"] = {"refused": str(refusal)}
            break
        ours = found[f"CafeNet in {share * seconds:g} s"] = measured(small, started)
        if ours["accuracy"] < theirs["accuracy"]:
            break
        least = round(ours["seconds"] / theirs["seconds"], 2)
    return found | {"our time to its accuracy, over its time": least}


def _pruned(model: nn.Module, train: Batches) -> nn.Module:
    """By global Taylor importance, in small steps, with fresh gradients for each."""
    tp, example = import_extra("torch_pruning", "peers"), train[0][0][:1]
    pruner = tp.pruner.MetaPruner(
        model.eval(),
        example,
        tp.importance.GroupTaylorImportance(),
        global_pruning=True,
        pruning_ratio=0.9,
        iterative_steps=_PRUNING_STEPS,
        ignored_layers=[each for each in model.modules() if isinstance(each, nn.Linear)],
        round_to=8,
    )
    budget = _SHARE * tp.utils.count_ops_and_params(model, example)[0]
    for step in range(_PRUNING_STEPS):
        images, labels = train[step % len(train)]
        F.cross_entropy(model(images), labels).backward()
        pruner.step()
        model.zero_grad()
        if tp.utils.count_ops_and_params(model, example)[0] <= budget:
            break
    return model


def _train(model: nn.Module, train: _Enlarged, deadline: float, hardware: Hardware) -> nn.Module:
    """A plain eager loop, whose rate rises and falls with the clock."""
    optimizer = torch.optim.AdamW(hardware.place(model).parameters(), fused=True)
    started = time.perf_counter()
    with hardware.training(model):
        for epoch in count():
            train.set_epoch(epoch)
            for images, labels in train:
                done = (time.perf_counter() - started) / max(1e-9, deadline - started)
                if done >= 1:
                    return model.eval()
                optimizer.param_groups[0]["lr"] = _RATE * min(
                    done / _WARMUP, (1 - done) / (1 - _WARMUP)
                )
                with hardware.autocast():
                    loss = F.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    return model
