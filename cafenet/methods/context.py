"""The one set-up of `run` and `shrink`. Nothing is trained or written until all proves good."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from cafenet.engine.hardware import Runtime
from cafenet.engine.latency import (
    Profile,
    find_profile,
    least_timing_seconds,
    milliseconds,
    precision_of,
    prepare,
)
from cafenet.engine.schedule import Countdown
from cafenet.engine.writer import RunWriter
from cafenet.errors import InputError, as_input_error
from cafenet.methods.budgets import reachable, require_groups, traced
from cafenet.methods.checks import (
    check_aim,
    check_block_weight,
    check_max_drop,
    check_search,
    tried_hardware,
)
from cafenet.methods.identity import manifest_of
from cafenet.methods.presets import checked_optimizer, choose_preset, read_preset
from cafenet.methods.request import Request, open_run
from cafenet.methods.sources import OwnLoaders, Phases, Sources, load_sources
from cafenet.recipes.reading import Flat, validate
from cafenet.recipes.schema import Recipe
from cafenet.runs.card import InputCard, ModelCard, input_shape
from cafenet.runs.examples import example_calls
from cafenet.runs.folder import CLASSIFIER, PROFILE, RunFolder, network_name
from cafenet.runs.manifest import refuse_other_run
from cafenet.tasks.batch import upcast
from cafenet.tasks.dry_run import dry_run, working_copy
from cafenet.tasks.loader import Loader
from cafenet.tasks.task import Task
from flops.budget import format_costs, format_count
from flops.constraints import Constraints
from supernet.fit_config import ConfigShapes
from supernet.network import Supernet
from supernet.space import SearchSpace
from supernet.tensors import Inputs, device_of

# Of a time limit: for reading and trying the calibration batches, and for the whole call.
_READING_SHARE = 0.05
_AIMED_SHARE = 0.98
_TIMING_SECONDS = 0.5
# Tensor cores read channels in eights, and other widths are padded or get slower kernels.
_CUDA_ALIGN = 8


@dataclass(frozen=True)
class Context:
    command: str
    recipe: Recipe
    sources: Sources
    task: Task
    test: Loader | None
    """Besides the task's `val`."""
    net: Supernet
    """It keeps the starting weights."""
    example: Inputs
    """In the original's own precision."""
    calls: list[Inputs]
    """A few more, on which exports are traced."""
    card: ModelCard
    sizes: dict[str, Constraints]
    """The limits of each budget, by its name, from the largest down."""
    profile: Profile | None
    config_shapes: ConfigShapes | None
    runtime: Runtime
    writer: RunWriter | None
    baseline: bool
    deadline: Countdown | None
    """Of a time limit. It ends where the networks must be timed and stored."""

    @cached_property
    def phases(self) -> Phases:
        return self.sources.images or OwnLoaders(
            self.task.train, self.sources.held_out, self.recipe
        )

    @property
    def constraints(self) -> Constraints:
        """Of the smallest size."""
        return self.sizes[next(reversed(self.sizes))]

    @property
    def space(self) -> SearchSpace:
        return self.net.space(self.recipe.space.min_ratio)

    def network_name(self, role: str, size: str) -> str:
        """Only the larger sizes have theirs in it."""
        return network_name(role, None if size == next(reversed(self.sizes)) else size)


