"""Make the task, and try every part of it, so that what fails does so before any training."""

import math
from contextlib import suppress
from statistics import fmean

import numpy as np
import torch
from torch import nn

from cafenet.engine.distributed import Ranks
from cafenet.engine.hardware import Hardware
from cafenet.engine.steps import PlainStep
from cafenet.errors import InputError, as_input_error
from cafenet.methods.distillation import Teacher
from cafenet.methods.shrinking.arguments import Arguments, working_copy
from cafenet.recipes.schema import ShrinkRecipe
from cafenet.seeding import seeded
from cafenet.tasks.calls import Caller
from cafenet.tasks.dry_run import checked_on, fitted_caller, warn_of_idle_heads
from cafenet.tasks.loader import Loader, bytes_in
from cafenet.tasks.metrics import Evaluator
from cafenet.tasks.objective import guarded, upcast
from cafenet.tasks.signatures import Signatures, projected
from cafenet.tasks.task import Task
from cafenet.tasks.values import check_values
from supernet.network import Supernet

_BATCHES_TRIED_IN_A_HURRY = 4


def tried_task(
    arguments: Arguments, train: Loader, val: Loader, recipe: ShrinkRecipe, ranks: Ranks
) -> Task:
    firsts = {f"`{each.name}`": each.plain_tensors()[:1] for each in (train, val)}
    measured = {name: own[0] for name, own in firsts.items() if own}
    # Other integers are tokens or indices, which have no scale.
    check_values(
        {
            name: own
            for name, own in measured.items()
            if own.is_floating_point() or own.dtype == torch.uint8
        }
    )
    if _is_sharded(val, ranks) and not arguments.evaluate:
        raise InputError(
            "The ranks get different batches of `val`, so none would measure the whole set. Give "
            "it no DistributedSampler, or give evaluate=."
        )
    model, first = working_copy(arguments.model, train.device), upcast(train.first)
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    caller = fitted_caller(
        Caller(arguments.loss and guarded(arguments.loss), arguments.batch_loss), model, first
    )
    batches = math.ceil(
        (recipe.shrink.calibration_examples or 1) / caller.inputs(model, first).batch_size()
    )
    sample = upcast(train.sample(batches, recipe.seed))
    tried = sample
    if recipe.shrink.time_limit:
        # The plan may have no time for most of the sample.
        tried = sample[:: math.ceil(len(sample) / _BATCHES_TRIED_IN_A_HURRY)]
    caller, losses = checked_on(caller, model, [*tried, *upcast(train.odd_batches())])
    warn_of_idle_heads(model, caller.inputs(model, first))
    evaluator = Evaluator(val, caller, arguments.metric, arguments.evaluate, model)
    usual_loss = fmean(losses[: len(tried)])
    task = Task(train, _is_sharded(train, ranks), sample, caller, evaluator, model, usual_loss)
    counts = set(ranks.gathered(task.batches_per_epoch(ranks.size))) if recipe.shrink.epochs else ()
    if len(counts) > 1 or 0 in counts:
        raise InputError(
            f"Each rank needs as many batches of `train`, and at least one, but they get {counts}."
        )
    return task


def tried_hardware(recipe: ShrinkRecipe, net: Supernet, task: Task) -> Hardware:
    """Also tries a step in train mode, where the smallest batch may be too small for batch norm."""
    settings, model = recipe.shrink, net.model
    batch = min(
        [*task.sample, *upcast(task.train.odd_batches())],
        key=lambda each: (task.caller.inputs(model, each).batch_size(), bytes_in(each)),
    )
    example = task.caller.inputs(model, task.sample[0])
    # Detectors hold boxes in their features' type, and bf16 rounds pixel 600 to a multiple of 4.
    precision = "fp32" if recipe.precision == "auto" and example.is_listed() else recipe.precision
    hardware = Hardware.choose(recipe.device, precision).suited_to(
        model, example, lambda placed: task.forward(placed, task.sample[0]).loss
    )
    if settings.epochs:
        student, rng = working_copy(model, hardware.device), np.random.default_rng(0)
        task.caller.eval_mode(model)
        with hardware.training(student), hardware.bf16_matmul(), seeded(0):
            problem = (
                "The model or its loss fails in train mode on a batch of `train`. If the last "
                "one is too small, set drop_last=True. The cause"
            )
            with as_input_error(problem, Exception):
                if not PlainStep(student, task)(batch, rng).requires_grad:
                    raise InputError("The loss depends on no parameter that has requires_grad.")
            with as_input_error(
                "The outputs cannot be distilled, so set shrink.distill=0", Exception
            ):
                if settings.distill and task.caller.head.class_dim is not None:
                    teacher = Teacher(net, task, settings.model_copy(update={"distill_on": "all"}))
                    teacher.step(student, net.width.layout, [])(batch, rng)
    return hardware


@torch.no_grad()
def signatures(task: Task, val: Loader, model: nn.Module, metric: float) -> Signatures:
    """What the original gives on a batch that can be read again, and on `val`."""
    found: Signatures = {"metric": [metric] if val.is_repeatable else None}
    for loader in (each for each in (val, task.train) if each.is_repeatable):
        # The batches of `val` need not suit the loss.
        with suppress(Exception), seeded(0):
            loss, outputs = task.forward(task.caller.eval_mode(model), upcast(loader.first))
            found |= {"model": projected(outputs), "loss": [float(loss)]}
    return found


def _is_sharded(loader: Loader, ranks: Ranks) -> bool:
    """Whether the ranks get different batches from the same seed, as from a DistributedSampler."""
    fingerprints = set(ranks.gathered(loader.fingerprint)) if ranks.size > 1 else ()
    return len(fingerprints) > 1 or (None in fingerprints and loader.name == "train")
