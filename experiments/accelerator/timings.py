"""The time of a training step within a real call, beside a step with nothing around it.

On CUDA that bare step is one graph. On a CPU it runs eagerly, on tensors so small that only the
host counts.
"""

import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

import cafenet
from cafenet.engine.capture import CudaGraphs
from cafenet.engine.hardware import Hardware
from cafenet.engine.trainer import Trainer
from experiments.accelerator.isolation import Findings
from experiments.harness import publish, ratio, spread
from supernet.tensors import copied, map_tensors, tensors_in

_TURNS = 7
_STEPS_IN_A_TURN = 20
# The first turn builds kernels and graphs, and does not count.
_STEPS = (_TURNS + 2) * _STEPS_IN_A_TURN
_BATCHES = 4
_CLASSES = 10

Build = Callable[[], nn.Module]
Bare = Callable[[], object]


def _images(count: int, side: int) -> Any:
    return torch.randn(count, 3, side, side), torch.randint(_CLASSES, (count,))


def _tokens(count: int, length: int) -> Any:
    tokens = torch.randint(1000, (count, length))
    labels = torch.randint(2, (count,))
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}


def _distilbert() -> nn.Module:
    return transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())


_ours = cafenet.create_model
_torchvision = partial(torchvision.models.get_model, num_classes=_CLASSES)
_vit = partial(timm.create_model, "vit_small_patch16_224", num_classes=_CLASSES)
_ON_A_GPU: dict[str, tuple[Build, Callable[[], Any]]] = {
    "ResNet-20": (partial(_ours, "resnet20"), partial(_images, 128, 32)),
    "ResNet-56": (partial(_ours, "resnet56"), partial(_images, 512, 32)),
    "ResNet-18": (partial(_torchvision, "resnet18"), partial(_images, 64, 64)),
    "MobileNetV2": (partial(_torchvision, "mobilenet_v2"), partial(_images, 64, 224)),
    "ResNet-50": (partial(_torchvision, "resnet50"), partial(_images, 128, 224)),
    "ViT-S": (_vit, partial(_images, 64, 224)),
    "DistilBERT": (_distilbert, partial(_tokens, 32, 64)),
}
_ON_A_CPU: dict[str, tuple[Build, Callable[[], Any]]] = {
    "ResNet-20": (partial(_ours, "resnet20"), partial(_images, 2, 8)),
    "ViT": (partial(_vit, img_size=32, embed_dim=32, num_heads=4), partial(_images, 2, 32)),
}


def steps(device: str) -> Findings:
    """A step of `shrink` that distils, over a bare one with AdamW and a KL loss."""
    hardware = Hardware.choose(device)
    workloads = _ON_A_CPU if hardware.device.type == "cpu" else _ON_A_GPU
    settings = {"device": device, "shrink.distill_on": "all", "shrink.refit_passes": 0}
    settings |= {"shrink.calibration_examples": 2}
    found = {}
    for name, (build, new_batch) in workloads.items():
        model, train = build().to(hardware.device), _batches(new_batch, hardware)
        options: dict[str, Any] = {"budget": "50%", "epochs": 1, "settings": settings}
        call = partial(cafenet.shrink, model, train, train[:1], **options)
        found[name] = _in_turns(call, train[0], model)
        if hardware.device.type == "cpu" and name.startswith("ResNet"):
            # Muon's arithmetic follows the size of the kernels, however small the batch is.
            call = partial(call, settings=settings | {"shrink.kernel_lr": 0.0})
            found[f"{name} without Muon"] = _in_turns(call, train[0], model)
    return found


def minmin(device: str) -> Findings:
    """A default step of the supernet, over a bare one of its widest network."""
    hardware = Hardware.choose(device)
    size = (2, 8) if hardware.device.type == "cpu" else (128, 32)
    train = _batches(partial(_images, *size), hardware)
    data, settings = (train * 2, train[:1]), {"device": device}
    call = partial(cafenet.run, model=partial(_ours, "resnet56"), data=data, settings=settings)
    return {"ResNet-56": _in_turns(partial(_in_a_folder, call), train[0], None)}


def publish_steps(found: Findings) -> None:
    """From the findings of both parts."""
    supernets = {f"{name}'s supernet": each for name, each in found["minmin"].items()}
    rows = [
        [
            name + ("" if each["is captured"] else ", without a graph"),
            " x ".join(map(str, each["batch"])),
            f"{each['ms']['median']} ms",
            f"{each['over the bare step']['median']:.2f}",
        ]
        for name, each in (found["steps"] | supernets).items()
        if isinstance(each, dict)
    ]
    publish("experiments.accelerator", ["model", "batch", "a step", "over the bare step"], rows)


def _in_a_folder(call: Callable[..., object]) -> None:
    with tempfile.TemporaryDirectory() as out:
        call(out=out)


def _batches(new_batch: Callable[[], Any], hardware: Hardware) -> list[Any]:
    batches = [new_batch() for _ in range(_BATCHES)]
    return map_tensors(lambda each: each.to(hardware.device), batches) * (_STEPS // _BATCHES)


class _Measured(BaseException):
    """Ends the call."""


def _in_turns(call: Callable[[], object], batch: Any, teacher: nn.Module | None) -> Findings:
    """A turn of the call's own includes all that lies between its steps."""
    take_step, own, bare_seconds = Trainer.take_step, list[float](), list[float]()
    bare, started, replays = None, 0.0, 0

    def timed(trainer: Trainer, *arguments: Any) -> Any:
        nonlocal bare, started, replays
        hardware = trainer._runtime.hardware
        if trainer.steps_done and not trainer.steps_done % _STEPS_IN_A_TURN:
            own.append(_now(hardware) - started)
            bare = bare or _bare_step(copied(trainer._model.model), teacher, batch, hardware)
            started = _now(hardware)
            for _ in range(_STEPS_IN_A_TURN):
                bare()
            bare_seconds.append(_now(hardware) - started)
            if len(own) > _TURNS:
                replays = getattr(trainer._passes, "replays", 0)
                raise _Measured
            started = _now(hardware)
        return take_step(trainer, *arguments)

    with patch.object(Trainer, "take_step", timed), suppress(_Measured):
        call()
    return {
        "batch": list(next(iter(tensors_in(batch))).shape),
        "ms": spread([1000 * each / _STEPS_IN_A_TURN for each in own[1:]]),
        "over the bare step": ratio(own[1:], bare_seconds[1:]),
        "is captured": replays > 0,
    }


def _now(hardware: Hardware) -> float:
    if hardware.device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize(hardware.device)
    return time.perf_counter()


def _bare_step(model: nn.Module, teacher: nn.Module | None, batch: Any, hardware: Hardware) -> Bare:
    is_cuda, is_mapping = hardware.device.type == "cuda", isinstance(batch, dict)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=is_cuda)
    teacher = teacher and hardware.place(copied(teacher)).eval()

    def logits(network: nn.Module) -> torch.Tensor:
        return network(batch["input_ids"]).logits if is_mapping else network(batch[0])

    def step() -> None:
        with hardware.autocast():
            own = logits(model).float().log_softmax(1)
            loss = F.nll_loss(own, batch["labels" if is_mapping else 1])
            if teacher:
                with torch.no_grad():
                    taught = logits(teacher).float().softmax(1)
                loss = loss + F.kl_div(own, taught, reduction="batchmean")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    if not is_cuda:
        return step
    graphs = CudaGraphs(hardware.device)
    with graphs.warming():
        step()
        step()
        replay, _ = graphs.record(step)
    # The graph holds only the addresses of its weights and batch. `step` keeps them alive.
    return partial(lambda kept: replay(), step)
