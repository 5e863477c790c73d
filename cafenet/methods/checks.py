"""What the set-up tries beyond the dry run of the task, so that it fails before any training."""

import copy

import numpy as np
import torch

from cafenet.engine.hardware import Hardware, Runtime
from cafenet.engine.steps import PlainStep
from cafenet.errors import InputError, as_input_error
from cafenet.methods.request import Request
from cafenet.recipes.schema import TRAINING_SECTIONS, Recipe
from cafenet.seeding import seeded
from cafenet.tasks.batch import bytes_in, upcast
from cafenet.tasks.dry_run import working_copy
from cafenet.tasks.images.loaders import ImageLoaders
from cafenet.tasks.task import Task
from flops.budget import parse_budget
from supernet.network import Supernet

_USUAL_DISTANCE = 0.05


def check_aim(request: Request, baseline: bool) -> None:
    recipe = request.recipe()
    if recipe.budget is None and recipe.shrink.max_drop is None:
        raise InputError('Give a budget, such as budget="50%", or a max_drop, such as 1.0.')
    if recipe.budgets[1:] and recipe.shrink.max_drop is not None:
        raise InputError("max_drop finds one size, so it takes one budget at most.")
    if len({tuple(parse_budget(each)) for each in recipe.budgets}) > 1:
        raise InputError(
            f"The budgets {recipe.budgets} cannot be ordered, since they limit different costs. "
            "Let each name the same ones."
        )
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


def check_max_drop(task: Task, max_drop: float | None) -> None:
    has_other_units = task.has_own_metric or task.evaluator.is_agreement
    damaged = task.damaged_metric() if max_drop and has_other_units else None
    if max_drop and damaged is not None and max_drop >= abs(task.drop(damaged)):
        raise InputError(
            f"max_drop={max_drop:g} limits nothing: the metric is {task.original_metric:.4g}, and "
            f"{damaged:.4g} without all that the model has learnt. Give it in the metric's units."
        )


def check_block_weight(net: Supernet, recipe: Recipe) -> None:
    if not recipe.shrink.distill:
        raise InputError(
            "shrink.block_weight is part of the distilled share, so with shrink.distill=0 it "
            "would do nothing. Raise shrink.distill, or leave the weight unset."
        )
    if not net.found.block_outputs:
        raise InputError(
            "The model has no residual block in an nn.Sequential or nn.ModuleList, so "
            "shrink.block_weight would do nothing. Leave it unset."
        )


def tried_hardware(task: Task, recipe: Recipe, runtime: Runtime) -> Hardware:
    """Also tries a step in train mode, where the smallest batch may be too small for batch norm."""
    model, first = task.model, task.pieces[0]
    # The distance from the original starts at 0, beside which any rounding would seem large.
    usual = 0 if task.outputs.has_labels else _USUAL_DISTANCE
    hardware = runtime.hardware.suited_to(
        model,
        task.inputs(model, first),
        lambda placed: usual + task.forward(placed, first).loss,
        task.shares,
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


def check_search(net: Supernet, task: Task, recipe: Recipe, images: ImageLoaders | None) -> None:
    if images:
        sizes = (getattr(recipe, section).batch_size for section in TRAINING_SECTIONS)
        if (least := min(*sizes, len(images.data.train) // 2)) < 2 * images.shard[1]:
            raise InputError(f"Batches of {least} leave fewer than 2 images for each rank.")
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
