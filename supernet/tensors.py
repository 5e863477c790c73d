"""The tensors in a model, in its inputs and in its outputs, however they are nested."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from functools import cache
from types import MemberDescriptorType, ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

from supernet.closures import ModelCopier
from supernet.devices import has_float64, pack_recurrence, takes_strides
from supernet.widened import Widened

_SCALARS = (int, float, str, type(None))
# Pinned memory is never handed back, so a whole data set must not pass through it.
_MOST_PINNED_BYTES = 1 << 28

HALVES = {torch.float16, torch.bfloat16}

Model = TypeVar("Model", bound=nn.Module)
Change = Callable[[torch.Tensor], Any]


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    listed: bool | None = None
    """Whether lists hold the examples, as a detector's do. By default, lists of images do."""
    through: Callable[..., Any] | None = None
    """A function that takes the model before these arguments and calls it, as a loss does."""

    @classmethod
    def of(cls, inputs: Any) -> "Inputs":
        """A tuple or list is several arguments, and a mapping is keyword arguments."""
        if isinstance(inputs, Inputs):
            return inputs
        if isinstance(inputs, Mapping):
            return cls((), dict(inputs))
        return cls(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})

    def map(self, change: Change) -> "Inputs":
        return map_tensors(change, self)

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(self)

    def first_list(self) -> list[torch.Tensor]:
        """The first argument, if that is a list of tensors."""
        first = next(iter([*self.args, *self.kwargs.values()]), None)
        is_list = type(first) in (list, tuple) and all(map(torch.is_tensor, first or ()))
        return list(first or ()) if is_list else []

    def is_listed(self) -> bool:
        kinds = {(each.ndim, *each.shape[:1]) for each in self.first_list()}
        return kinds in ({(3, 1)}, {(3, 3)}) if self.listed is None else self.listed

    def batch_size(self) -> int:
        if self.is_listed():
            return len(self.first_list())
        return next((len(tensor) for tensor in self.tensors() if tensor.ndim), 0)

    def with_batch_size(self, count: int) -> "Inputs":
        """The first `count` examples, repeated if there are fewer."""
        size = self.batch_size()
        rows = torch.arange(count) % size
        if not self.is_listed():
            taken = self.map(lambda each: each[rows] if each.shape[:1] == (size,) else each)
            return replace(taken, listed=False)

        def examples(argument: Any) -> Any:
            is_batch = type(argument) in (list, tuple) and len(argument) == size
            return type(argument)(argument[row] for row in rows) if is_batch else argument

        keywords = {name: examples(argument) for name, argument in self.kwargs.items()}
        return replace(self, args=tuple(map(examples, self.args)), kwargs=keywords, listed=True)

    def feed(self, model: Callable[..., Any]) -> Any:
        if self.through:
            return self.through(model, *self.args, **self.kwargs)
        return model(*self.args, **self.kwargs)


def tensors_in(tree: Any, _parents: tuple[int, ...] = ()) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, _SCALARS):
        return []
    children = () if id(tree) in _parents else _children(tree).values()
    return [tensor for child in children for tensor in tensors_in(child, (*_parents, id(tree)))]


def map_tensors(change: Change, tree: Any, _parents: tuple[int, ...] = ()) -> Any:
    """A copy of `tree` around the changed tensors. Containers keep their types."""
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if isinstance(tree, _SCALARS):
        return tree
    if not isinstance(tree, Mapping | tuple | list) and not tensors_in(tree, _parents):
        return tree
    parents = (*_parents, id(tree))
    items = {key: map_tensors(change, child, parents) for key, child in _children(tree).items()}
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)(items.values())
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return items
    mapped = copy.copy(tree)
    for key, item in items.items():
        if isinstance(mapped, MutableMapping | list):
            mapped[key] = item
        else:
            object.__setattr__(mapped, key, item)  # Also where a dataclass is frozen.
    return mapped


def _children(tree: Any) -> Mapping[Any, Any]:
    if isinstance(tree, Mapping):
        return tree
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if callable(tree) or isinstance(tree, ModuleType):
        return {}
    kind: type = type(tree)
    slots = {name: getattr(tree, name) for name in _slots(kind) if hasattr(tree, name)}
    return {**getattr(tree, "__dict__", {}), **slots}


@cache
def _slots(kind: type) -> list[str]:
    classes = [vars(each) for each in kind.__mro__ if "__slots__" in vars(each)]
    members = [member for each in classes for member in each.items()]
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, under every name that they have."""
    return dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )


def is_within(name: str, module: str) -> bool:
    """Whether `name` is that module's or lies in it. The model itself is called ""."""
    return not module or f"{name}.".startswith(f"{module}.")


def copied(model: Model, replacements: dict[int, Any] | None = None) -> Model:
    """A deep copy whose hooks and wrapped methods use the copy. `replacements` are by `id`."""
    # Replaced weights may be shared, or not yet fit their layer. Copying fills the table.
    is_exact = not replacements
    twin = ModelCopier(model, {} if replacements is None else replacements).copy()
    if is_exact:
        pack_recurrence(twin)
    return twin


def throwaway(model: nn.Module) -> nn.Module:
    """A copy that shares the parameters. A forward pass may change buffers and fill caches."""
    return copied(model, {id(parameter): parameter for parameter in model.parameters()})


def aliased(model: Model, change: Change = lambda matrix: matrix) -> Model:
    """A copy whose matrices use the model's memory, or are what `change` makes of that.

    They may be moved, but not written to.
    """
    matrices = {
        id(each): nn.Parameter(change(each.detach()), each.requires_grad)
        for each in model.parameters()
        if type(each) in (nn.Parameter, Widened) and each.ndim == 2
    }
    return copied(model, matrices)


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Data, in a precision and a layout that the device can take."""
    if tensor.dtype == torch.float64 and not has_float64(device):
        tensor = tensor.float()
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    if is_dense and not takes_strides(device):
        tensor = tensor.contiguous()
    if is_dense and device.type == "cuda" and _is_worth_pinning(tensor):
        # A copy from pageable memory may wait for all the kernels before it.
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    # MPS may read a source that was freed since.
    return tensor.to(device, non_blocking=device.type == "cuda")


def _is_worth_pinning(tensor: torch.Tensor) -> bool:
    is_plain = tensor.is_cpu and type(tensor) is torch.Tensor
    return is_plain and tensor.nbytes <= _MOST_PINNED_BYTES and not tensor.is_pinned()
