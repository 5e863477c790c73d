"""The same small calls on a device and on the CPU, whose results must agree."""

import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import cafenet
from cafenet.engine.capture import Captured
from cafenet.engine.hardware import Hardware
from cafenet.runs.folder import METRICS, RunFolder
from experiments.accelerator.isolation import Findings
from experiments.accelerator.workloads import RowReader, convolutional, splits, trained

_MODELS = (convolutional, RowReader)
_ROUNDING = 2e-3
# Rounding can tip the choice of a pattern or a channel, after which two trainings drift apart.
_DRIFT = 0.05
_POINTS_OF_ACCURACY = 8.0
_SHORT_RUN = {
    "supernet": {"epochs": 2, "later_epochs": 1, "batch_size": 64},
    "search": {"stages": 2, "population": 3, "generations": 2, "finalists": 2},
    "retrain": {"epochs": 8, "batch_size": 64},
}


def within(difference: float, limit: float) -> Findings:
    return {"difference": float(f"{difference:.3g}"), "limit": limit, "passed": difference <= limit}


def failures(findings: Mapping[str, Any], path: str = "") -> list[str]:
    if "error" in findings or findings.get("passed") is False:
        return [f"{path}failed: {dict(findings)}"]
    parts = {name: part for name, part in findings.items() if isinstance(part, Mapping)}
    return [line for name, part in parts.items() for line in failures(part, f"{path}{name}: ")]


def gradients(device: str) -> Findings:
    """Of sub-networks, in the memory layout of a training."""
    (images, labels), found = splits()[0][0], {}

    def gradient(net: cafenet.Supernet, name: str) -> torch.Tensor:
        hardware = Hardware.choose(name, "fp32")
        inputs = images.to(hardware.device, memory_format=hardware.memory_format)
        net = hardware.place(copy.deepcopy(net))
        with hardware.training(net):
            # As in min-min, all patterns run before any gradient is taken.
            answers = [net(inputs, net.uniform(0.5), pattern) for pattern in range(net.patterns)]
            for outputs in answers:
                F.cross_entropy(outputs, labels.to(hardware.device)).backward()
        return torch.cat([each.grad.cpu().flatten() for each in net.parameters()])

    with _without_tf32():
        for build in _MODELS:
            net = cafenet.Supernet(trained(build), images)
            difference = _relative(gradient(net, device), gradient(net, "cpu"))
            found[build.__name__] = within(difference, _ROUNDING)
    return found


def run(device: str) -> Findings:
    with _without_tf32(), _folder() as there, _folder() as here:
        ours, theirs = _run(device, there), _run("cpu", here)
        stored = _accuracy(cafenet.load(there, model=convolutional))
        return {
            "first epoch's loss": within(_relative(_losses(there)[0], _losses(here)[0]), _DRIFT),
            "accuracy": within(abs(ours - theirs), _POINTS_OF_ACCURACY),
            "accuracy of the file on the CPU": within(abs(ours - stored), 1.0),
        }


def shrink(device: str) -> Findings:
    """With the default settings."""
    found = {}
    with _without_tf32():
        for build in _MODELS:
            ours, theirs = (_shrink(trained(build), each) for each in (device, "cpu"))
            found[build.__name__] = {
                "original's FLOPs": within(abs(ours.original.flops - theirs.original.flops), 0),
                "original's accuracy": within(
                    abs(ours.original.metric - theirs.original.metric), 1
                ),
                "accuracy": within(
                    abs(ours.small.metric - theirs.small.metric), _POINTS_OF_ACCURACY
                ),
                "accuracy on the CPU": within(abs(ours.small.metric - _accuracy(ours.model)), 1),
            }
    return found


def graphs(device: str) -> Findings:
    """Each epoch's loss with graphs, beside that of eager steps on the same device."""
    calls: dict[str, Callable[..., Any]] = {
        "run": partial(_run, device),
        **{each.__name__: partial(_shrink, trained(each), device) for each in _MODELS},
    }
    found = {}
    for name, call in calls.items():
        with _without_tf32(), _folder() as captured, _folder() as eager:
            with patch.object(
                Captured, "_give_up", autospec=True, side_effect=Captured._give_up
            ) as refusals:
                call(out=captured)
            call(out=eager, capture=False)
            found[name] = {
                "first losses": within(
                    _relative(_losses(captured)[:2], _losses(eager)[:2]), _DRIFT
                ),
                "refusals": within(refusals.call_count, 0)
                | {"why": [each.args[1] for each in refusals.mock_calls]},
            }
    return found