@contextmanager
def open_context(
    request: Request,
    folder: RunFolder | None,
    quiet: bool = False,
    must_exist: bool = False,
    baseline: bool = False,
) -> Iterator[Context]:
    """The folder is locked within the block. `baseline` is that of `shrink`."""
    with open_run(request, folder, quiet, must_exist) as opened, ExitStack() as stack:
        request, runtime, writer = opened
        ranks, progress, command = runtime.ranks, runtime.progress, request.command
        if command == "shrink":
            check_aim(request, baseline)
        sources = load_sources(request, runtime, writer)
        started, model = sources.started, sources.model
        is_ranked = command == "run" and sources.own.metric is not None
        settings = ({"search.metric": "accuracy"} if is_ranked else {}) | sources.settings
        recipe = _under_preset(settings, command)
        task, test = _task(request, sources, recipe, runtime, stack)
        example = task.inputs(task.model, task.train.first)
        settings = _as_deployed(request, recipe, model, example) | settings
        recipe = _under_preset(settings, command)
        runtime = replace(runtime, hardware=tried_hardware(task, recipe, runtime))
        with progress.task("Tracing the model", 1):
            start = working_copy(model, runtime.hardware.device, shares=task.shares)
            more = task.all_calls()
            net = traced(start, upcast(example), recipe, request.manifest, more, task.shares)
        del start
        require_groups(net, recipe.model)
        # A module of the user's may hold other random weights on each rank.
        ranks.share(net)
        task = replace(task, model=net.model)
        if command == "shrink":
            check_max_drop(task, recipe.shrink.max_drop)
            if optimizer := sources.own.optimizer:
                checked_optimizer(optimizer, task.model)
            recipe = _with_preset(request, settings, net, task, runtime)
        else:
            check_search(net, task, recipe, sources.images)

        card = _card(recipe, sources, task, example)
        if writer:
            manifest = manifest_of(request, recipe, sources, task, net)
            # Checked again under the lock; now, so that no profile is measured in vain.
            writer.read(lambda folder: refuse_other_run(folder, manifest))
        of_timing = _tried_timing(model, task, example, recipe)
        stored, budget = folder.path / PROFILE if folder else None, recipe.budgets[0]
        profile = ranks.from_leader(
            lambda: find_profile(stored, budget, recipe.latency, net, upcast(example), progress)
        )
        sizes, config_shapes = reachable(net, upcast(example), recipe, profile)
        # A finished run that makes a lost network again keeps its baseline.
        baseline = baseline or bool(writer and (writer.read(RunFolder.result) or {}).get("uniform"))
        closing = max(timing_seconds(bool(profile)), (1 + len(sizes) * (1 + baseline)) * of_timing)
        deadline = _deadline(recipe, started, closing, bool(request.manifest), runtime)

        inputs = (task.inputs(task.model, batch) for batch in task.calibration)
        examples = example_calls(example, inputs)
        if writer:
            manifest |= card.model_dump(include={"input", "classes"}) | {
                "budget": sizes[next(reversed(sizes))].limits if recipe.budget else {},
                "hardware": str(runtime.hardware),
                "baseline": baseline or request.manifest.get("baseline", False),
            }
            writer.claim(manifest, recipe.tensorboard, profile and profile.model_dump())
            if not sources.images:
                writer.save_examples(examples)
            if sources.classifier and not writer.has_checkpoint(CLASSIFIER):
                writer.save_checkpoint(CLASSIFIER, sources.classifier, 0)
        context = Context(
            command=command,
            recipe=recipe,
            sources=sources,
            task=task,
            test=test,
            net=net,
            example=example,
            calls=examples,
            card=card,
            sizes=sizes,
            profile=profile,
            config_shapes=config_shapes,
            runtime=runtime,
            writer=writer,
            baseline=baseline,
            deadline=deadline,
        )
        progress.say(_announcement(context))
        yield context


def timing_seconds(has_latency_budget: bool) -> float:
    """For timing the finished networks."""
    return _TIMING_SECONDS * (6 if has_latency_budget else 1)


def _under_preset(settings: Flat, command: str, name: str = "convnet") -> Recipe:
    """What is read before a preset can be chosen is the same in all of them."""
    preset = read_preset(name, settings.get("shrink.epochs") != 0) if command == "shrink" else {}
    chosen = {"shrink.preset": name} if preset else {}
    return validate(preset | settings | chosen, command)


def _as_deployed(request: Request, recipe: Recipe, model: nn.Module, example: Inputs) -> Flat:
    """The defaults that follow from where the model runs. A run or a profile brings its own."""
    latency = recipe.latency
    if request.manifest or latency.profile or latency.runtime != "pytorch":
        return {}
    given = request.model if isinstance(request.model, nn.Module) else model
    is_chosen = "device" in latency.model_fields_set or latency.threads
    device = latency.device if is_chosen else str(device_of(given))
    defaults: Flat = {"latency.precision": precision_of(model)}
    if not device.startswith(("cpu", "meta")):
        # One example leaves most of a GPU idle, and so takes as long at any width.
        defaults |= {"latency.device": device, "latency.batch_size": max(1, example.batch_size())}
    return defaults | ({"space.least_align": _CUDA_ALIGN} if device.startswith("cuda") else {})


