"""The defaults of `shrink` that depend on the model, and the user's own optimizer."""

import inspect
import math
from statistics import median

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cafenet.engine.optimizer import OptimizerFactory
from cafenet.errors import InputError, as_input_error
from cafenet.recipes.reading import Flat
from cafenet.recipes.schema import MAX_EPOCHS, ScheduleSettings, ShrinkSettings, TrainingSettings
from cafenet.tasks.calls import labels_of
from cafenet.tasks.task import Task
from flops.constraints import Constraints
from supernet.network import Supernet
from supernet.pruning.saliency import UNMEASURED

KERNEL_RATE = 0.03

# The importance of channels allows for the refit, and that of a block does not.
_DROPPED_BLOCK_WEIGHT = 0.3
_KEPT_BY_A_MILD_CUT = 0.5
_KEPT_BY_A_DEEP_CUT = 0.25
_LEAST_RATE_SHARE = 0.1
_RATE_WITH_BATCH_NORM = 5e-3
_HIGHEST_RATE = 2e-3
_LOWEST_RATE = 5e-5
_RATE_TIMES_FAN_IN = 0.06
# Adam's best rate grows with the root of a batch's labels, but those of one example are alike.
_MOST_GAIN_FROM_LABELS = 3
_KEPT_BY_A_STAGE = 1 / 3
_STAGES_WITHOUT_TRAINING = 2


def suited_defaults(asked: ShrinkSettings) -> Flat:
    """Training repairs a rough cut, so with it less time goes into cutting."""
    return {
        "shrink.calibration_examples": 256 if asked.epochs else 512,
        "shrink.refit_passes": 1 if asked.epochs else 4,
    } | ({"shrink.epochs": MAX_EPOCHS} if asked.time_limit else {})


def suited_rates(
    net: Supernet, task: Task, constraints: Constraints, asked: ShrinkSettings
) -> Flat:
    """High rates repair a deep cut. After a mild one, they erase more than they repair."""
    if not has_batch_norm(net):
        gain = min(_MOST_GAIN_FROM_LABELS, math.sqrt(_labels_per_example(task)))
        return {"shrink.lr": _rate_by_fan_in(net.model, gain), "shrink.kernel_lr": 0.0}
    depth = (1 - kept_share(net, constraints)) / (1 - _KEPT_BY_A_DEEP_CUT)
    share = round(min(1, max(_LEAST_RATE_SHARE, depth**2)), 2)
    return {
        "shrink.lr": share * _RATE_WITH_BATCH_NORM,
        "shrink.kernel_lr": share * KERNEL_RATE if asked.lr is None else 0.0,
    }


def suited_schedule(model: nn.Module) -> Flat:
    """For our own optimizer. Without batch norm, nothing else bounds the gradients after a cut."""
    return {} if has_batch_norm(model) else {"shrink.decay": "linear", "shrink.clip_norm": 1.0}


def suited_dropout(model: nn.Module, task: Task) -> Flat:
    """A language model learns nothing by heart in one pass, so there dropout only slows it."""
    is_language = _labels_per_example(task) > 1 and not has_batch_norm(model)
    return {"shrink.epochs_without_dropout": int(is_language)}


def kept_share(net: Supernet, constraints: Constraints) -> float:
    """Of the cost whose limit is tightest."""
    return 1 / max(1, constraints.load(list(net.widest.values())))


def stages_to_budget(net: Supernet, constraints: Constraints, settings: ShrinkSettings) -> int:
    """A further stage trains a larger model, so it pays only on a long way down."""
    if settings.stages or not settings.epochs:
        return settings.stages or _STAGES_WITHOUT_TRAINING
    return max(1, round(math.log(kept_share(net, constraints), _KEPT_BY_A_STAGE)))


def loss_weights(model: nn.Module, settings: ShrinkSettings, kept: float) -> dict[str, float]:
    """Training restores what a mild cut takes from channels, but not what a block did."""
    trained = min(1, (kept / _KEPT_BY_A_MILD_CUT) ** 2) if settings.epochs else 0
    # Only transformers, whose MLPs are wider than their sample is long, are known to need this.
    unmeasured = 1 if has_batch_norm(model) else 1 - trained
    return {"depth": max(_DROPPED_BLOCK_WEIGHT, trained), UNMEASURED: unmeasured}


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(each, _BatchNorm) for each in model.modules())


def is_classifier(task: Task) -> bool:
    """With one class for each example."""
    return task.caller.head.class_dim is not None and _labels_per_example(task) == 1


def _labels_per_example(task: Task) -> int:
    """More than one where each token or pixel has a class."""
    labels = labels_of(task.sample[0])
    has_classes = torch.is_tensor(labels) and task.caller.head.class_dim is not None
    return math.prod(labels.shape[1:]) if has_classes and not labels.is_floating_point() else 1


def _rate_by_fan_in(model: nn.Module, gain: float) -> float:
    """Adam moves a layer's outputs in proportion to its fan-in, unless batch norm undoes that."""
    fan_ins = [each[0].numel() for each in model.parameters() if each.ndim > 1 and len(each)]
    if not fan_ins:
        return _HIGHEST_RATE
    rate = gain * _RATE_TIMES_FAN_IN / median(fan_ins)
    return float(f"{min(_HIGHEST_RATE, max(_LOWEST_RATE, rate)):.2g}")


def training_settings(settings: ShrinkSettings) -> TrainingSettings:
    shared = {"epochs", "lr", "weight_decay", *ScheduleSettings.model_fields}
    return TrainingSettings(optimizer="adamw", **settings.model_dump(include=shared))


def checked_optimizer(factory: OptimizerFactory, model: nn.Module) -> str:
    """Its class and its options, by which a run knows it."""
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
    options = [
        {key: value for key, value in group.items() if isinstance(value, float | tuple)}
        for group in optimizer.param_groups
    ]
    return f"{type(optimizer).__name__}{options}"
