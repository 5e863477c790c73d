"""Check that the masked step equals the sliced one on this device, and time both.

On CUDA the masked step is a captured graph, and on other devices it runs eagerly.
"""

import argparse
import gc
import json
import sys
import time
from typing import Any

import numpy as np
import torch

import cafenet
from cafenet.engine.distributed import Ranks
from cafenet.engine.hardware import Hardware
from cafenet.engine.optimizer import Optimizer
from cafenet.engine.steps import Step
from cafenet.methods.supernet_steps import MaskedStep, MinMinStep
from cafenet.recipes.schema import SupernetSettings
from experiments.harness import cross_entropy, ratio, spread
from supernet.devices import has_float64

_ACCUMULATED = 2


def tolerance(device: torch.device) -> float:
    return 1e-6 if has_float64(device) else 1e-2


def both_steps(net: cafenet.Supernet) -> dict[str, Step]:
    parts = (net, cross_entropy, net.sample, Ranks())
    return {"sliced": MinMinStep(*parts), "masked": MaskedStep(*parts)}


def gradient_error(net: cafenet.Supernet, images: torch.Tensor, labels: torch.Tensor) -> float:
    """In float64 if possible, so that rounding picks no pattern. Later seeds replay graphs."""
    dtype = torch.float64 if has_float64(images.device) else torch.float32
    steps, errors = both_steps(net.to(dtype)), []

    def gradient(step: Step, seed: int) -> torch.Tensor:
        rng = np.random.default_rng(seed)
        for _ in range(_ACCUMULATED):
            # The loss dies here: a graph that is still alive would break the next capture.
            step(step.prepare((images.to(dtype), labels), rng)).backward()
        gradients: list[Any] = [each.grad for each in net.parameters()]
        net.zero_grad()
        return torch.cat([each.flatten() for each in gradients])

    for seed in range(4):
        sliced, masked = (gradient(step, seed) for step in steps.values())
        errors.append(((sliced - masked).norm() / sliced.norm()).item())
    steps.clear()
    gc.collect()
    return max(errors)


def timings(
    net: cafenet.Supernet,
    images: torch.Tensor,
    labels: torch.Tensor,
    hardware: Hardware,
    count: int,
) -> dict[str, Any]:
    steps = both_steps(net.float())
    optimizer = Optimizer(net, SupernetSettings(), False)
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for turn in range(6):
        for name, step in steps.items():
            rng, started = np.random.default_rng(turn), time.perf_counter()
            for _ in range(count):
                with hardware.autocast():
                    loss = step(step.prepare((images, labels), rng))
                loss.backward()
                optimizer.step(0.01)
            loss.item()
            del loss
            seconds[name] += [(time.perf_counter() - started) / count] if turn else []
    return {name: spread(each) for name, each in seconds.items()} | {
        "sliced over masked": ratio(*seconds.values())
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet56")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=30, help="in each of five timed turns")
    options, hardware, found = parser.parse_args(), Hardware.choose(), {}
    images = torch.randn(options.batch_size, 3, 32, 32).to(
        hardware.device, memory_format=hardware.memory_format
    )
    labels = torch.arange(options.batch_size, device=hardware.device) % 10
    for offset in (0, 1):
        net = hardware.place(
            cafenet.Supernet(cafenet.create_model(options.model), images.cpu(), offset)
        )
        with hardware.training(net):
            error = gradient_error(net, images[:16], labels[:16])
            found[f"r={offset}"] = {"gradient error": error} | timings(
                net, images, labels, hardware, options.steps
            )
    print(json.dumps(found, indent=1))
    sys.exit(
        not all(each["gradient error"] < tolerance(hardware.device) for each in found.values())
    )


if __name__ == "__main__":
    main()
