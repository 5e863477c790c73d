"""What a run folder knows its call by, so that only the same call continues it."""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from cafenet.hashing import digest
from cafenet.methods.budgets import budget_identity, summary_of
from cafenet.methods.presets import checked_optimizer
from cafenet.methods.request import Request
from cafenet.methods.sources import Sources
from cafenet.recipes.schema import Recipe
from cafenet.runs.manifest import CONTEXT, new_manifest
from cafenet.runs.tensor_files import checksum, require_storable
from cafenet.seeding import seeded
from cafenet.tasks.batch import upcast
from cafenet.tasks.task import Task
from cafenet.zoo.sources import describe
from cafenet.zoo.structure import model_structure
from supernet.network import Supernet
from supernet.tensors import tensors_in

_PROJECTIONS = 4


def manifest_of(
    request: Request, recipe: Recipe, sources: Sources, task: Task, net: Supernet
) -> dict[str, Any]:
    own, model, base = sources.own, sources.model, summary_of(net, net.uniform(1.0))
    if not recipe.weights:
        require_storable(model.state_dict())
    identity = {
        "model": digest(*model_structure(recipe.model, model), base["flops"]),
        "weights": sources.weights,
        "data": sources.images.data.fingerprint if sources.images else task.data_digest(),
        "budget": recipe.budget and budget_identity(recipe.budget, base),
        "loss": _name_of(own.loss, own.batch_loss),
        "metric": _name_of(own.metric, own.evaluate),
        **(checked_optimizer(own.optimizer, task.model) if own.optimizer else {"optimizer": None}),
    }
    if held_out := sources.held_out:
        with held_out.borrowed():
            identity["validation data"] = held_out.whole_digest()
    if "calibration data" in request.manifest.get("identity", {}):
        identity["calibration data"] = task.released_data_digest(bool(recipe.shrink.epochs))
    metric = task.original_metric
    if metric is None and task.has_own_metric:
        # One that fails on so few examples is known by its name.
        with suppress(Exception):
            metric = task.metric_on(task.eval_mode(task.model), [task.val.first])
    computes = _signatures(task, metric)
    # Our own follow from the model and the data, and a later release may define them better.
    computes |= {} if task.has_own_metric else {"metric": None}
    computes |= {} if own.loss or own.batch_loss else {"loss": None}
    if not recipe.weights:
        # What `run` does not draw from its seed may be drawn anew each time that a script runs.
        modules = [each for each in (model, own.loss, own.metric) if isinstance(each, nn.Module)]
        computes[CONTEXT] = [float(checksum(nn.ModuleList(modules).state_dict()))]
    return new_manifest(request.command, recipe, identity, base) | {
        "computes": computes,
        "frozen": net.frozen,
        "within_heads": net.within_heads,
        **request.origin(),
    }


def _name_of(*functions: Any) -> str | None:
    return next((describe(each) for each in functions if each is not None), None)


@torch.no_grad()
def _signatures(task: Task, metric: float | None) -> dict[str, Any]:
    """What a model gives on a batch that can be read again, by which a folder knows its code."""
    model = task.model
    found: dict[str, Any] = {
        "metric": [metric] if metric is not None and task.val.is_repeatable else None
    }
    for loader in (each for each in (task.val, task.train.unsharded()) if each.is_repeatable):
        # The batches of `val` need not suit the loss.
        with suppress(Exception), seeded(0):
            loss, outputs = task.forward(task.caller.metric_mode(model), upcast(loader.first))
            found |= {"model": _projected(outputs), "loss": [float(loss)]}
    task.eval_mode(model)
    return found


def _projected(outputs: Any) -> list[float] | None:
    """Chirps stand in for random directions, whose draws may differ between machines."""
    floats = [each.detach().cpu().double().flatten() for each in tensors_in(outputs)]
    values, sums = torch.cat([*floats, torch.zeros(0)]), []
    for phase in range(1, _PROJECTIONS + 1):
        steps = torch.arange(len(values)) % 65_521 + 1000 * phase
        sums.append(float(values @ torch.sin((steps * steps % 65_521).float()).double()))
    return sums if all(map(math.isfinite, sums)) else None
