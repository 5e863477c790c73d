"""Go through a model a block at a time: a pass starts behind the blocks that are done.

It is still the model's own `forward` that runs, so masks, positions and all that lies between the
blocks need no code here. A block that is done only hands back what it gave before.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from supernet.devices import free_bytes
from supernet.routes import routed
from supernet.tensors import device_of, is_within
from supernet.tracing.blocks import Link

# Of the free memory, for the outputs that are kept. Beyond it, blocks run again.
_ROOM = 1 / 8


class Sweep:
    def __init__(self, model: nn.Module, links: Sequence[Link]) -> None:
        self._model, self._links = model, links
        self._feeders = {link.feeds: link.name for link in links}
        self._room = _ROOM * free_bytes(device_of(model))
        self._outputs: dict[tuple[str, int, int], torch.Tensor | None] = {}
        """By block, batch and call. None where only a block that is done would read it."""

    def without(self, names: Collection[str]) -> list[Link]:
        """The blocks that hold none of these modules or weights."""
        return [
            link for link in self._links if not any(is_within(name, link.name) for name in names)
        ]

    @contextmanager
    def resumed(self, batch: int, done: Sequence[Link]) -> Iterator[None]:
        """For one pass. What is `done` gives the same in all later passes, and stays `done`."""
        calls = Counter[str]()
        with ExitStack() as routes:
            for link in done:
                route = partial(self._output, link, batch, calls)
                routes.enter_context(routed(self._model.get_submodule(link.name), route))
            yield

    def _output(
        self, link: Link, batch: int, calls: Counter[str], forward: Any, /, *args: Any, **named: Any
    ) -> Any:
        calls[link.name] += 1
        call = batch, calls[link.name]
        if (link.name, *call) in self._outputs:
            kept, given = self._outputs[link.name, *call], link.bypass.input_among(args, named)
            return link.bypass.results(given if kept is None else kept.clone(), args, named)
        result = forward(*args, **named)
        output = result if torch.is_tensor(result) else result[0]
        feeder = (self._feeders.get(link.name, ""), *call)
        if (before := self._outputs.get(feeder)) is not None:
            self._outputs[feeder], self._room = None, self._room + before.nbytes
        if before is not None or output.nbytes <= self._room:
            # To those who watch the pass, this would be a use of the output.
            with torch._C.DisableTorchFunction():
                self._outputs[link.name, *call] = output.clone()
            self._room -= output.nbytes
        return result
