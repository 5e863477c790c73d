"""The one set-up of `run` and `shrink`. Nothing is trained or written until all proves good."""

import copy
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from cafenet.engine.hardware import Hardware, Runtime
from cafenet.engine.latency import Profile, find_profile, least_timing_seconds, prepare
from cafenet.engine.schedule import Countdown
from cafenet.engine.steps import PlainStep
from cafenet.engine.writer import RunWriter
from cafenet.errors import InputError, as_input_error
from cafenet.hashing import digest
from cafenet.methods.budgets import budget_identity, reachable, require_groups, summary_of, traced
from cafenet.methods.presets import checked_optimizer, choose_preset, read_preset
from cafenet.methods.request import Request, open_run
from cafenet.methods.sources import OwnLoaders, Phases, Sources, load_sources
from cafenet.recipes.reading import Flat, validate
from cafenet.recipes.schema import Recipe
from cafenet.runs.card import InputCard, ModelCard, input_shape
from cafenet.runs.examples import example_calls
from cafenet.runs.folder import CLASSIFIER, PROFILE, RunFolder
from cafenet.runs.manifest import CONTEXT, new_manifest, refuse_other_run
from cafenet.runs.tensor_files import checksum, require_storable
from cafenet.seeding import seeded
from cafenet.tasks.batch import bytes_in, upcast
from cafenet.tasks.dry_run import dry_run, signatures, working_copy
from cafenet.tasks.loader import Loader
from cafenet.tasks.task import Task
from cafenet.zoo.sources import describe
from cafenet.zoo.structure import model_structure
from flops.budget import format_costs, format_count
from flops.constraints import Constraints
from supernet.fit_config import ConfigShapes
from supernet.network import Supernet
from supernet.space import SearchSpace
from supernet.tensors import Inputs

# Of a time limit: for reading and trying the calibration batches, and for the whole call.
_READING_SHARE = 0.05
_AIMED_SHARE = 0.98
_TIMING_SECONDS = 0.5


@dataclass(frozen=True)
class Context:
    recipe: Recipe
    sources: Sources
    task: Task
    test: Loader | None
    """Besides the task's `val`."""
    phases: Phases
    net: Supernet
    """It keeps the starting weights."""
    example: Inputs
    """In the original's own precision."""
    calls: list[Inputs]
    """A few more, on which exports are traced."""
    card: ModelCard
    constraints: Constraints
    profile: Profile | None
    config_shapes: ConfigShapes | None
    runtime: Runtime
    writer: RunWriter | None
    baseline: bool
    deadline: Countdown | None
    """Of a time limit. It ends where the networks must be timed and stored."""

    @property
    def space(self) -> SearchSpace:
        return self.net.space(self.recipe.space.min_ratio)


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
            _check_aim(request, baseline)
        sources = load_sources(request, runtime, writer)
        started, model = sources.started, sources.model
        recipe = _under_preset(sources.settings, command)
        task, test = _task(sources, recipe, command, runtime, started, stack)
        example = task.inputs(task.model, task.train.first)
        runtime = replace(runtime, hardware=_tried_hardware(task, recipe, runtime))
        with progress.task("Tracing the model", 1):
            start = working_copy(model, runtime.hardware.device)
            net = traced(start, upcast(example), recipe, request.manifest, task.all_calls())
        del start
        require_groups(net, recipe.model)
        # A module of the user's may hold other random weights on each rank.
        ranks.share(net)
        task = replace(task, model=net.model)
        if command == "shrink":
            _check_max_drop(task, recipe.shrink.max_drop)
            recipe = _with_preset(request, sources.settings, net, task, runtime)
        else:
            _check_search(net, task, recipe)

        base = summary_of(net, net.uniform(1.0))
        card = _card(recipe, sources, task, example)
        manifest = _manifest(request, recipe, sources, task, base)
        manifest |= {"frozen": net.frozen, "within_heads": net.within_heads}
        manifest |= {**card.model_dump(include={"input", "classes"})}
        if writer:
            require_storable(model.state_dict())
            # Checked again under the lock; now, so that no profile is measured in vain.
            writer.read(lambda folder: refuse_other_run(folder, manifest))
        of_timing = _tried_timing(model, example, recipe)
        stored, budget = folder.path / PROFILE if folder else None, recipe.budget or "100%"
        profile = ranks.from_leader(
            lambda: find_profile(stored, budget, recipe.latency, net, upcast(example), progress)
        )
        constraints, config_shapes = reachable(net, upcast(example), recipe, profile)
        closing = max(timing_seconds(bool(profile)), 2 * of_timing)
        deadline = _deadline(recipe, started, closing, bool(request.manifest), runtime)

        inputs = (task.inputs(task.model, batch) for batch in task.calibration)
        examples = example_calls(example, inputs)
        if writer:
            manifest |= {"budget": constraints.limits if recipe.budget else {}}
            manifest |= {"hardware": str(runtime.hardware), **request.origin()}
            manifest |= {"baseline": baseline or request.manifest.get("baseline", False)}
            writer.claim(manifest, recipe.tensorboard, profile and profile.model_dump())
            if not sources.images:
                writer.save_examples(examples)
            if sources.classifier and not writer.has_checkpoint(CLASSIFIER):
                writer.save_checkpoint(CLASSIFIER, sources.classifier, 0)
        phases = sources.images or OwnLoaders(task.train, recipe)
        context = Context(
            recipe, sources, task, test, phases, net, example, examples, card,
            constraints, profile, config_shapes, runtime, writer, baseline, deadline,
        )  # fmt: skip
        progress.say(_announcement(context, base))
        yield context


