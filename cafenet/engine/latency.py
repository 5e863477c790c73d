"""Latency: timing networks in turn on this machine, and profiles that predict it on any other."""

import json
import os
import platform
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError
from torch import nn

from cafenet.engine.capture import GRAPHS
from cafenet.engine.deployment import (
    in_float32,
    onnx_program,
    onnx_session,
    traced_onnx,
    without_autocast,
    without_labels,
)
from cafenet.engine.quantization import Feed, quantize, schemes_for
from cafenet.errors import InputError, as_input_error, import_extra
from cafenet.files import read_text
from cafenet.hashing import digest
from cafenet.progress import Progress
from cafenet.recipes.schema import LatencySettings, Target
from cafenet.runs import FORMAT
from cafenet.runs.card import input_shape
from cafenet.runs.folder import check_format
from flops.budget import parse_budget
from flops.latency import LatencyModel, fit_latency
from supernet.dimensions import Widths
from supernet.network import Supernet
from supernet.tensors import Inputs, copied

_LEAST_TURNS = 5
_PASSES_PER_TURN = 3
_SLOW_MILLISECONDS = 50
_SECONDS_PER_SAMPLE = 0.15
_HELD_OUT_SHARE = 0.2
_DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp64": torch.float64,
}

Pass = Callable[[], object]


def resolve_target(settings: Target) -> Target:
    """With PyTorch's real number of threads, which torchrun lowers to one."""
    usual = torch.get_num_threads() if settings.runtime == "pytorch" else None
    chosen = {name: getattr(settings, name) for name in Target.model_fields}
    return Target.model_validate(chosen | {"threads": settings.threads or usual})


def precision_of(network: nn.Module) -> str:
    """That of most of its weights."""
    weights = list(network.parameters())
    return max(
        _DTYPES, key=lambda name: sum(w.numel() for w in weights if w.dtype == _DTYPES[name])
    )


def describe_target(target: Target, with_precision: bool = True) -> str:
    runtime = "ONNX Runtime" if target.runtime == "onnxruntime" else "PyTorch"
    threads = (
        f"{target.threads} thread{'s' * (target.threads > 1)}" if target.threads else "all cores"
    )
    where = f"the CPU with {threads}" if target.device == "cpu" else target.device
    precision = f" in {target.precision}" * with_precision
    return f"{runtime}{precision} at batch size {target.batch_size}, on {where}"


def prepare(
    network: nn.Module,
    example: Inputs,
    target: Target,
    copy: Callable[[nn.Module], nn.Module] = copied,
) -> Pass:
    """One warmed-up pass of a copy of `network` in the target's runtime."""
    batch = example.with_batch_size(target.batch_size).map(torch.Tensor.contiguous)
    build = _onnx_pass if target.runtime == "onnxruntime" else _torch_pass
    problem = f"Cannot time the model in {describe_target(target)}"
    with as_input_error(problem, Exception), torch.no_grad(), _threads(target):
        one_pass = build(copy(network).eval(), batch, target)
        _turn(one_pass, target)
    return one_pass


def time_in_turn(passes: Sequence[Pass], target: Target, seconds: float) -> list[float]:
    """Median milliseconds of each pass, over about `seconds` in all."""
    times: list[list[float]] = [[] for _ in passes]
    with torch.no_grad(), _threads(target):
        # A graph has only the addresses of the weights, which the `passes` keep alive.
        timed = _as_graphs(passes, torch.device(target.device))
        deadline, turns = time.perf_counter() + seconds, 0
        while turns < _LEAST_TURNS or time.perf_counter() < deadline:
            turns += 1
            for one_pass, its_times in zip(timed, times, strict=True):
                its_times += _turn(one_pass, target)
    return [median(its_times) for its_times in times]


def least_timing_seconds(pass_seconds: float) -> float:
    """That `time_in_turn` takes for one network."""
    is_slow = 1000 * pass_seconds > _SLOW_MILLISECONDS
    return pass_seconds * _LEAST_TURNS * (1 if is_slow else _PASSES_PER_TURN)


def _turn(one_pass: Pass, target: Target) -> list[float]:
    """A deployed network finds its weights in the cache, so a short first pass is not counted."""
    if (first := milliseconds(one_pass, target)) > _SLOW_MILLISECONDS:
        return [first]
    return [milliseconds(one_pass, target) for _ in range(1, _PASSES_PER_TURN)]


def milliseconds(one_pass: Pass, target: Target) -> float:
    device = torch.device(target.device)
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.device(device):
            start.record()
            one_pass()
            end.record()
        end.synchronize()
        return start.elapsed_time(end)
    started = time.perf_counter()
    one_pass()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return (time.perf_counter() - started) * 1000


