"""Step into a forward pass at the calls that read a group's channels."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from supernet.devices import plain_recurrence
from supernet.layout import Layout, Reader, Site
from supernet.recording import target_of
from supernet.tensors import Inputs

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

    @property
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
        own = self.activation
        swapped = own if activation is None else activation
        return self.inputs.map(lambda tensor: swapped if tensor is own else tensor).feed(
            self.function
        )


@contextmanager
def watching(
    model: nn.Module, layout: Layout, watch: Callable[[Reading], Any], unstopped: bool = False
) -> Iterator[None]:
    """Within the block, what `watch` returns takes the place of each reader's result.

    If `unstopped`, gradients also pass through `no_grad` and `detach`, as of a frozen backbone.
    """
    watcher = _Watcher(layout, watch, unstopped)

    def leave(*_: Any) -> None:
        watcher.modules.pop()

    with ExitStack() as hooks, plain_recurrence(model.modules()), watcher:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                enter = module.register_forward_pre_hook(
                    lambda *_, name=name: watcher.modules.append(name)
                )
                hooks.enter_context(enter)
                hooks.enter_context(module.register_forward_hook(leave))
        yield


class _Watcher(TorchFunctionMode):
    def __init__(self, layout: Layout, watch: Callable[[Reading], Any], unstopped: bool) -> None:
        super().__init__()
        self._layout, self._watch, self._unstopped = layout, watch, unstopped
        self._counts: Counter[Site] = Counter()
        self.modules = [""]

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        inputs, site = Inputs(args, kwargs or {}), (self.modules[-1], target_of(func))
        if not self._unstopped:
            return self._call(func, inputs, site)
        with torch.enable_grad():
            return args[0] if site[1] == "detach" else self._call(func, inputs, site)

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


def sampled_rows(
    counted: torch.Tensor, wanted: int, batches: int, generator: torch.Generator
) -> tuple[torch.Tensor, ...]:
    """An index of one batch's share of `wanted` positions, drawn from those that are `counted`."""
    positions = counted.nonzero()
    share = -(-max(wanted, _LEAST_ROWS) // batches)
    return positions[torch.randperm(len(positions), generator=generator)[:share]].unbind(dim=1)
