"""The presets of `shrink`: which one suits a model, and the rules that their settings state.

Throughout, `kept` is the share of the original's cost that a budget or a stage keeps.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import nn

from cafenet import recipes
from cafenet.engine.optimizer import Optimizer, OptimizerFactory
from cafenet.errors import InputError, as_input_error
from cafenet.recipes.reading import Flat, read_recipe
from cafenet.recipes.schema import RATE_RULE, ScheduleSettings, ShrinkSettings, TrainingSettings
from cafenet.tasks.task import Task
from flops.constraints import Constraints
from supernet.network import Supernet
from supernet.pruning.saliency import UNMEASURED
from supernet.tracing.counting import flops_by_operator

_FOLDER = Path(recipes.__file__).with_name("presets")
_WITHOUT_TRAINING = "without_training."

_KEPT_BY_A_MILD_CUT = 0.5
_KEPT_BY_A_DEEP_CUT = 0.25
_KEPT_BY_A_SEARCHED_CUT = 1 / 3
_CANDIDATES = 6
_LEAST_CUT = 0.1
# An embedding of so few rows tells segments apart, and is no vocabulary.
_MOST_TOKEN_TYPES = 2
_LOWEST_RATE_BY_FAN_IN = 5e-5
_HIGHEST_RATE_BY_FAN_IN = 2e-3


def choose_preset(net: Supernet, task: Task) -> tuple[str, str]:
    """Its name, and the reason as a clause."""
    flops = flops_by_operator(
        net.model, task.inputs(net.model, task.calibration[0]).with_batch_size(2)
    )
    share = sum(flops[name] for name in flops if "conv" in name) / max(1, sum(flops.values()))
    if share > 0.5:
        return "convnet", f"convolutions carry {share:.0%} of the FLOPs"
    reason = f"matrix products carry {1 - share:.0%} of the FLOPs"
    if predicts_tokens(net.model, task):
        return "language-model", f"{reason}, and the model predicts tokens"
    return "transformer", reason


def read_preset(name: str, trains: bool = True) -> Flat:
    """Unless the call `trains`, the file's table for that case lies over the rest."""
    stated = read_recipe(_FOLDER / f"{name}.toml")
    keys = [key for key in stated if not (trains and key.startswith(_WITHOUT_TRAINING))]
    settings = {key.removeprefix(_WITHOUT_TRAINING): stated[key] for key in keys}
    return settings | {"shrink.preset": name}


def kept_share(net: Supernet, constraints: Constraints) -> float:
    """Of the cost whose limit is tightest."""
    return 1 / max(1, constraints.load(list(net.widest.values())))


def stage_count(settings: ShrinkSettings, kept: float) -> int:
    """A further stage takes as long again, so it pays only on a long way down."""
    if settings.stages != "auto":
        return settings.stages
    return max(settings.least_stages, round(math.log(kept, settings.stage_keeps)))


def candidate_count(settings: ShrinkSettings, kept: float) -> int:
    """Importance takes cuts as independent, which holds for mild ones."""
    if settings.candidates != "auto":
        return settings.candidates
    return _CANDIDATES if kept < _KEPT_BY_A_SEARCHED_CUT else 0


def saliency_weights(settings: ShrinkSettings, kept: float) -> dict[str, float]:
    """The importance of channels allows for the refit, and that of a block does not. But training
    restores what a mild cut takes from channels, and not what a block did."""
    mildness = min(1, (kept / _KEPT_BY_A_MILD_CUT) ** 2) if settings.epochs else 0
    return {
        "depth": max(settings.depth_weight, mildness),
        UNMEASURED: 1 - settings.unmeasured_discount * mildness,
    }


def training_settings(
    settings: ShrinkSettings, original: nn.Module, kept: float
) -> TrainingSettings:
    shared = settings.model_dump(include={"epochs", "weight_decay", *ScheduleSettings.model_fields})
    return TrainingSettings(optimizer="adamw", lr=peak_rate(settings.lr, original, kept), **shared)


def new_optimizer(
    settings: ShrinkSettings, original: nn.Module, kept: float, factory: OptimizerFactory | None
) -> Callable[[nn.Module, TrainingSettings], Optimizer]:
    """As the trainer takes it. `factory` is the user's."""
    kernel_lr = peak_rate(settings.kernel_lr, original, kept)
    return partial(Optimizer, factory=factory, kernel_lr=kernel_lr)


def peak_rate(rate: float | str, original: nn.Module, kept: float) -> float:
    if not (rule := isinstance(rate, str) and RATE_RULE.fullmatch(rate)):
        return float(rate)
    if rule[2].endswith("cut"):
        depth = (1 - kept) / (1 - _KEPT_BY_A_DEEP_CUT)
        return float(rule[1]) * min(1, max(_LEAST_CUT, depth**2))
    fan_ins = [each[0].numel() for each in original.parameters() if each.ndim > 1 and each.numel()]
    by_fan_in = float(rule[1]) / median(fan_ins or [1])
    return min(_HIGHEST_RATE_BY_FAN_IN, max(_LOWEST_RATE_BY_FAN_IN, by_fan_in))


@torch.no_grad()
def predicts_tokens(model: nn.Module, task: Task) -> bool:
    """Whether it has, at each position, as many classes as one of its embeddings has rows."""
    sizes = {each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)}
    sizes = {size for size in sizes if size > _MOST_TOKEN_TYPES}
    if not sizes or (dim := task.outputs.class_dim) is None:
        return False
    logits = task.outputs.prediction(task.forward(task.eval_mode(model), task.pieces[0]).outputs)
    return logits.ndim > 2 and logits.shape[dim] in sizes


def checked_optimizer(factory: OptimizerFactory, model: nn.Module) -> dict[str, str]:
    """Its class, its numbers and its flags, by which a run knows it."""
    parameters = [each for each in model.parameters() if each.requires_grad]
    form = (
        "optimizer must be a function such as lambda parameters: torch.optim.SGD(parameters, 0.01)"
    )
    with as_input_error(f"{form}. It fails with", Exception):
        optimizer = factory(parameters)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"{form}, but it returns a {type(optimizer).__name__}.")
    trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
    if not trained <= set(map(id, parameters)):
        raise InputError(
            f"{form}. It must use the parameters that it is given, and not the original's."
        )
    with as_input_error(f"{type(optimizer).__name__}.step() cannot be called as it is", TypeError):
        inspect.signature(optimizer.step).bind()
    numbers, flags = (
        [
            {key: value for key, value in group.items() if isinstance(value, kinds)}
            for group in optimizer.param_groups
        ]
        for kinds in (float | tuple, int | str)
    )
    # A flag that is off may be one that another release of torch does not have.
    raised = [{key: value for key, value in group.items() if value} for group in flags]
    return {"optimizer": f"{type(optimizer).__name__}{numbers}", "optimizer's flags": str(raised)}
