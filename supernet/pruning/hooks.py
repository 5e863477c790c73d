"""Step into a forward pass: at the calls that read a group's channels, and at those that choose."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from supernet.devices import plain_recurrence
from supernet.layout import Layout, Reader, Site
from supernet.recording import target_of
from supernet.tensors import Inputs, map_tensors, tensors_in

_ROWS_PER_UNKNOWN = 16
_LEAST_ROWS = 4096


class Enough(BaseException):
    """Ends a forward pass early. No `except Exception` in the model can swallow it."""


@dataclass(frozen=True)
class Reading:
    """One such call, before it is made."""

    key: tuple[Site, int]
    """The same for this call in every pass, at any widths."""
    reader: Reader
    function: Callable[..., Any]
    inputs: Inputs

    @cached_property
    def activation(self) -> torch.Tensor:
        return self.inputs.tensors()[self.reader.operand]

    @property
    def name(self) -> str:
        return str(self.key[0][1])

    def arg(self, position: int, name: str, default: Any) -> Any:
        args = self.inputs.args
        return args[position] if position < len(args) else self.inputs.kwargs.get(name, default)

    def result(self, activation: torch.Tensor | None = None) -> Any:
        """Make the call; if one is given, with another activation."""
        own, inputs = self.activation, self.inputs
        if activation is not None:
            inputs = inputs.map(lambda tensor: activation if tensor is own else tensor)
        return inputs.feed(self.function)


Watch = Callable[[Reading], Any]


@contextmanager
def watching(
    model: nn.Module, layout: Layout, watch: Watch, unstopped: bool = False
) -> Iterator[None]:
    """Within the block, what `watch` returns takes the place of each reader's result.

    If `unstopped`, gradients also pass through `no_grad` and `detach`, as of a frozen backbone,
    and go straight through what a checkpoint would run again in the backward pass.
    """
    with watchers(model, layout, unstopped) as watcher, watcher(watch):
        yield


@contextmanager
def watchers(
    model: nn.Module, layout: Layout, unstopped: bool = False
) -> Iterator[Callable[[Watch], TorchFunctionMode]]:
    """Makes a `watching` for each of many passes. They share the hooks, which take long to set."""
    running = [""]

    def leave(*_: Any) -> None:
        running.pop()

    def watcher(watch: Watch) -> TorchFunctionMode:
        del running[1:]
        return _Watcher(layout, watch, unstopped, running)

    with ExitStack() as hooks, plain_recurrence(model.modules()):
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                enter = module.register_forward_pre_hook(lambda *_, name=name: running.append(name))
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(leave))
        yield watcher


class _Watcher(TorchFunctionMode):
    def __init__(self, layout: Layout, watch: Watch, unstopped: bool, running: list[str]) -> None:
        super().__init__()
        self._layout, self._watch, self._unstopped = layout, watch, unstopped
        self._counts: Counter[Site] = Counter()
        self._with_graph = WeakIdKeyDictionary()
        self._running = running

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        inputs, site = Inputs(args, kwargs or {}), (self._running[-1], target_of(func))
        if not self._unstopped:
            return self._call(func, inputs, site)
        inputs = inputs.map(lambda tensor: self._with_graph.get(tensor, tensor))
        if site[1] in ("numpy", "array"):
            inputs = inputs.map(torch.Tensor.detach)
        with torch.enable_grad():
            is_stop = site[1] in ("detach", "data") and len(args) == 1
            result = inputs.args[0] if is_stop else self._call(func, inputs, site)
        is_plain = torch.is_grad_enabled() or not tensors_in(result)
        return result if is_plain else map_tensors(self._alias, result)

    def _alias(self, tensor: torch.Tensor) -> torch.Tensor:
        """An autograd Function would replace the graph of what it returns by its own."""
        alias = tensor.detach()
        self._with_graph[alias] = tensor
        return alias

    def _call(self, func: Any, inputs: Inputs, site: Site) -> Any:
        if readers := self._layout.readers.get(site):
            count = self._counts[site]
            self._counts[site] += 1
            # A loop may run longer than it did on the traced example.
            if reader := readers[count % len(readers)]:
                reading = Reading((site, count), reader, func, inputs)
                if reading.activation.shape[reader.dim] == len(self._layout.axes[reader.axis]):
                    return self._watch(reading)
        return inputs.feed(func)


def rows_for(unknowns: int) -> int:
    return max(_ROWS_PER_UNKNOWN * unknowns, _LEAST_ROWS)


def sampled_rows(
    counted: torch.Tensor, wanted: int, batches: int, generator: torch.Generator
) -> tuple[torch.Tensor, ...]:
    """An index of one batch's share of `wanted` positions, drawn from those that are `counted`."""
    positions = counted.nonzero()
    share = -(-wanted // batches)
    return positions[torch.randperm(len(positions), generator=generator)[:share]].unbind(dim=1)


class Decisions:
    """Lets a narrow model choose as a wide one did: the same proposals, experts or tokens.

    Behind a choice, the rows of two models are comparable only if both have chosen alike.
    `weights` are those of the layers whose outputs choose.
    """

    def __init__(self, weights: Collection[str]) -> None:
        self._weights = weights
        self._results: dict[str, deque[torch.Tensor]] = defaultdict(deque)

    def noted(self, model: nn.Module) -> AbstractContextManager[Any]:
        return _AfterLayers(model, self._weights, self._note) if self._weights else nullcontext()

    def imposed(self, model: nn.Module) -> AbstractContextManager[Any]:
        return _AfterLayers(model, self._weights, self._impose) if self._weights else nullcontext()

    def _note(self, name: str, result: torch.Tensor) -> torch.Tensor:
        self._results[name].append(result.clone())
        return result

    def _impose(self, name: str, result: torch.Tensor) -> torch.Tensor:
        noted = self._results[name].popleft() if self._results[name] else result
        return noted if noted.shape == result.shape else result


class _AfterLayers(TorchFunctionMode):
    def __init__(
        self,
        model: nn.Module,
        weights: Collection[str],
        change: Callable[[str, torch.Tensor], torch.Tensor],
    ) -> None:
        super().__init__()
        parameters = model.named_parameters(remove_duplicate=False)
        self._names = {id(each): name for name, each in parameters if name in weights}
        self._change = change

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = tensors_in([args, kwargs])
        names = [self._names[id(each)] for each in operands if id(each) in self._names]
        # A call on the weight alone only transposes it, or asks for its shape.
        is_layer = names and len(operands) > 1 and torch.is_tensor(result)
        return self._change(names[0], result) if is_layer else result
