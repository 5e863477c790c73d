"""Weights that take 16 bits in memory, and compute in 32."""

from typing import Any

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten
# These only move values, so their results need no more digits.
_MOVES = (_aten.clone, _aten.index_select, _aten.index_fill_, _aten._unsafe_view)


class Widened(torch.Tensor):
    """Passes for an fp32 tensor. Each operation widens `stored` anew, and writes back rounded.

    A view stays narrow, so a graph that keeps a weight for its gradient keeps no copy of it.
    """

    stored: torch.Tensor
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, stored: torch.Tensor) -> "Widened":
        layout = stored.shape, stored.stride(), stored.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, *layout, dtype=torch.float32, device=stored.device
        )
        tensor.stored = stored
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, cls) and (func.is_view or func.overloadpacket in _MOVES):
            result = tree_map_only(torch.Tensor, cls, func(first.stored, *args[1:], **kwargs))
            return return_and_correct_aliasing(func, args, kwargs, result)
        if func.overloadpacket is _aten.embedding:
            return func(first.stored, *args[1:], **kwargs).float()
        wide, named = tree_map_only(cls, lambda each: each.stored.float(), (args, kwargs))
        result = func(*wide, **named)
        if isinstance(first, cls) and result is wide[0]:
            first.stored.copy_(result)
            return first
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        twin = Widened(self.stored.clone())
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(twin, self.requires_grad) if is_parameter else twin

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Widened({self.stored!r})"


def as_stored(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.stored if isinstance(tensor, Widened) else tensor