def precision(device: str) -> Findings:
    """Autocast in bf16, and models whose weights have 16 bits, beside fp32 on the CPU."""
    with _folder() as there, _folder() as here:
        accuracies = {"run in bf16": (_run(device, there, "bf16"), _run("cpu", here))}
    for build in _MODELS:
        model, name = trained(build), build.__name__
        exact = _shrink(model, "cpu").small.metric
        accuracies[f"{name} in bf16"] = _shrink(model, device, "bf16").small.metric, exact
        for dtype in (torch.bfloat16, torch.float16):
            result = _shrink(copy.deepcopy(model).to(device, dtype), device, "auto")
            accuracies[f"{name} of {dtype}"] = result.small.metric, exact
    return {
        name: within(abs(ours - theirs), _POINTS_OF_ACCURACY)
        for name, (ours, theirs) in accuracies.items()
    }


def resuming(device: str) -> Findings:
    """A call that is interrupted after an epoch, beside an undisturbed one."""
    calls: dict[str, Callable[..., Any]] = {
        "run": partial(_run, device),
        "shrink": partial(_shrink, trained(convolutional), device),
    }
    found = {}
    for name, call in calls.items():
        with _without_tf32(), _folder() as whole, _folder() as broken:
            call(out=whole, loss=_Interruption(None))
            with suppress(_Interrupted):
                call(out=broken, loss=_Interruption(broken))
            kept = RunFolder(broken).lines(METRICS)
            call(out=broken, loss=_Interruption(None))
            # A line holds its epoch's seconds, so an epoch that was trained again would differ.
            repeated = [line for line in kept if line not in RunFolder(broken).lines(METRICS)]
            next_losses = (_losses(each)[len(kept)] for each in (broken, whole))
            found[name] = {
                "epochs trained twice": within(len(repeated), 0),
                "next epoch's loss": within(_relative(*next_losses), _DRIFT / 5),
                "all losses are equal": torch.equal(_losses(broken), _losses(whole)),
            }
    return found


class _Interrupted(BaseException):
    pass


class _Interruption:
    """A loss that stops the call once the folder has a checkpoint."""

    def __init__(self, out: Path | None) -> None:
        self._out = out

    def __call__(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self._out and (self._out / METRICS).exists():
            raise _Interrupted
        return F.cross_entropy(outputs, labels)


def _run(
    device: str, out: Path, precision: str = "fp32", capture: bool = True, **options: Any
) -> float:
    """The searched network's accuracy."""
    train, test = (TensorDataset(*map(torch.cat, zip(*each, strict=True))) for each in splits())
    settings = _SHORT_RUN | {"device": device, "precision": precision, "capture": capture}
    result = cafenet.run(
        model=convolutional, data=(train, test), out=out, settings=settings, quiet=True, **options
    )
    return result["searched"]["test_accuracy"]


def _shrink(
    model: nn.Module, device: str, precision: str = "fp32", capture: bool = True, **options: Any
) -> Any:
    dtype = next(model.parameters()).dtype
    train, val = ([(images.to(dtype), labels) for images, labels in each] for each in splits())
    settings = {"device": device, "precision": precision, "capture": capture}
    return cafenet.shrink(model, train, val, budget="50%", settings=settings, quiet=True, **options)


@torch.no_grad()
def _accuracy(model: nn.Module) -> float:
    ((images, labels),) = splits()[1]
    return (model(images).argmax(dim=1) == labels).float().mean().item() * 100


def _losses(out: Path) -> torch.Tensor:
    return torch.tensor([line["loss"] for line in RunFolder(out).lines(METRICS)])


def _relative(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).item()


@contextmanager
def _folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def _without_tf32() -> Any:
    """By default, cuDNN keeps only 10 bits of an fp32 input."""
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
