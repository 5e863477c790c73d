"""The update rule, with its schedule and its weight decay."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from cafenet.engine.muon import Muon
from cafenet.recipes.schema import TrainingSettings
from supernet.tensors import map_tensors

_MUON_DECAY = 0.05
# Muon's cost for each weight grows with the rank, and beyond this it outweighs the gain.
_MOST_SMALL_RANK = 128
_NUMBER = ":number"
"""Ends the key of a state that is a plain number."""

OptimizerFactory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]
CutState = Callable[[str, torch.Tensor], torch.Tensor]
"""Cuts a tensor as the parameter of that name was cut."""


def rate_factor(step: float, steps: int, settings: TrainingSettings) -> float:
    warmup = math.ceil(settings.warmup * steps)
    if step < warmup:
        return min(1, (step + 1) / warmup)
    progress = (step - warmup) / (steps - warmup)
    return 1 - progress if settings.decay == "linear" else (1 + math.cos(math.pi * progress)) / 2


class Optimizer:
    """Unless `decay_unused`, weights that got no gradient in a step do not decay in it.

    A user's `factory` takes the place of the update rule of `settings`, but not of the schedule.
    With a `kernel_lr`, AdamW leaves small dense convolutions to Muon, at that relative rate.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: TrainingSettings,
        decay_unused: bool = True,
        factory: OptimizerFactory | None = None,
        kernel_lr: float = 0.0,
    ) -> None:
        self._settings, self._decay_unused, self._kernel_lr = settings, decay_unused, kernel_lr
        self._trained = {
            name: each for name, each in model.named_parameters() if each.requires_grad
        }
        self._kernels: list[nn.Parameter] = []
        self._matrices: list[nn.Parameter] = []
        self._parts = [factory(list(self._trained.values()))] if factory else self._own_parts()
        self._peaks = [group.get("lr") for group in self._groups()]

    @torch.no_grad()
    def step(self, factor: float) -> None:
        settings = self._settings
        for group, peak in zip(self._groups(), self._peaks, strict=True):
            if peak is not None:
                group["lr"] = peak * factor
        for parameter in self._matrices:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        if settings.clip_norm:
            nn.utils.clip_grad_norm_(self._trained.values(), settings.clip_norm)
        if settings.optimizer == "muon":
            self._decay(self._kernels, -settings.muon_lr * factor * _MUON_DECAY)
        if not self._decay_unused and settings.optimizer == "adamw":
            self._decay(self._matrices, -settings.lr * factor * settings.weight_decay)
        elif not self._decay_unused:
            self._decay(self._matrices, settings.weight_decay, through_gradients=True)
        for part in self._parts:
            part.step()
        for parameter in self._trained.values():
            parameter.grad = None

    def take_over(self, wide: "Optimizer", cut: CutState) -> None:
        """Carry on from `wide`, which is left empty, with all of its state cut like the weights."""
        for part, old in zip(self._parts, wide._parts, strict=False):
            own = {id(each) for group in part.param_groups for each in group["params"]}
            for name, parameter in self._trained.items():
                # A cut may hand a kernel from one part to the other, and it then starts anew.
                if (state := old.state.pop(wide._trained[name], None)) and id(parameter) in own:
                    select = partial(_narrowed_state, cut, name, parameter)
                    part.state[parameter] = map_tensors(select, state)

    def state(self) -> dict[str, torch.Tensor]:
        return {
            f"{number}.{index}.{key}{'' if torch.is_tensor(value) else _NUMBER}": torch.as_tensor(
                value, dtype=torch.float64 if isinstance(value, float) else None
            )
            for number, part in enumerate(self._parts)
            for index, entry in part.state_dict()["state"].items()
            for key, value in entry.items()
            if isinstance(value, torch.Tensor | int | float)
        }

    def load_state(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for number, part in enumerate(self._parts):
            parameters = [parameter for group in part.param_groups for parameter in group["params"]]
            state: dict[int, dict[str, Any]] = {}
            for name, tensor in tensors.items():
                owner, index, key = name.split(".")
                if int(owner) == number:
                    value = (
                        tensor.item()
                        if key.endswith(_NUMBER)
                        else _laid_out(tensor, parameters[int(index)])
                    )
                    state.setdefault(int(index), {})[key.removesuffix(_NUMBER)] = value
            part.load_state_dict(part.state_dict() | {"state": state})

    def _groups(self) -> list[dict[str, Any]]:
        """Loading a state replaces them."""
        return [group for part in self._parts for group in part.param_groups]

    def _own_parts(self) -> list[torch.optim.Optimizer]:
        settings, vectors = self._settings, list[nn.Parameter]()
        for parameter in self._trained.values():
            is_dense_kernel = parameter.ndim > 2 and min(parameter.shape[:2]) > 1
            is_small = is_dense_kernel and min(parameter.flatten(1).shape) <= _MOST_SMALL_RANK
            if is_dense_kernel if settings.optimizer == "muon" else is_small and self._kernel_lr:
                self._kernels.append(parameter)
            else:
                (self._matrices if parameter.ndim > 1 else vectors).append(parameter)
        decay = settings.weight_decay if self._decay_unused else 0.0
        groups: Any = [{"params": self._matrices, "weight_decay": decay}, {"params": vectors}]
        if settings.optimizer == "adamw":
            adamw = torch.optim.AdamW(groups, settings.lr, weight_decay=0.0, fused=True)
            return [adamw, Muon(self._kernels, self._kernel_lr, True)] if self._kernels else [adamw]
        sgd = torch.optim.SGD(
            groups, settings.lr, settings.momentum, nesterov=settings.momentum > 0, fused=True
        )
        # Fused SGD wants all or none, and a layer that is skipped at random starts late.
        for parameter in (*self._matrices, *vectors) if settings.momentum else ():
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return [sgd, Muon(self._kernels, settings.muon_lr)] if self._kernels else [sgd]

    def _decay(self, weights: list[Any], rate: float, through_gradients: bool = False) -> None:
        weights = [weight for weight in weights if weight.grad is not None]
        if not weights:
            return
        gradients = [weight.grad for weight in weights]
        targets = gradients if through_gradients else weights
        if self._decay_unused:
            torch._foreach_add_(targets, weights, alpha=rate)
        elif weights[0].is_cpu:
            # One by one, each gradient is still in the cache for its second and third pass.
            for target, weight, gradient in zip(targets, weights, gradients, strict=True):
                target.addcmul_(weight, gradient.sign().abs_(), value=rate)
        else:
            used = torch._foreach_sign(gradients)
            torch._foreach_abs_(used)
            torch._foreach_addcmul_(targets, weights, used, rate)


def _narrowed_state(
    cut: CutState, name: str, parameter: torch.Tensor, state: torch.Tensor
) -> torch.Tensor:
    return _laid_out(cut(name, state), parameter) if state.ndim == parameter.ndim else state


def _laid_out(state: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """Fused kernels assume that a state has its parameter's memory layout."""
    is_alike = state.ndim and state.shape == parameter.shape
    return torch.empty_like(parameter, dtype=state.dtype).copy_(state) if is_alike else state
