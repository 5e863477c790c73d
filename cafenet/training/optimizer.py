"""The update rule, with its schedule and its weight decay."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from cafenet.recipes.schema import TrainingSettings
from cafenet.training.muon import Muon

_MUON_DECAY = 0.05


def rate_factor(step: int, steps: int, settings: TrainingSettings) -> float:
    warmup = math.ceil(settings.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / (steps - warmup)
    return 1 - progress if settings.decay == "linear" else (1 + math.cos(math.pi * progress)) / 2


class Optimizer:
    """Unless `decay_unused`, weights that got no gradient in a step do not decay in it."""

    def __init__(self, model: nn.Module, settings: TrainingSettings, decay_unused: bool) -> None:
        self._settings, self._decay_unused = settings, decay_unused
        self._kernels: list[nn.Parameter] = []
        self._matrices: list[nn.Parameter] = []
        vectors: list[nn.Parameter] = []
        for parameter in model.parameters():
            is_dense_kernel = parameter.ndim > 2 and min(parameter.shape[:2]) > 1
            if not parameter.requires_grad:
                continue
            if is_dense_kernel and settings.optimizer == "muon":
                self._kernels.append(parameter)
            else:
                (self._matrices if parameter.ndim > 1 else vectors).append(parameter)
        decay = settings.weight_decay if decay_unused else 0.0
        groups: Any = [{"params": self._matrices, "weight_decay": decay}, {"params": vectors}]
        self._parts: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, settings.lr, weight_decay=0.0, fused=True)
            if settings.optimizer == "adamw"
            else torch.optim.SGD(
                groups, settings.lr, settings.momentum, nesterov=settings.momentum > 0, fused=True
            )
        ]
        if settings.optimizer != "adamw" and settings.momentum:
            # Fused SGD wants all or none, and a layer that is skipped at random starts late.
            for parameter in (*self._matrices, *vectors):
                self._parts[0].state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        if self._kernels:
            self._parts.append(Muon(self._kernels, settings.muon_lr))

    @torch.no_grad()
    def step(self, factor: float) -> None:
        settings = self._settings
        for part, peak in zip(self._parts, (settings.lr, settings.muon_lr), strict=False):
            for group in part.param_groups:
                group["lr"] = peak * factor
        self._decay(self._kernels, -settings.muon_lr * factor * _MUON_DECAY)
        if not self._decay_unused and settings.optimizer == "adamw":
            self._decay(self._matrices, -settings.lr * factor * settings.weight_decay)
        elif not self._decay_unused:
            self._decay(self._matrices, settings.weight_decay, through_gradients=True)
        for part in self._parts:
            part.step()
            part.zero_grad()

    def state(self) -> dict[str, torch.Tensor]:
        return {
            f"{number}.{index}.{key}": tensor
            for number, part in enumerate(self._parts)
            for index, entry in part.state_dict()["state"].items()
            for key, tensor in entry.items()
            if tensor is not None
        }

    def load_state(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for number, part in enumerate(self._parts):
            parameters = [parameter for group in part.param_groups for parameter in group["params"]]
            state: dict[int, dict[str, torch.Tensor]] = {}
            for name, tensor in tensors.items():
                owner, index, key = name.split(".")
                if int(owner) == number:
                    # Fused kernels assume that a state has its parameter's memory layout.
                    like = torch.empty_like(parameters[int(index)]) if tensor.ndim else None
                    state.setdefault(int(index), {})[key] = (
                        tensor if like is None else like.copy_(tensor)
                    )
            part.load_state_dict(part.state_dict() | {"state": state})

    def _decay(self, weights: list[Any], rate: float, through_gradients: bool = False) -> None:
        weights = [weight for weight in weights if weight.grad is not None]
        if not weights:
            return
        gradients = [weight.grad for weight in weights]
        targets = gradients if through_gradients else weights
        if self._decay_unused:
            torch._foreach_add_(targets, weights, alpha=rate)
        else:
            used = torch._foreach_sign(gradients)
            torch._foreach_abs_(used)
            torch._foreach_addcmul_(targets, weights, used, rate)
