"""Record the torch calls of one real forward pass, with shapes in place of tensors."""

import random
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from supernet.devices import forked_generators, seed_generators
from supernet.tensors import Inputs, map_tensors, named_tensors, tensors_in

Ids = NDArray[np.int64]

_SELECTIONS = frozenset(
    "nonzero argwhere masked_select unique unique_consecutive bincount torchvision::nms".split()
)
_READS_VALUES = frozenset("bool int float index item tolist numpy array equal contains".split())


@dataclass(eq=False)
class Value:
    """A tensor of the forward pass. Rules fill in a channel id for each position they follow."""

    shape: tuple[int, ...]
    from_input: bool = False
    name: str | None = None
    """Set for parameters and buffers."""
    channels: dict[int, Ids] = field(default_factory=dict)
    origin: str = "a tensor of fixed size"
    """What to blame where another tensor must match a dimension that is not followed."""
    is_mask: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor, from_input: bool = False, **facts: Any) -> "Value":
        is_mask = tensor.dtype in (torch.bool, torch.uint8)
        return cls(tuple(tensor.shape), from_input, is_mask=is_mask, **facts)

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class Call:
    target: Any
    """The name of one of torch's own functions; else the function or the module class."""
    module: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]

    @property
    def name(self) -> Any:
        """The target; but of a library's operator its name, which needs no import."""
        return getattr(self.target, "_qualified_op_name", self.target)

    @property
    def is_selection(self) -> bool:
        """Whether the values of its inputs decide its result's shape, as a threshold's do."""
        if self.target == "getitem":
            return any(value.is_mask for value in self.inputs[1:])
        if self.target == "where":
            return len(self.args) + len(self.kwargs) == 1
        return self.name in _SELECTIONS

    def __str__(self) -> str:
        name = getattr(self.target, "__name__", self.target)
        return f"`{name}` in {self.module or 'the top-level forward'}"


@dataclass(frozen=True)
class Visit:
    """One pass through a child of a Sequential or ModuleList."""

    module: str
    arguments: dict[int | str, Value]
    """Those that are tensors, by position or keyword."""
    result: Any
    calls: range


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)
    visits: list[Visit] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    error: Exception | None = None
    memoised: list[Value] = field(default_factory=list)
    """What the model computed from its weights, and keeps for its later passes."""
    checks: list[tuple["TracedSize", "TracedSize"]] = field(default_factory=list)
    """An attribute, and a tensor's size that its module found equal to it."""
    reads_values: bool = False
    """Whether Python got the value of a tensor, on which the calls may then depend."""


def target_of(function: Any) -> Any:
    """One key for all spellings of an operation: torch.add, Tensor.add_, `+` and `+=`."""
    function = getattr(function, "_opoverload", function)
    function = getattr(function, "overloadpacket", function)
    home = getattr(function, "__module__", None) or "torch"
    if isinstance(function, type) or home.split(".")[0] != "torch" or home.startswith("torch._ops"):
        return function
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    return name.strip("_")


def record(
    model: nn.Module,
    inputs: Inputs,
    *,
    weights: dict[str, Value] | None = None,
    opaque: Collection[type] = (),
    watch: Callable[[Call, Any], None] | None = None,
) -> Trace:
    """Run a throwaway `model`. Its error, if any, ends the trace and is kept in it.

    Traces that are given the same `weights` share the Values of parameters and buffers, and
    their calls' sizes tell where they were read.
    A module of an `opaque` class is one call. `watch` sees each call and its real result.
    """
    recorder, is_first = _Recorder(watch, weights), weights is not None
    weights = {} if weights is None else weights
    for name, tensor in named_tensors(model).items():
        value = recorder.values.get(tensor) or Value.of(tensor, name=name)
        recorder.values[tensor] = weights.setdefault(name, value)
    inputs = inputs.map(torch.clone)
    for tensor in inputs.tensors():
        recorder.values[tensor] = Value.of(tensor, True, origin="the model's input")
    for name, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            recorder.follow(name, module, type(module) in opaque)
            parent = model.get_submodule(name.rpartition(".")[0])
            if is_first and name and isinstance(parent, nn.Sequential | nn.ModuleList):
                recorder.note_visits(name, module)
    try:
        with repeatable_randomness(), torch.no_grad(), _uncompiled(), recorder:
            result = inputs.feed(model)
        recorder.trace.outputs = [recorder.value(tensor) for tensor in tensors_in(result)]
        if inputs.through:
            # What a loss gets from the model must keep its shape, as its outputs do.
            recorder.trace.outputs = [*recorder.handed_out, *recorder.trace.outputs]
        if is_first:
            # The hooks stay on the model, and must add nothing to the trace in a second pass.
            trace, recorder.trace = recorder.trace, Trace()
            try:
                trace.memoised = _memoised(model, inputs, recorder.values)
            finally:
                recorder.trace = trace
    except Exception as error:
        recorder.trace.error = error
    return recorder.trace


def _memoised(model: nn.Module, inputs: Inputs, values: WeakIdKeyDictionary) -> list[Value]:
    """A pruning mask's product is kept too, but a second pass shows that it is made anew."""

    def held() -> list[torch.Tensor]:
        own = set(map(id, named_tensors(model).values()))
        tensors = tensors_in([vars(module) for module in model.modules()])
        return [each for each in tensors if id(each) not in own and each in values]

    if not (first := [each for each in held() if not values[each].from_input]):
        return []
    with repeatable_randomness(), torch.no_grad(), _uncompiled():
        inputs.feed(model)
    still = set(map(id, held()))
    return [values[each] for each in first if id(each) in still]