def timing_seconds(has_latency_budget: bool) -> float:
    """For timing the finished networks."""
    return _TIMING_SECONDS * (6 if has_latency_budget else 1)


def _check_aim(request: Request, baseline: bool) -> None:
    recipe = request.recipe()
    if recipe.budget is None and recipe.shrink.max_drop is None:
        raise InputError('Give a budget, such as budget="50%", or a max_drop, such as 1.0.')
    if recipe.space.fit_config and (baseline or recipe.shrink.allocation == "uniform"):
        raise InputError(
            "No config states a uniformly scaled model, so space.fit_config excludes `baseline` "
            "and shrink.allocation=uniform."
        )
    if baseline and recipe.shrink.time_limit and request.manifest.get("baseline") is False:
        raise InputError(
            "This run gave all of its time_limit to one network, so a baseline would get less. "
            "Continue it without `baseline`, or give another folder."
        )


def _check_max_drop(task: Task, max_drop: float | None) -> None:
    damaged = task.damaged_metric() if max_drop and task.has_own_metric else None
    if max_drop and damaged is not None and max_drop >= abs((task.original_metric or 0) - damaged):
        raise InputError(
            f"max_drop={max_drop:g} limits nothing: the metric is {task.original_metric:.4g}, and "
            f"{damaged:.4g} without all that the model has learnt. Give it in the metric's units."
        )


def _under_preset(settings: Flat, command: str, name: str = "convnet") -> Recipe:
    """What is read before a preset can be chosen is the same in all of them."""
    preset = read_preset(name, settings.get("shrink.epochs") != 0) if command == "shrink" else {}
    chosen = {"shrink.preset": name} if preset else {}
    return validate(preset | settings | chosen, command)


def _with_preset(
    request: Request, settings: Flat, net: Supernet, task: Task, runtime: Runtime
) -> Recipe:
    name, reason = str(request.recipe().shrink.preset), "as set"
    if name == "auto":
        name, reason = runtime.ranks.from_leader(lambda: choose_preset(net, task))
    runtime.progress.say(f"Preset {name}: {reason}.")
    if request.given.get("shrink.block_weight") and not net.found.block_outputs:
        raise InputError(
            "The model has no residual block in an nn.Sequential or nn.ModuleList, so "
            "shrink.block_weight would do nothing. Leave it unset."
        )
    return _under_preset(settings, "shrink", name)


def _task(
    sources: Sources,
    recipe: Recipe,
    command: str,
    runtime: Runtime,
    started: float,
    stack: ExitStack,
) -> tuple[Task, Loader | None]:
    """The user's loaders are borrowed until the `stack` closes."""
    own, settings = sources.own, recipe.shrink
    size = settings.batch_size if command == "shrink" else recipe.supernet.batch_size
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
        deadline=settings.time_limit and started + _READING_SHARE * settings.time_limit,
        ranks=runtime.ranks,
    )
    if test := loaders.get("test"):
        if test.is_one_shot:
            test.hold()
        # Else a mistake would show after the training. Only `evaluate` knows its own batches.
        if own.evaluate is None:
            with as_input_error("The model fails on `test`", Exception):
                task.metric_on(task.eval_mode(task.model), [upcast(test.first)])
    runtime.progress.say(f"Outputs: {task.outputs}.")
    return task, test


