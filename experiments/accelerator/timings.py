"""The time of one training step, in several forms that take turns."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

import cafenet
from cafenet.engine.distributed import Ranks
from cafenet.engine.hardware import Hardware
from cafenet.engine.optimizer import Optimizer
from cafenet.engine.steps import Step
from cafenet.methods.supernet_steps import MinMinStep
from cafenet.recipes.schema import SupernetSettings
from experiments import masked_step
from experiments.accelerator.checks import within
from experiments.accelerator.isolation import Findings
from experiments.harness import cross_entropy, ratio, spread
from supernet.tensors import Inputs, sent

_TURNS = 5


@dataclass(frozen=True)
class _Size:
    models: tuple[str, ...]
    batch_size: int
    steps: int
    """In a turn."""

    @classmethod
    def on(cls, hardware: Hardware) -> "_Size":
        if hardware.device.type == "cpu":
            return cls(("resnet20@0.5",), 4, 1)
        return cls(("resnet20", "vgg11", "mobilenet_v2_cifar"), 128, 10)

    def batch(self, hardware: Hardware) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = torch.randn(self.batch_size, 3, 32, 32), torch.arange(self.batch_size) % 10
        return (
            images.to(hardware.device, memory_format=hardware.memory_format),
            labels.to(hardware.device),
        )


def graph(device: str) -> Findings:
    """The masked step, which on CUDA is a captured graph, beside the sliced one."""
    hardware, found = Hardware.choose(device), {}
    size = _Size.on(hardware)
    images, labels = size.batch(hardware)
    for offset in (0, 1):
        net = hardware.place(_supernet(size.models[0], offset))
        with hardware.training(net):
            error = masked_step.gradient_error(net, images[:16], labels[:16])
            found[f"r={offset}"] = {
                "gradient": within(error, masked_step.tolerance(hardware.device)),
                **masked_step.timings(net, images, labels, hardware, size.steps),
            }
    return found


def steps(device: str) -> Findings:
    """A supernet's step, beside that of the plain network of the same widths."""
    hardware = Hardware.choose(device)
    size = _Size.on(hardware)
    found = {name: _steps_of(name, hardware, size) for name in size.models}
    return found | {"batches from the host": _transfers(hardware, size)}


def _steps_of(name: str, hardware: Hardware, size: _Size) -> Findings:
    nets = {f"r={offset}": _supernet(name, offset) for offset in (0, 1)}
    widths = nets["r=1"].sample(0)
    plain = nets["r=1"].extract(widths)
    suited = hardware.suited_to(plain, Inputs.of(torch.randn(2, 3, 32, 32)))
    batch = size.batch(suited)
    forms: dict[str, tuple[nn.Module, Step]] = {
        "plain": (plain, lambda batch, rng: cross_entropy(plain, batch))
    }
    for key, net in nets.items():
        forms[key] = net, MinMinStep(net, cross_entropy, lambda rng: widths, Ranks())
    seconds = _in_turns(
        {key: _timer(*form, lambda: batch, suited, size) for key, form in forms.items()}
    )
    return {
        "plain, seconds": spread(seconds["plain"]),
        "r=0 over plain": ratio(seconds["r=0"], seconds["plain"]),
        "r=1 over r=0": ratio(seconds["r=1"], seconds["r=0"]),
    }


def _transfers(hardware: Hardware, size: _Size) -> Findings:
    """Whether pinning a batch, as `sent` does for CUDA, repays its extra copy."""
    model, host = (
        cafenet.create_model(size.models[0]),
        [each.cpu() for each in size.batch(hardware)],
    )

    def timer(move: Callable[..., torch.Tensor]) -> Callable[[], float]:
        return _timer(
            model,
            lambda batch, rng: cross_entropy(model, batch),
            lambda: [move(each, hardware.device) for each in host],
            hardware,
            size,
        )

    seconds = _in_turns({"ours": timer(sent), "plain": timer(torch.Tensor.to)})
    return {"our step over one with Tensor.to": ratio(seconds["ours"], seconds["plain"])}


def _supernet(name: str, offset: int) -> cafenet.Supernet:
    return cafenet.Supernet(cafenet.create_model(name), torch.randn(2, 3, 32, 32), offset)


def _timer(
    model: nn.Module, step: Step, batch: Callable[[], object], hardware: Hardware, size: _Size
) -> Callable[[], float]:
    decay_unused = not isinstance(model, cafenet.Supernet)
    optimizer = Optimizer(hardware.place(model), SupernetSettings(), decay_unused)

    def seconds_per_step() -> float:
        rng, started = np.random.default_rng(0), time.perf_counter()
        with hardware.training(model):
            for _ in range(size.steps):
                with hardware.autocast():
                    loss = step(batch(), rng)
                loss.backward()
                optimizer.step(0.01)
            loss.item()
        return (time.perf_counter() - started) / size.steps

    return seconds_per_step


def _in_turns(timers: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
    """The first turn builds the kernels, and does not count."""
    turns = [{name: timer() for name, timer in timers.items()} for _ in range(1 + _TURNS)]
    return {name: [turn[name] for turn in turns[1:]] for name in timers}