def _torch_pass(network: nn.Module, batch: Inputs, target: Target) -> Pass:
    device = torch.device(target.device)
    network, batch = network.to(device), batch.map(lambda tensor: tensor.to(device))
    if precision_of(network) != target.precision:
        network = network.to(dtype := _DTYPES[target.precision])
        batch = batch.map(lambda each: each.to(dtype) if each.is_floating_point() else each)
    return partial(batch.feed, network)


def _as_graphs(passes: Sequence[Pass], device: torch.device) -> Sequence[Pass]:
    """Launching a small network's kernels takes longer than they run, and a graph leaves that out.

    A network that reads a value from the device cannot be captured, and then none is.
    """
    if device.type in GRAPHS:
        with suppress(Exception), (graphs := GRAPHS[device.type](device)).warming():
            for one_pass in passes:
                one_pass()
            return [graphs.record(one_pass)[0] for one_pass in passes]
    return passes


def _onnx_pass(network: nn.Module, batch: Inputs, target: Target) -> Pass:
    """Of the graph that an export would hold."""
    onnx, _ = (import_extra(module, "onnx") for module in ("onnx", "onnxruntime"))
    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with without_autocast(), scratch:
        network, path = network.cpu().float(), Path(scratch.name, "timed.onnx")
        (call,) = without_labels(network, [in_float32(batch).map(torch.Tensor.cpu)])
        tensors = {f"input{place}": tensor for place, tensor in enumerate(call.tensors())}

        def running() -> Pass:
            read = [each.name for each in onnx.load(path, load_external_data=False).graph.input]
            graph, feeds = path, [{name: tensors[name].numpy() for name in read}]
            if target.precision == "int8":
                graph = path.with_name("int8.onnx")
                quantize(path, graph, schemes_for(network, call)[0], feeds)
            return session_pass(graph, feeds, target)

        # A profile exports hundreds of networks, so the fast exporter is tried first.
        with suppress(Exception):
            path.write_bytes(traced_onnx(network, call, input_names=list(tensors)))
            return running()
        onnx_program(network, call, input_names=list(tensors)).save(path)
        return running()


def session_pass(graph: Path, feeds: Sequence[Feed], target: Target) -> Pass:
    session = onnx_session(graph, target.threads)

    def one_pass() -> object:
        return [output for feed in feeds for output in session.run(None, feed)]

    one_pass()
    return one_pass


