"""A few numbers by which a run knows what a model, a loss and a metric compute."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode

from cafenet.runs.manifest import CONTEXT
from cafenet.runs.tensor_files import checksum
from cafenet.seeding import derive_seed, seeded
from cafenet.tasks.calls import guarded
from cafenet.tasks.dry_run import Signatures, projected
from cafenet.tasks.objective import Objective
from supernet.tensors import copied, named_tensors, tensors_in


@torch.no_grad()
def signatures(
    model: nn.Module, objective: Objective, batches: Iterable[tuple[torch.Tensor, Any]]
) -> Signatures:
    """With fixed weights in place of the model's, so that only its code counts."""
    model, batches = _with_fixed_weights(model), list(batches)
    found: Signatures = {CONTEXT: [_context(model, objective)]}
    with seeded(0):
        answers = [(model(inputs.clone()), labels) for inputs, labels in batches]
        found["model"] = projected([outputs for outputs, _ in answers])
        for role, own in (("loss", objective.own_loss), ("metric", objective.own_metric)):
            # One that fails on so few examples, or cannot tell them apart, is known by its name.
            with suppress(Exception):
                values = [float(guarded(own)(*each)) for each in answers] if own else []
                found[role] = _finite(values) if len(set(values)) > 1 else None
    first, again = (_in_train_mode(model, batches[0][0], seed) for seed in (0, 1))
    return found | {"model in train mode": first if first == again else None}


class _MeanOfDropout(TorchFunctionMode):
    """Shows each dropout's rate without a draw, which may differ between machines."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d):
            return args[0] * (1 - kwargs["p"] * kwargs["training"])
        return func(*args, **kwargs)


def _in_train_mode(model: nn.Module, inputs: torch.Tensor, seed: int) -> list[float] | None:
    model.train()
    for module in model.modules():
        module.training &= not isinstance(module, _NormBase)
    with seeded(seed), _MeanOfDropout():
        return projected(model(inputs.clone()))


def _context(model: nn.Module, objective: Objective) -> float:
    """Of the tensors that are not fixed. They may be drawn anew each time that a script runs."""
    tensors = tensors_in([dict(model.named_buffers()), [_plain(each) for each in model.modules()]])
    for own in (objective.own_loss, objective.own_metric):
        tensors += own.parameters() if isinstance(own, nn.Module) else ()
    dense = (each.detach().cpu().to_dense().contiguous() for each in tensors)
    return float(checksum({str(number): each for number, each in enumerate(dense)}))


def _plain(module: nn.Module) -> list[torch.Tensor]:
    return [value for value in vars(module).values() if torch.is_tensor(value)]


def _with_fixed_weights(model: nn.Module) -> nn.Module:
    """At scales that carry a signal through many layers."""
    model = copied(model)
    model.eval()
    trained = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    for name, tensor in named_tensors(model).items():
        if (
            tensor.is_floating_point()
            and tensor.numel()
            and (name in trained or "running_" in name)
        ):
            wave = _wave(tensor.numel(), derive_seed(tuple(tensor.shape)) % 97).view(tensor.shape)
            if tensor.ndim > 1:
                tensor.copy_(wave * math.sqrt((4 if tensor.ndim > 2 else 2) / tensor[0].numel()))
            else:
                tensor.copy_(0.05 * wave + name.endswith(("weight", "var")))
        elif name.endswith("num_batches_tracked"):
            tensor.zero_()
    return model


def _wave(length: int, phase: int) -> torch.Tensor:
    """A chirp, which looks like noise and is the same everywhere."""
    steps = torch.arange(length) % 65_521 + 1000 * phase
    return torch.sin((steps * steps % 65_521).float())


def _finite(values: list[float]) -> list[float] | None:
    return values if all(map(math.isfinite, values)) else None