def _tried_hardware(task: Task, recipe: Recipe, runtime: Runtime) -> Hardware:
    """Also tries a step in train mode, where the smallest batch may be too small for batch norm."""
    model, first = task.model, task.calibration[0]
    hardware = runtime.hardware.suited_to(
        model, task.inputs(model, first), lambda placed: task.forward(placed, first).loss
    )
    if recipe.shrink.epochs:
        batch = min(
            [*task.calibration, *upcast(task.train.odd_batches())],
            key=lambda each: (task.inputs(model, each).batch_size(), bytes_in(each)),
        )
        problem = (
            "The model or its loss fails in train mode on a batch of `train`. If the last one is "
            "too small, set drop_last=True. The cause"
        )
        student = working_copy(model, hardware.device)
        with hardware.training(student), hardware.autocast(), seeded(0), torch.enable_grad():
            step = PlainStep(student, task)
            with as_input_error(problem, Exception):
                loss = step(step.prepare(batch, np.random.default_rng(0)))
        if not loss.requires_grad:
            raise InputError("The loss depends on no parameter that has requires_grad.")
    return hardware


def _check_search(net: Supernet, task: Task, recipe: Recipe) -> None:
    problem = "A narrowed model cannot be trained (gradient checkpointing does that). It fails with"
    with as_input_error(problem, RuntimeError), seeded(0), torch.enable_grad():
        with copy.deepcopy(net).train().subnet(net.uniform(0.5), 0) as model:
            loss = task.forward(model, task.calibration[0]).loss
        loss.backward()
    mixed = [group.name for group in net.groups if group.mixed]
    if mixed and recipe.supernet.step == "masked":
        raise InputError(
            f"A layer normalises or reduces across the channels of {mixed[0]}, so a mask is no "
            "slice of them. Set supernet.step=sliced."
        )
    if recipe.search.metric == "accuracy" and not (task.is_accuracy or task.has_own_metric):
        raise InputError("These outputs have no accuracy. Give metric=, or search by loss.")
    if recipe.supernet.sandwich and task.outputs.kind != "classes":
        raise InputError("The sandwich distils class probabilities, and these outputs are none.")


def _tried_timing(model: nn.Module, example: Inputs, recipe: Recipe) -> float:
    """The seconds that timing the original takes at the end."""
    started = time.perf_counter()
    one_pass = prepare(model, example, recipe.latency)
    prepared = time.perf_counter()
    with torch.no_grad():
        one_pass()
    return prepared - started + least_timing_seconds(time.perf_counter() - prepared)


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


def _manifest(
    request: Request, recipe: Recipe, sources: Sources, task: Task, base: dict[str, Any]
) -> dict[str, Any]:
    own, model = sources.own, sources.model
    identity = {
        "model": digest(*model_structure(recipe.model, model), base["flops"]),
        "weights": sources.weights,
        "data": sources.images.data.fingerprint if sources.images else task.data_digest(),
        "budget": recipe.budget and budget_identity(recipe.budget, base),
        "loss": own.loss and describe(own.loss),
        "metric": None if own.metric is None else describe(own.metric),
        **(checked_optimizer(own.optimizer, task.model) if own.optimizer else {"optimizer": None}),
    }
    if "calibration data" in request.manifest.get("identity", {}):
        identity["calibration data"] = task.released_data_digest(bool(recipe.shrink.epochs))
    metric = task.original_metric
    if metric is None and task.has_own_metric:
        # One that fails on so few examples is known by its name.
        with suppress(Exception):
            metric = task.metric_on(task.eval_mode(task.model), [task.val.first])
    computes = signatures(task, task.model, metric)
    if not recipe.weights:
        # What `run` does not draw from its seed may be drawn anew each time that a script runs.
        modules = [each for each in (model, own.loss, own.metric) if isinstance(each, nn.Module)]
        computes[CONTEXT] = [float(checksum(nn.ModuleList(modules).state_dict()))]
    return new_manifest(request.command, recipe, identity, base) | {"computes": computes}


def _announcement(context: Context, base: dict[str, Any]) -> str:
    recipe, task = context.recipe, context.task
    parts = [f"{format_count(base['flops'])} FLOPs (multiply-adds)"]
    if task.original_metric is not None:
        parts.insert(0, f"{task.metric_name} {task.original_metric:.4g}")
    if recipe.budget is not None:
        parts.append(f"budget {format_costs(context.constraints.limits)}")
    if recipe.shrink.max_drop is not None:
        parts.append(f"max_drop {recipe.shrink.max_drop}")
    parts.append(f"{len(context.net.groups)} variables")
    where = f"; writing to {context.writer.path}" if context.writer else ""
    return f"{recipe.model}: {', '.join(parts)}; {context.runtime.hardware}{where}"
