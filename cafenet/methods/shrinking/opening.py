"""Set up one call of `shrink`. Nothing is trained or written until all of it proves good."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from cafenet.engine.hardware import Runtime
from cafenet.engine.latency import find_profile, prepare
from cafenet.engine.writer import RunWriter
from cafenet.errors import InputError, as_input_error
from cafenet.hashing import digest
from cafenet.methods.budgets import (
    budget_identity,
    require_groups,
    resolve_budget,
    summary_of,
)
from cafenet.methods.presets import (
    checked_optimizer,
    choose_preset,
    kept_share,
    read_preset,
    stage_count,
)
from cafenet.methods.shrinking.arguments import Arguments
from cafenet.methods.shrinking.begun import refuse_late_baseline, settings_as_begun
from cafenet.methods.shrinking.checking import tried_hardware
from cafenet.methods.shrinking.descent import Descent
from cafenet.methods.shrinking.planning import Planner
from cafenet.methods.shrinking.shrinker import Shrinker
from cafenet.methods.shrinking.trial_cut import Timings
from cafenet.recipes.reading import validate_as
from cafenet.recipes.schema import MAX_EPOCHS, ShrinkRecipe
from cafenet.runs.folder import PROFILE, RunFolder
from cafenet.runs.manifest import begun_run, new_manifest
from cafenet.runs.tensor_files import checksum
from cafenet.seeding import seeded
from cafenet.tasks.batch import upcast
from cafenet.tasks.data_file import UserData
from cafenet.tasks.dry_run import dry_run, require_finite, signatures, working_copy
from cafenet.tasks.loader import Loader
from cafenet.tasks.task import Task
from cafenet.zoo.sources import describe
from cafenet.zoo.structure import model_structure
from flops.budget import format_costs, format_count
from flops.constraints import Constraints
from supernet.fit_config import ConfigShapes
from supernet.network import Supernet
from supernet.space import SearchSpace
from supernet.tensors import Inputs, device_of, require_weights


@contextmanager
def open_shrinker(
    arguments: Arguments, folder: RunFolder | None, baseline: bool, quiet: bool
) -> Iterator[Shrinker]:
    """The caller's loaders, random streams and gradient mode are as before when the block ends."""
    model, name, home = arguments.model, describe(arguments.model), device_of(arguments.model)
    with as_input_error():
        require_weights(model)
    given = ({} if home.type == "cpu" else {"device": str(home)}) | arguments.settings
    asked = validate_as(ShrinkRecipe, given)
    if asked.tensorboard and not folder:
        raise InputError("tensorboard=true writes into the run folder, so it needs `out`.")
    if asked.space.fit_config and (baseline or asked.shrink.allocation == "uniform"):
        raise InputError(
            "No config states a uniformly scaled model, so space.fit_config excludes `baseline` "
            "and shrink.allocation=uniform."
        )
    started, timings = time.perf_counter() - arguments.seconds_spent, Timings()
    runtime = Runtime.start(asked.device, asked.precision, quiet)
    ranks, progress, device = runtime.ranks, runtime.progress, runtime.hardware.device
    with ExitStack() as stack:
        writer = stack.enter_context(closing(RunWriter(folder, ranks))) if folder else None
        begun = writer.read(lambda folder: begun_run(folder, "shrink")) if writer else {}
        if baseline:
            refuse_late_baseline(begun)
        settings = chosen = settings_as_begun(begun) | given
        asked = validate_as(ShrinkRecipe, settings)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(seeded(asked.seed))

        trains = bool(asked.shrink.epochs)
        settings = ({"shrink.epochs": MAX_EPOCHS} if asked.shrink.time_limit else {}) | settings
        # The calibration is read before the choice, and is the same in all presets.
        recipe = validate_as(ShrinkRecipe, read_preset("convnet", trains) | settings)
        train, val = arguments.loaders(recipe.shrink, device)
        for loader in (train, val):
            stack.enter_context(loader.borrowed())
            progress.say(loader.summary())
        functions = ("loss", "metric", "batch_loss", "evaluate")
        limit = recipe.shrink.time_limit
        task = dry_run(
            model,
            train,
            val,
            UserData(**{name: getattr(arguments, name) for name in functions}),
            calibration_examples=recipe.shrink.calibration_examples,
            seed=recipe.seed,
            is_trained=True,
            trains=trains,
            deadline=started + limit / 2 if limit else None,
            ranks=ranks,
        )
        optimizer = arguments.optimizer and checked_optimizer(
            arguments.optimizer, working_copy(model, device)
        )

        example = task.inputs(task.model, train.first)
        with progress.task("Tracing the model", 1), as_input_error():
            net = Supernet(
                working_copy(model, device),
                upcast(example),
                0,
                recipe.space.align,
                dimensions=recipe.space.dimensions,
                freeze=recipe.space.freeze,
                frozen=begun.get("frozen"),
                within_heads=begun.get("within_heads", bool(begun)),
            )
        task = replace(task, model=net.model)
        require_groups(net, name)
        ranks.share(net)
        preset, reason = str(asked.shrink.preset), "as set"
        if preset == "auto":
            preset, reason = ranks.from_leader(lambda: choose_preset(net, task))
        progress.say(f"Preset {preset}: {reason}.")
        if given.get("shrink.block_weight") and not net.found.block_outputs:
            raise InputError(
                "The model has no residual block in an nn.Sequential or nn.ModuleList, so "
                "shrink.block_weight would do nothing. Leave it unset."
            )
        settings = read_preset(preset, trains) | settings | {"shrink.preset": preset}
        recipe = validate_as(ShrinkRecipe, settings)
        runtime = replace(runtime, hardware=tried_hardware(recipe, net, task))
        with timings.of("preparing"):
            one_pass = prepare(model, example, recipe.latency)
        with timings.of("pass"), torch.no_grad():
            one_pass()
        del one_pass
        stored = folder.path / PROFILE if folder else None
        budget = "100%" if recipe.budget is None else recipe.budget
        profile = ranks.from_leader(
            lambda: find_profile(stored, budget, recipe.latency, net, upcast(example), progress)
        )
        constraints = resolve_budget(net, budget, recipe.space.min_ratio, profile, name)
        constraints, config_shapes = _reachable(net, upcast(example), constraints, recipe)
        if recipe.shrink.max_drop is None:
            settings |= {"shrink.stages": stage_count(recipe.shrink, kept_share(net, constraints))}
        recipe = validate_as(ShrinkRecipe, settings)
        with progress.task("Measuring the original", 1), timings.of("evaluation"):
            watched = timings.watched(working_copy(model, device, widened=False))
            metric = ranks.gathered(task.evaluate(watched))[0]
        del watched
        require_finite(metric, "The original's metric on `val`")
        base = summary_of(net, net.uniform(1.0)) | {"val_metric": metric}
        descent = Descent(net, task, constraints, recipe, arguments.optimizer, runtime, writer)
        timetable = None
        if recipe.shrink.time_limit:
            allocate = config_shapes.cut if config_shapes else SearchSpace.cut
            planner = Planner(started, timings, 1 + baseline, bool(profile), bool(begun))
            descent, timetable = planner.fitted(descent, allocate, chosen)
            task, recipe = descent.task, descent.recipe

        if writer:
            identity = _identity(model, task, val, recipe, base) | {"optimizer": optimizer}
            manifest = new_manifest("shrink", recipe, identity, base) | {
                "computes": signatures(task, net.model, metric),
                "model": name,
                "frozen": net.frozen,
                "within_heads": net.within_heads,
                "budget": {} if recipe.budget is None else constraints.limits,
                "hardware": str(runtime.hardware),
                "baseline": baseline or begun.get("baseline", False),
                "reading": arguments.reading,
            }
            writer.claim(manifest, recipe.tensorboard, profile and profile.model_dump())
        aims = {
            f"budget {format_costs(constraints.limits)}": recipe.budget,
            f"max_drop {recipe.shrink.max_drop}": recipe.shrink.max_drop,
        }
        progress.say(
            f"{name}: {task.metric_name} {metric:.4g}, {format_count(base['flops'])} FLOPs "
            f"(multiply-adds), {', '.join(aim for aim in aims if aims[aim] is not None)}, "
            f"{len(net.groups)} variables; {runtime.hardware}"
            + (f"; writing to {folder.path}" if folder else "")
        )
        yield Shrinker(model, example, base, descent, profile, config_shapes, timetable, baseline)


