"""Time networks on this machine. They take turns, so that noise hits all alike."""

import io
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any

import torch
from torch import nn

from cafenet.errors import as_input_error, import_extra
from cafenet.recipes.schema import Target
from supernet.tensors import Inputs, copied, tensors_in

_LEAST_TURNS = 5
_PASSES_PER_TURN = 3
_SLOW_MILLISECONDS = 50

Pass = Callable[[], object]


def resolve_target(settings: Target) -> Target:
    """With PyTorch's real number of threads, which torchrun lowers to one."""
    usual = torch.get_num_threads() if settings.runtime == "pytorch" else None
    chosen = {name: getattr(settings, name) for name in Target.model_fields}
    return Target.model_validate(chosen | {"threads": settings.threads or usual})


def describe_target(target: Target) -> str:
    runtime = "ONNX Runtime" if target.runtime == "onnxruntime" else "PyTorch"
    threads = (
        f"{target.threads} thread{'s' * (target.threads > 1)}" if target.threads else "all cores"
    )
    where = f"the CPU with {threads}" if target.device == "cpu" else target.device
    return f"{runtime} in fp32 at batch size {target.batch_size}, on {where}"


def prepare(network: nn.Module, example: Inputs, target: Target) -> Pass:
    """One warmed-up pass of a copy of `network` in the target's runtime."""
    batch = example.with_batch_size(target.batch_size).map(torch.Tensor.contiguous)
    build = _onnx_pass if target.runtime == "onnxruntime" else _torch_pass
    problem = f"Cannot time the model in {describe_target(target)}"
    with as_input_error(problem, Exception), torch.no_grad(), _threads(target):
        one_pass = build(copied(network).eval(), batch, target)
        _turn(one_pass)
    return one_pass


def time_in_turn(passes: Sequence[Pass], target: Target, seconds: float) -> list[float]:
    """Median milliseconds of each pass, over about `seconds` in all."""
    times: list[list[float]] = [[] for _ in passes]
    deadline, turns = time.perf_counter() + seconds, 0
    with torch.no_grad(), _threads(target):
        while turns < _LEAST_TURNS or time.perf_counter() < deadline:
            turns += 1
            for one_pass, its_times in zip(passes, times, strict=True):
                its_times += _turn(one_pass)
    return [median(its_times) for its_times in times]


def least_timing_seconds(pass_seconds: float) -> float:
    """That `time_in_turn` takes for one network."""
    is_slow = 1000 * pass_seconds > _SLOW_MILLISECONDS
    return pass_seconds * _LEAST_TURNS * (1 if is_slow else _PASSES_PER_TURN)


def _turn(one_pass: Pass) -> list[float]:
    """A deployed network finds its weights in the cache, so a short first pass is not counted."""
    if (first := _milliseconds(one_pass)) > _SLOW_MILLISECONDS:
        return [first]
    return [_milliseconds(one_pass) for _ in range(1, _PASSES_PER_TURN)]


def _milliseconds(one_pass: Pass) -> float:
    started = time.perf_counter()
    one_pass()
    return (time.perf_counter() - started) * 1000


def _torch_pass(network: nn.Module, batch: Inputs, target: Target) -> Pass:
    device = torch.device(target.device)
    network, batch = network.to(device), batch.map(lambda tensor: tensor.to(device))

    def one_pass() -> None:
        batch.feed(network)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    return one_pass


class _Flat(nn.Module):
    """Tensors in and tensors out, which is all that ONNX knows."""

    def __init__(self, network: nn.Module, example: Inputs) -> None:
        super().__init__()
        self.network, self._example = network, example

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        given = iter(tensors)
        return tensors_in(self._example.map(lambda _: next(given)).feed(self.network))


def _onnx_pass(network: nn.Module, batch: Inputs, target: Target) -> Pass:
    runtime = import_extra("onnxruntime", "onnx")
    exported: Any = io.BytesIO()
    tensors = tuple(tensor.cpu() for tensor in batch.tensors())
    names = [f"input{number}" for number in range(len(tensors))]
    # A profile exports hundreds of networks, and the tracing exporter is over ten times as fast.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Flat(network.cpu(), batch), tensors, exported, dynamo=False, input_names=names
        )
    options = runtime.SessionOptions()
    options.intra_op_num_threads = target.threads or 0
    # Else the threads of one session still spin while the next has its turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(exported.getvalue(), options, ["CPUExecutionProvider"])
    feed = {each.name: tensors[names.index(each.name)].numpy() for each in session.get_inputs()}
    return lambda: session.run(None, feed)


@contextmanager
def _threads(target: Target) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(target.threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
