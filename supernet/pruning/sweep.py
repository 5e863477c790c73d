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

from supernet.routes import routed
from supernet.tensors import is_within
from supernet.tracing.blocks import Link

# For the outputs that are kept, or a quarter of the weights if that is more. Beyond it, blocks run.
_ROOM_BYTES = 1 << 28


class Sweep:
    def __init__(self, model: nn.Module, links: Sequence[Link]) -> None:
        self._model, self._links = model, links
        self._feeders = {link.feeds: link.name for link in links}
        self._room = max(_ROOM_BYTES, sum(each.nbytes for each in model.parameters()) // 4)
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
            self._outputs[link.name, *call], self._room = output.clone(), self._room - output.nbytes
        return result