def _reachable(
    net: Supernet, example: Inputs, constraints: Constraints, recipe: ShrinkRecipe
) -> tuple[Constraints, ConfigShapes | None]:
    """Without a budget, the descent may go as far down as the FLOPs can."""
    space, shapes = net.space(recipe.space.min_ratio), None
    least = space.reach(constraints)[0]
    if recipe.space.fit_config:
        with as_input_error():
            shapes = ConfigShapes(net, example, space.min_ratio)
        least = constraints.costs(space.ordered(shapes.least))
    if recipe.budget is None:
        return constraints.within({"flops": max(1, least["flops"])}), shapes
    if any(least[name] > limit for name, limit in constraints.limits.items()):
        smallest = format_costs({name: least[name] for name in constraints.limits})
        raise InputError(
            f"The smallest model that this config can state has {smallest}. Raise the budget, or "
            "unset space.fit_config."
        )
    return constraints, shapes


def _identity(
    model: nn.Module,
    task: Task,
    val: Loader,
    recipe: ShrinkRecipe,
    base: dict[str, Any],
) -> dict[str, Any]:
    weights = {
        key: tensor.cpu() for key, tensor in model.state_dict().items() if torch.is_tensor(tensor)
    }
    return {
        "model": digest(*model_structure("", model), base["flops"]),
        "weights": checksum(weights),
        "data": task.released_data_digest(bool(recipe.shrink.epochs)),
        "budget": recipe.budget and budget_identity(recipe.budget, base),
    }
