"""Watch a call, to tell whether a graph, which runs Python only once, could stand in for it."""

import itertools
import pickle
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from supernet.tensors import map_tensors, tensors_in

_PLAIN = (int, float, str, type(None), np.generic)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_CONTAINERS = (dict, list, tuple, set, deque)
_COPIES = (torch.ops.aten.copy_, torch.ops.aten._to_copy)
# A data set may be within reach.
_MOST_ITEMS = 256
_LIBRARIES = tuple({sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")})

PythonState = dict[tuple[int, Any], tuple[Any, Any]]
"""By an owner's id and a member's name: the owner, and the member's value."""


class Operations(TorchDispatchMode):
    """What torch is asked to do within the block, which has `inputs` on `device`."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, inputs: Any) -> None:
        super().__init__()
        self.log: list[str] = []
        self.lasting: dict[int, torch.Tensor] = {}
        """By their address, the tensors that were there before: weights, statistics, momenta."""
        self.reads = False
        self.obstacle: str | None = None
        self._device, self._passing = device, set(map(_address, tensors_in(inputs)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        try:
            if op.namespace != "profiler":
                self._note(op, args, kwargs, result)
        except Exception:
            self.obstacle = f"{op} cannot be followed"
        return result

    def _note(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        given, made = tensors_in((args, kwargs)), tensors_in(result)
        if op is torch.ops.aten.lift_fresh.default:
            # `torch.tensor(number)` hides the number in its argument.
            self.log.append(repr(result.flatten()[:_MOST_ITEMS].tolist()))
        else:
            # cuDNN's recurrent layers pass a storage, which would print all of its values.
            args = [len(each) if isinstance(each, torch.UntypedStorage) else each for each in args]
            self.log.append(f"{op}{map_tensors(self._described, (args, kwargs))}")
        self._passing.update({_address(each) for each in made} - self.lasting.keys())
        self.reads = self.reads or _reads_a_value(op, given)
        self.obstacle = self.obstacle or self._obstacle_in(op, kwargs, given + made)

    def agrees_with(self, other: "Operations | None") -> bool:
        return bool(other and self.log == other.log and self.lasting.keys() == other.lasting.keys())

    def _described(self, tensor: torch.Tensor) -> Any:
        if (address := _address(tensor)) and address not in self._passing:
            if tensor.device != self._device:
                # A graph takes a scalar on the host for a constant.
                return tensor.flatten()[:1].tolist()
            self.lasting.setdefault(address, tensor.detach())
        return tensor.dtype, *(() if tensor.is_nested else tensor.shape)

    def _obstacle_in(self, op: Any, kwargs: Any, tensors: list[torch.Tensor]) -> str | None:
        if op.namespace == "c10d":
            return "it waits for the other ranks"
        if not all(map(_is_dense, tensors)):
            return "it uses a sparse or nested tensor"
        # Fused attention may hand back its seed on the CPU, and yet draws on the device.
        is_on_host = all(each.device != self._device for each in tensors)
        if torch.Tag.nondeterministic_seeded in op.tags and (is_on_host or kwargs.get("generator")):
            return "it draws from a generator that is not the device's own"
        # A kernel takes a scalar on the host for a constant, but a copy keeps its stale address.
        is_copy = op.overloadpacket in _COPIES and not is_on_host
        strays = (each for each in tensors if each.device != self._device and each.numel())
        if any(each.ndim or is_copy for each in strays):
            return "it uses a tensor that is not on the device"
        return None


def _reads_a_value(op: Any, tensors: list[torch.Tensor]) -> bool:
    """Whether the host must wait for the device, to learn a number or a shape."""
    if op is torch.ops.aten.index.Tensor:
        return any(each.dtype == torch.bool for each in tensors[1:])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))


def python_state(function: Any) -> PythonState:
    """The numbers, lengths and generators' states that `function` can reach."""
    state: PythonState = {}
    generators = {"random": random.getstate(), "numpy.random": pickle.dumps(np.random.get_state())}
    for name, value in generators.items():
        state[0, name] = None, value
    seen, pending = {id(function): function}, [function]
    while pending:
        owner = pending.pop()
        # A proxy may refuse to be looked into.
        with suppress(Exception):
            for name, member in _members(owner).items():
                if (value := _value_of(member)) is not None:
                    state[id(owner), name] = owner, value
                if not isinstance(member, _PLAIN) and id(member) not in seen:
                    seen[id(member)] = member
                    pending.append(member)
    return state


def changes(before: PythonState, after: PythonState) -> PythonState:
    return {key: now for key, now in after.items() if before.get(key, now)[1] != now[1]}


def of_modules(state: PythonState) -> PythonState:
    return {key: entry for key, entry in state.items() if isinstance(entry[0], nn.Module)}


def _value_of(member: Any) -> Any:
    if isinstance(member, (*_PLAIN, itertools.count)):
        return repr(member)
    if isinstance(member, _CONTAINERS):
        return len(member)
    if isinstance(member, np.ndarray):
        return member.flat[:_MOST_ITEMS].tobytes()
    if isinstance(member, random.SystemRandom):
        return object()
    return pickle.dumps(member) if isinstance(member, _GENERATORS) else None


def _members(owner: Any) -> Mapping[Any, Any]:
    """A library's objects are entered, but not its classes and globals, which lead everywhere."""
    if isinstance(owner, dict):
        return dict(list(owner.items())[:_MOST_ITEMS])
    if isinstance(owner, list | tuple):
        return dict(enumerate(owner[:_MOST_ITEMS]))
    if isinstance(owner, MethodType):
        return {"self": owner.__self__, "function": owner.__func__}
    if isinstance(owner, partial):
        return {"function": owner.func, "args": owner.args, **owner.keywords}
    if isinstance(owner, FunctionType):
        cells = zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True)
        members = {name: cell.cell_contents for name, cell in cells if cell != CellType()}
        names = owner.__code__.co_names if _is_users(owner.__module__) else ()
        used = {name: owner.__globals__[name] for name in names if name in owner.__globals__}
        return members | used | vars(owner) | {"defaults": owner.__defaults__}
    if isinstance(owner, type):
        return {**vars(owner), "bases": owner.__bases__} if _is_users(owner.__module__) else {}
    # A loader's threads fill its queues meanwhile.
    is_apart = isinstance(owner, torch.Tensor | ModuleType | DataLoader)
    if is_apart or type(owner).__module__ == "logging":
        return {}
    return {**getattr(owner, "__dict__", {}), "class": type(owner)}


@cache
def _is_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package in ("cafenet", "supernet") or package in sys.stdlib_module_names:
        return False
    return not (getattr(sys.modules.get(package), "__file__", None) or "").startswith(_LIBRARIES)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if _is_dense(tensor) else 0