@contextmanager
def repeatable_randomness(seed: int = 0) -> Iterator[None]:
    """Seed torch's and Python's generators, and leave the caller's streams as they were."""
    state = random.getstate()
    with forked_generators():
        seed_generators(seed)
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)


def _uncompiled() -> AbstractContextManager[Any]:
    """Else `torch.compile` would trace the recorder too. Its import is slow, and rarely needed."""
    is_loaded = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()


def _asks_shape(function: Any) -> bool:
    return target_of(function) in ("shape", "size")


class _Recorder(TorchFunctionMode):
    def __init__(self, watch: Callable[[Call, Any], None] | None, tracing: object) -> None:
        super().__init__()
        self.trace = Trace()
        self.values = WeakIdKeyDictionary()
        self._watch, self._tracing = watch, tracing
        self._modules = [""]
        self._hidden = 0
        self.handed_out: list[Value] = []
        """The results of the modules that were called from outside."""

    def value(self, tensor: torch.Tensor) -> Value:
        if tensor not in self.values:
            self.values[tensor] = Value.of(tensor)
        return self.values[tensor]

    def follow(self, name: str, module: nn.Module, opaque: bool) -> None:
        def enter(module: nn.Module, args: Any) -> None:
            self._modules.append(name)
            self._hidden += opaque

        def leave(module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
            if opaque and self._hidden == 1:
                self._add(type(module), args, kwargs, tensors_in(result), list(module.parameters()))
            self._hidden -= opaque
            self._modules.pop()
            if len(self._modules) == 1:
                self.handed_out += map(self.value, tensors_in(result))

        for key, size in vars(module).items() if self._tracing is not None else ():
            if type(size) is int and size > 1:
                vars(module)[key] = TracedSize.of(size, key, name, self._tracing, self.trace)
        module.register_forward_pre_hook(enter)
        module.register_forward_hook(leave, with_kwargs=True)

    def note_visits(self, name: str, module: nn.Module) -> None:
        entered: list[tuple[dict[int | str, Value], int]] = []

        def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
            given = (dict(enumerate(args)) | kwargs).items()
            tensors = {key: self.value(each) for key, each in given if torch.is_tensor(each)}
            entered.append((tensors, len(self.trace.calls)))

        def leave(module: nn.Module, args: Any, result: Any) -> None:
            arguments, start = entered.pop()
            values = map_tensors(self.value, result)
            self.trace.visits.append(
                Visit(name, arguments, values, range(start, len(self.trace.calls)))
            )

        module.register_forward_pre_hook(enter, with_kwargs=True)
        module.register_forward_hook(leave)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self._hidden:
            outputs = [args[0]] if func is torch.Tensor.__setitem__ else tensors_in(result)
            if outputs:
                self._add(target_of(func), args, kwargs, outputs, [])
                if self._watch:
                    self._watch(self.trace.calls[-1], result)
            elif self._tracing is not None and isinstance(result, torch.Size) and _asks_shape(func):
                return torch.Size([self._size(args[0], dim) for dim in range(len(result))])
            elif self._tracing is not None and func is torch.Tensor.size:
                return self._size(args[0], (*args[1:], *kwargs.values())[0])
            elif target_of(func) in _READS_VALUES:
                self.trace.reads_values = True
        return result

    def _size(self, tensor: torch.Tensor, dim: int) -> int:
        source = (self.value(tensor), dim % tensor.ndim)
        return TracedSize.of(
            tensor.shape[dim], source, self._modules[-1], self._tracing, self.trace
        )

    def _add(
        self, target: Any, args: Any, kwargs: Any, results: list[torch.Tensor], own: list[Any]
    ) -> None:
        inputs = [self.value(tensor) for tensor in tensors_in([args, kwargs, own])]
        args, kwargs = map_tensors(self.value, args), map_tensors(self.value, kwargs)
        from_input = any(value.from_input for value in inputs)
        outputs = [Value.of(tensor, from_input) for tensor in results]
        for tensor, output in zip(results, outputs, strict=True):
            self.values[tensor] = output
        self.trace.calls.append(Call(target, self._modules[-1], args, kwargs, inputs, outputs))


class TracedSize(int):
    """Arithmetic gives plain integers. Only a size that is passed on as it is keeps its source."""

    source: Any
    """The name of an attribute of `module`, or a (Value, dimension) that `module` asked for."""
    module: str
    tracing: object
    """A cache, such as that of einops, may hand out the sizes of another model."""
    trace: Trace

    @classmethod
    def of(cls, size: int, source: Any, module: str, tracing: object, trace: Trace) -> "TracedSize":
        traced = cls(size)
        traced.source, traced.module, traced.tracing, traced.trace = source, module, tracing, trace
        return traced

    def __eq__(self, other: object) -> bool:
        is_equal = int(self) == (int(other) if isinstance(other, TracedSize) else other)
        if isinstance(other, TracedSize) and is_equal and self.trace is other.trace:
            first, second = sorted([self, other], key=lambda each: not each.is_attribute)
            if first.is_attribute and not second.is_attribute and first.module == second.module:
                self.trace.checks.append((first, second))
        return is_equal

    def __ne__(self, other: object) -> bool:
        return not self == other if isinstance(other, TracedSize) else int(self) != other

    __hash__ = int.__hash__

    @property
    def is_attribute(self) -> bool:
        return isinstance(self.source, str)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def serves(self, module: str, tracing: object) -> bool:
        """Whether a call in `module` can have got it first-hand: from itself, above or below."""
        outer, inner = sorted([self.module, module], key=len)
        return self.tracing is tracing and (not outer or f"{inner}.".startswith(f"{outer}."))