@contextmanager
def _threads(target: Target) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(target.threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Profile(BaseModel, frozen=True, allow_inf_nan=False):
    format: int = FORMAT
    machine: str
    target: Target
    input_shape: list[int]
    widths: dict[str, tuple[PositiveInt, PositiveInt]]
    """For each group, the model's width and the widest that was timed."""
    base_ms: PositiveFloat
    held_out_error: NonNegativeFloat
    """The median relative error, on widths that the fit did not see."""
    block: PositiveInt
    terms: list[tuple[list[str], NonNegativeFloat]]
    untimed: list[str] = []
    """Groups that could not be searched yet when it was measured. It holds while they are whole."""
    coarse: list[str] = []
    """The variables that count no channels: blocks, and the resolution."""
    params: PositiveInt | None = None
    """The model's. They tell it from a deeper one, which has all of its groups and more."""

    def is_of_this_machine(self) -> bool:
        return self.machine == _this_machine()

    def predictor(self) -> LatencyModel:
        index = {name: number for number, name in enumerate(self.widths)}
        terms = [(tuple(index[name] for name in names), ms) for names, ms in self.terms]
        return LatencyModel(terms, self.block, [index[name] for name in self.coarse])


class Stopwatch:
    """Times widths as a share of the model's own time, which cancels the machine's drift."""

    def __init__(self, net: Supernet, example: Inputs, target: Target) -> None:
        self._net, self._example, self._target = net, example, target
        self._base = prepare(net.extract(net.uniform(1.0)), example, target)
        self.base_times: list[float] = []

    def share(self, widths: Widths, seconds: float) -> float:
        example = self._net.resolution.inputs(self._example, widths)
        own = prepare(self._net.extract(widths), example, self._target)
        base_ms, own_ms = time_in_turn([self._base, own], self._target, seconds)
        self.base_times.append(base_ms)
        return own_ms / base_ms


def find_profile(
    stored: Path | None,
    budget: str | float,
    settings: LatencySettings,
    net: Supernet,
    example: Inputs,
    progress: Progress,
) -> Profile | None:
    """For a latency budget: the copy that a search has `stored`, the user's file, or a new one."""
    if "latency" not in parse_budget(budget):
        if settings.profile:
            raise InputError(
                f"The budget limits no latency, so the profile {settings.profile} would go unused. "
                "Give a budget such as latency=60%."
            )
        return None
    kept = read_profile(stored, net, example) if stored and stored.exists() else None
    if not settings.profile or (kept and not Path(settings.profile).exists()):
        return kept or measure_profile(net, example, settings, progress)
    given = read_profile(Path(settings.profile), net, example)
    if kept and kept != given:
        raise InputError(f"{settings.profile} is not the profile that was begun with, {stored}.")
    for name in sorted(settings.model_fields_set & Target.model_fields.keys()):
        if (asked := getattr(settings, name)) not in (None, getattr(given.target, name)):
            raise InputError(
                f"latency.{name} is {asked}, but {settings.profile} is for "
                f"{describe_target(given.target)}."
            )
    return given


def measure_profile(
    net: Supernet, example: Inputs, settings: LatencySettings, progress: Progress
) -> Profile:
    target, rng = resolve_target(settings), np.random.default_rng(0)
    samples = [_spread_widths(net, rng) for _ in range(settings.samples)]
    stopwatch, shares = Stopwatch(net, example, target), []
    with progress.task(f"Timing in {describe_target(target)}", len(samples)) as advance:
        for widths in samples:
            shares.append(stopwatch.share(widths, _SECONDS_PER_SAMPLE))
            advance(len(shares), "")
    base_ms, names = median(stopwatch.base_times), [group.name for group in net.groups]
    rows = np.array([list(widths.values()) for widths in samples])
    times = np.array(shares) * base_ms

    held_out = round(len(times) * _HELD_OUT_SHARE)
    flops, coarse = net.cost_models["flops"], net.space().coarse()
    trial = fit_latency(flops, rows[held_out:], times[held_out:], coarse)
    errors = [abs(trial(row) / ms - 1) for row, ms in zip(rows[:held_out], times, strict=False)]
    model = fit_latency(flops, rows, times, coarse)
    return Profile(
        machine=_this_machine(),
        target=target,
        input_shape=input_shape(example),
        widths={group.name: (group.width, group.max_width) for group in net.groups},
        base_ms=base_ms,
        held_out_error=median(errors),
        block=model.block,
        terms=[([names[group] for group in groups], ms) for groups, ms in model.terms if ms],
        coarse=[names[index] for index in coarse],
        params=net.params(net.uniform(1.0)),
    )


def read_profile(path: Path, net: Supernet, example: Inputs) -> Profile:
    with as_input_error(f"The latency profile {path} is not valid JSON"):
        content: Any = json.loads(read_text(path))
    check_format(content, path)
    try:
        profile = Profile.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise InputError(f"{path} is no latency profile: {key}: {problem['msg']}.") from error
    # Release 0.1 stated no precision, and timed fp32.
    if missing := Target.model_fields.keys() - profile.target.model_fields_set - {"precision"}:
        raise InputError(f"{path} is no latency profile: it lacks target.{min(missing)}.")
    untimed = {
        group.name: (group.width, group.max_width)
        for group in net.groups
        if group.name not in profile.widths
    }
    profile = profile.model_copy(
        update={"widths": profile.widths | untimed, "untimed": [*profile.untimed, *untimed]}
    )
    if mismatch := _mismatch(profile, net, input_shape(example)):
        raise InputError(
            f"The latency profile {path} {mismatch}. Measure it again with `cafenet profile`, "
            "with the run's model, data and space settings."
        )
    in_order = {group.name: profile.widths[group.name] for group in net.groups}
    return profile.model_copy(update={"widths": in_order})


def _mismatch(profile: Profile, net: Supernet, shape: list[int]) -> str | None:
    if profile.input_shape != shape:
        return f"is for inputs of shape {profile.input_shape}, not {shape}"
    own = {name: width for name, (width, _) in profile.widths.items()}
    if own != net.uniform(1.0) or any(
        name not in own
        for names in (profile.coarse, *(names for names, _ in profile.terms))
        for name in names
    ):
        return "is for a model with other width groups"
    if profile.params not in (None, net.params(own)):
        return "is for a model with other layers"
    if any(profile.widths[group.name][1] < group.max_width for group in net.groups):
        return "covers only narrower networks than space.widen allows"
    return None


def _spread_widths(net: Supernet, rng: np.random.Generator) -> Widths:
    """From the narrowest network to the widest. Independent draws alone would all cost alike."""
    centre, spread = rng.uniform(0.1, 1.0), rng.uniform(0.1, 0.6)
    return {
        group.name: group.nearest(group.max_width * (centre + spread * rng.uniform(-1, 1)))
        for group in net.groups
    }


def _this_machine() -> str:
    return digest(platform.node(), platform.machine(), os.cpu_count())