def _with_preset(
    request: Request, settings: Flat, net: Supernet, task: Task, runtime: Runtime
) -> Recipe:
    name, reason = str(request.recipe().shrink.preset), "as set"
    if name == "auto":
        name, reason = runtime.ranks.from_leader(lambda: choose_preset(net, task))
    runtime.progress.say(f"Preset {name}: {reason}.")
    recipe = _under_preset(settings, "shrink", name)
    if request.given.get("shrink.block_weight"):
        check_block_weight(net, recipe)
    return recipe


def _task(
    request: Request, sources: Sources, recipe: Recipe, runtime: Runtime, stack: ExitStack
) -> tuple[Task, Loader | None]:
    """The user's loaders are borrowed until the `stack` closes."""
    own, settings = sources.own, recipe.shrink
    share = 1 if "shrink.calibration_examples" in request.given else _READING_SHARE
    size = settings.batch_size if request.command == "shrink" else recipe.supernet.batch_size
    loaders = {
        name: Loader(source, name, runtime.hardware.device, size)
        for name in ("train", "val", "test")
        if (source := getattr(own, name)) is not None or name != "test"
    }
    for loader in loaders.values():
        stack.enter_context(loader.borrowed())
        if not sources.images:
            runtime.progress.say(loader.summary())
    task = dry_run(
        sources.model,
        loaders["train"],
        loaders["val"],
        own,
        calibration_examples=settings.calibration_examples,
        seed=recipe.seed,
        is_trained=bool(recipe.weights),
        trains=bool(settings.epochs),
        deadline=settings.time_limit and sources.started + share * settings.time_limit,
        ranks=runtime.ranks,
        chooses_by_metric=settings.max_drop is not None or request.command != "shrink",
        kind=settings.outputs,
    )
    if (test := loaders.get("test")) is not None:
        if test.is_one_shot:
            test.hold()
        # Else a mistake would show after the training. Only `evaluate` knows its own batches.
        if own.evaluate is None:
            with as_input_error("The model fails on `test`", Exception):
                task.metric_on(task.eval_mode(task.model), [upcast(test.first)])
    runtime.progress.say(f"Outputs: {task.outputs}.")
    return task, test


def _tried_timing(model: nn.Module, task: Task, example: Inputs, recipe: Recipe) -> float:
    """The seconds that timing the original takes at the end."""
    started = time.perf_counter()
    one_pass = prepare(model, example, recipe.latency, task.copy)
    prepared = time.perf_counter()
    with torch.no_grad():
        seconds = milliseconds(one_pass, recipe.latency) / 1000
    return prepared - started + least_timing_seconds(seconds)


def _deadline(
    recipe: Recipe, started: float, closing: float, is_resumed: bool, runtime: Runtime
) -> Countdown | None:
    if not (limit := recipe.shrink.time_limit):
        return None
    deadline = Countdown(_AIMED_SHARE * limit - closing, started)
    left = runtime.ranks.from_leader(deadline.left)
    if left < 0 and not is_resumed:
        raise InputError(
            f"A time_limit of {limit:g} s is too short for any cut. Trying, tracing and timing "
            f"this model on its data take {math.ceil(limit - left)} s, and a cut about as long."
        )
    return deadline


def _card(recipe: Recipe, sources: Sources, task: Task, example: Inputs) -> ModelCard:
    known: dict[str, Any] = {"input": InputCard(shape=input_shape(example))} | sources.card
    functions = [name for name in sources.own.functions() if name != "optimizer"]
    return ModelCard(model=recipe.model, outputs=task.facts(), own_functions=functions, **known)


def _announcement(context: Context) -> str:
    recipe, task, net = context.recipe, context.task, context.net
    parts = [f"{format_count(net.flops(net.uniform(1.0)))} FLOPs (multiply-adds)"]
    if task.original_metric is not None:
        parts.insert(0, f"{task.metric_name} {task.original_metric:.4g}")
    if recipe.budget is not None:
        parts.append(f"budget {format_costs(context.constraints.limits)}")
    if recipe.shrink.max_drop is not None:
        parts.append(f"max_drop {recipe.shrink.max_drop}")
    parts.append(f"{len(net.groups)} variables")
    where = f"; writing to {context.writer.path}" if context.writer else ""
    return f"{recipe.model}: {', '.join(parts)}; {context.runtime.hardware}{where}"
