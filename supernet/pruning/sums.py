"""Follow a layer's result into the residual sums that it joins.

A layer that writes to a residual stream can also make up for what earlier cuts did to that stream.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from supernet.recording import target_of
from supernet.tensors import Inputs, tensors_in

_SUMS = ("add", "iadd", "radd")
# Each moves, scales or shifts single values, unless it is told that it trains.
_BY_VALUE = frozenset(
    "view reshape permute transpose contiguous to float type_as dropout dropout2d "
    "mul imul rmul batch_norm".split()
)
# Of the mean squared gain. A channel that barely reaches the stream gets no huge weights.
_LEAST_GAIN = 1e-3


class Stream(NamedTuple):
    """Behind the last of those sums, and laid out as the layer's result is."""

    values: torch.Tensor
    """Times the gains."""
    gains: torch.Tensor
    """By how much the stream changes with the result, as behind a layer scale or a batch norm."""

    def change_towards(self, values: torch.Tensor) -> torch.Tensor:
        """Of the layer's result, by which this stream gets the `values` of another."""
        squares = self.gains.square()
        return (values - self.values) / (squares + _LEAST_GAIN * squares.mean()).clamp(min=1e-30)


class Sums(TorchFunctionMode):
    """Each call on the way is made again on a copy, whose gradient then knows the way back."""

    def __init__(self) -> None:
        super().__init__()
        self.followed: torch.Tensor | None = None

    def follow(self, result: torch.Tensor, arrived: Callable[[Stream], None]) -> None:
        """`arrived` is called only if there is a sum."""
        self._finish()
        self.followed, self._arrived, self._is_summed = result, arrived, False
        self._start = self._copy = result.detach().clone().requires_grad_()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        inputs, own = Inputs(args, kwargs or {}), self.followed
        if own is None or not any(each is own for each in inputs.tensors()):
            return inputs.feed(func)
        name, others = target_of(func), [each for each in inputs.tensors() if each is not own]
        is_sum = name in _SUMS and any(each.shape == own.shape for each in others)
        are_vectors = all(each.squeeze().ndim <= 1 for each in others)
        is_by_value = name in (*_SUMS, *_BY_VALUE) and are_vectors
        if not (is_sum or is_by_value) or inputs.kwargs.get("training"):
            if tensors_in(result := inputs.feed(func)) and self.followed is own:
                self._finish()
            return result
        with torch.enable_grad():
            copies = inputs.map(lambda each: (self._copy if each is own else each.detach()).clone())
            self._copy = copies.feed(func)
        self.followed, self._is_summed = inputs.feed(func), self._is_summed or is_sum
        return self.followed

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._finish()

    def _finish(self) -> None:
        was_following, self.followed = self.followed is not None, None
        if was_following and self._is_summed and self._copy.requires_grad:
            values, gains = (
                torch.autograd.grad(self._copy, self._start, each, retain_graph=True)[0]
                for each in (self._copy.detach(), torch.ones_like(self._copy))
            )
            self._arrived(Stream(values.float(), gains.float()))
