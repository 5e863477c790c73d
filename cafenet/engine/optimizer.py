"""The update rule, with its schedule and its weight decay."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from cafenet.engine.muon import Muon
from cafenet.recipes.schema import TrainingSettings
from supernet.tensors import device_of, map_tensors, tensors_in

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
        self.parameters, self.is_own = list(self._trained.values()), factory is None
        self._parts = [factory(list(self.parameters))] if factory else self._own_parts()
        self._peaks = [group.get("lr") for group in self._groups()]
        # On the device, so that a graph follows the schedule.
        self._factor = torch.ones((), dtype=torch.float32, device=device_of(model))

    @contextmanager
    def training(self) -> Iterator[None]:
        """A schedule-free optimizer steps in train mode, and gives its weights in eval mode."""
        modal: list[Any] = [
            each for each in self._parts if hasattr(each, "train") and hasattr(each, "eval")
        ]
        for part in modal:
            part.train()
        yield
        for part in modal:
            part.eval()

    def set_rate(self, factor: float) -> None:
        """As a share of the peak."""
        self._factor.fill_(factor)
        if not self.is_own:
            self._scale_rates(factor)

    @torch.no_grad()
    def step(self, scaler: torch.amp.GradScaler | None = None) -> None:
        settings, factor = self._settings, self._factor
        if self.is_own:
            self._scale_rates(factor)
            for group in self._groups() if factor.is_cuda else ():
                # Fused AdamW computes the same either way, but complains unless this is the truth.
                group["capturable"] = torch.cuda.is_current_stream_capturing()
        for parameter in self._matrices:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        if scaler and not self._unscaled(scaler):
            return self.clear_gradients()
        if settings.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, settings.clip_norm)
        if settings.optimizer == "muon":
            self._decay(self._kernels, -settings.muon_lr * _MUON_DECAY * factor)
        if not self._decay_unused and settings.optimizer == "adamw":
            self._decay(self._matrices, -settings.lr * settings.weight_decay * factor)
        elif not self._decay_unused:
            self._decay(self._matrices, settings.weight_decay, through_gradients=True)
        for part in self._parts:
            part.step()
        self.clear_gradients()

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def take_over(self, wide: "Optimizer", cut: CutState) -> None:
        """Carry on from `wide`, which is left empty, with all of its state cut like the weights.

        A state that is not laid out like its weight, such as a factored one, starts anew.
        """
        for part, old in zip(self._parts, wide._parts, strict=False):
            own = {id(each) for group in part.param_groups for each in group["params"]}
            for name, parameter in self._trained.items():
                state, shape = old.state.pop(wide._trained[name], None), wide._trained[name].shape
                # A cut may hand a kernel from one part to the other.
                if state and id(parameter) in own and _can_be_cut(state, shape):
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
            is_real_kernel = parameter.ndim > 2 and not parameter.is_complex()
            is_dense_kernel = is_real_kernel and min(parameter.shape[:2]) > 1
            is_small = is_dense_kernel and min(parameter.flatten(1).shape) <= _MOST_SMALL_RANK
            if is_dense_kernel if settings.optimizer == "muon" else is_small and self._kernel_lr:
                self._kernels.append(parameter)
            else:
                (self._matrices if parameter.ndim > 1 else vectors).append(parameter)
        decay = settings.weight_decay if self._decay_unused else 0.0
        groups: Any = [{"params": self._matrices, "weight_decay": decay}, {"params": vectors}]
        fused = not any(each.is_complex() for each in self.parameters)
        if settings.optimizer == "adamw":
            adamw = torch.optim.AdamW(
                groups, settings.lr, weight_decay=0.0, fused=fused, foreach=False
            )
            return [adamw, Muon(self._kernels, self._kernel_lr, True)] if self._kernels else [adamw]
        sgd = torch.optim.SGD(
            groups, settings.lr, settings.momentum, nesterov=settings.momentum > 0, fused=fused
        )
        # Fused SGD wants all or none, and a layer that is skipped at random starts late.
        for parameter in (*self._matrices, *vectors) if settings.momentum else ():
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return [sgd, Muon(self._kernels, settings.muon_lr)] if self._kernels else [sgd]

    def _scale_rates(self, factor: torch.Tensor | float) -> None:
        for group, peak in zip(self._groups(), self._peaks, strict=True):
            if peak is not None:
                group["lr"] = peak * factor

    def _unscaled(self, scaler: torch.amp.GradScaler) -> bool:
        """False if a gradient has overflowed. The step is then lost, and the scale falls."""
        for part in self._parts:
            scaler.unscale_(part)
        before = scaler.get_scale()
        scaler.update()
        return scaler.get_scale() >= before

    def _decay(self, weights: list[Any], rate: Any, through_gradients: bool = False) -> None:
        weights = [weight for weight in weights if weight.grad is not None]
        if not weights:
            return
        gradients = [weight.grad for weight in weights]
        targets = gradients if through_gradients else weights
        if self._decay_unused:
            torch._foreach_add_(targets, torch._foreach_mul(weights, rate))
        elif weights[0].is_cpu:
            # One by one, each gradient is still in the cache for its later passes.
            for target, weight, gradient in zip(targets, weights, gradients, strict=True):
                target.addcmul_(weight, gradient.abs().sign_().mul_(rate))
        else:
            used = torch._foreach_sign(torch._foreach_abs(gradients))
            torch._foreach_mul_(used, rate)
            torch._foreach_addcmul_(targets, weights, used)


def _can_be_cut(state: Any, shape: torch.Size) -> bool:
    def is_alike(tensor: torch.Tensor) -> bool:
        sizes = zip(tensor.shape, shape, strict=False)
        return tensor.ndim in (0, len(shape)) and all(own in (1, whole) for own, whole in sizes)

    return all(map(is_alike, tensors_in(state)))


def _narrowed_state(
    cut: CutState, name: str, parameter: torch.Tensor, state: torch.Tensor
) -> torch.Tensor:
    return _laid_out(cut(name, state), parameter) if state.ndim == parameter.ndim else state


def _laid_out(state: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """Fused kernels assume that a state has its parameter's memory layout."""
    is_alike = state.ndim and state.shape == parameter.shape
    return torch.empty_like(parameter, dtype=state.dtype).copy_(state) if is_alike else state
