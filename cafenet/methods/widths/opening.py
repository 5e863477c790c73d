"""From a request to a pipeline with a locked folder. Nothing is written until all proves good."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from cafenet.engine.latency import find_profile, prepare
from cafenet.errors import InputError, as_input_error
from cafenet.hashing import digest
from cafenet.methods.budgets import (
    budget_identity,
    require_groups,
    resolve_budget,
    summary_of,
)
from cafenet.methods.request import Request, open_run
from cafenet.methods.widths.pipeline import Pipeline
from cafenet.methods.widths.retraining import Retrainer
from cafenet.methods.widths.supernet_training import SupernetTraining
from cafenet.recipes.schema import Recipe
from cafenet.runs.folder import PROFILE, RunFolder
from cafenet.runs.manifest import new_manifest, refuse_other_run
from cafenet.runs.tensor_files import checksum
from cafenet.seeding import seeded
from cafenet.tasks.images.preparing import new_model, starting_model
from cafenet.tasks.images.task import ImageTasks
from cafenet.tasks.objective import Objective
from cafenet.tasks.signatures import signatures
from cafenet.zoo.classifier import logits_of
from cafenet.zoo.sources import describe, is_users_code
from cafenet.zoo.structure import model_structure
from flops.budget import format_costs, format_count
from supernet.network import Supernet
from supernet.tensors import Inputs


@contextmanager
def open_pipeline(
    request: Request, folder: RunFolder, quiet: bool = False, must_exist: bool = False
) -> Iterator[Pipeline]:
    with open_run("run", request, folder, quiet, must_exist) as (request, runtime, writer):
        ranks, progress, objective = runtime.ranks, runtime.progress, request.objective
        recipe, data = request.load(progress)
        on_cpu = ImageTasks(data, recipe, objective, torch.device("cpu"))
        example = on_cpu.batcher.example(data.train)
        source = recipe.model if request.model is None else request.model
        model, has_new_classifier = starting_model(source, recipe, data, objective, example)
        prepare(model, Inputs.of(example), recipe.latency)
        net = build_supernet(model, example, recipe, request.manifest)
        _check_trainable(net, example, recipe)
        batch_sizes = (each.batch_size for each in (recipe.supernet, recipe.retrain, recipe.trial))
        if (least := min(*batch_sizes, len(data.train) // 2)) < 2 * ranks.size:
            raise InputError(f"Batches of {least} leave fewer than 2 images for each rank.")

        base = summary_of(net, net.uniform(1.0))
        identity = {
            "model": digest(*model_structure(recipe.model, model), base["flops"]),
            "weights": checksum(model.state_dict()) if recipe.weights else None,
            "data": data.fingerprint,
            "budget": budget_identity(recipe.budget, base),
            "loss": objective.own_loss and describe(objective.own_loss),
            "metric": objective.own_metric and describe(objective.own_metric),
        }
        manifest = new_manifest("run", recipe, identity, base) | request.origin()
        manifest |= {key: on_cpu.card()[key] for key in ("input", "classes")}
        manifest |= {"test_images": len(data.test), "frozen": net.frozen}
        manifest["within_heads"] = net.within_heads
        if is_users_code(recipe.model) or objective != Objective():
            manifest["computes"] = signatures(
                model, objective, on_cpu.batcher.plain(data.train.drawn(16), 2)
            )
        # Checked again under the lock; now, so that no profile is measured in vain.
        writer.read(lambda folder: refuse_other_run(folder, manifest))
        profile = ranks.from_leader(
            lambda: find_profile(
                folder.path / PROFILE,
                recipe.budget,
                recipe.latency,
                net,
                Inputs.of(example),
                progress,
            )
        )
        constraints = resolve_budget(
            net, recipe.budget, recipe.space.min_ratio, profile, recipe.model
        )

        hardware = runtime.hardware.suited_to(model, Inputs.of(example))
        manifest |= {"budget": constraints.limits, "hardware": str(hardware)}
        writer.claim(manifest, recipe.tensorboard, profile and profile.model_dump())
        # A module of the user's may hold other random weights on each rank.
        ranks.share(model, net)
        progress.say(
            f"{recipe.model}: {format_count(base['flops'])} FLOPs (multiply-adds), "
            f"budget {format_costs(constraints.limits)}, {len(net.groups)} width groups; "
            f"{hardware}; writing to {folder.path}"
        )
        runtime = replace(runtime, hardware=hardware)
        tasks = ImageTasks(data, recipe, objective, hardware.device, hardware.memory_format)
        yield Pipeline(
            net,
            Inputs.of(example),
            profile,
            SupernetTraining(recipe, tasks, constraints, runtime, writer),
            Retrainer(
                net,
                model,
                has_new_classifier,
                partial(new_model, source, data),
                tasks,
                recipe.retrain,
                recipe.seed,
                runtime,
                writer,
            ),
        )


def build_supernet(
    model: nn.Module, example: torch.Tensor, recipe: Recipe, manifest: dict[str, Any]
) -> Supernet:
    space, bin_size = recipe.space, recipe.search.last_bin_size
    build = partial(Supernet, model, example, space.offset, space.align, space.widen)
    build = partial(build, bin_size=bin_size, dimensions=space.dimensions)
    with as_input_error():
        return build(
            freeze=space.freeze,
            frozen=manifest.get("frozen"),
            within_heads=manifest.get("within_heads", bool(manifest)),
        )


def _check_trainable(net: Supernet, example: torch.Tensor, recipe: Recipe) -> None:
    require_groups(net, recipe.model)
    problem = "A narrowed model cannot be trained (gradient checkpointing does that). It fails with"
    with as_input_error(problem, RuntimeError), seeded(0), torch.enable_grad():
        logits_of(copy.deepcopy(net).train()(example.clone(), net.uniform(0.5))).sum().backward()
    mixed = [group.name for group in net.groups if group.mixed]
    if mixed and recipe.supernet.step != "sliced":
        raise InputError(
            f"A layer normalises or reduces across the channels of {mixed[0]}, so a mask is no "
            "slice of them. Set supernet.step=sliced."
        )
    if recipe.supernet.sandwich and recipe.supernet.step != "sliced":
        raise InputError("The sandwich runs four networks a step, and needs supernet.step=sliced.")
