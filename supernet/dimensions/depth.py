"""Depth: which residual blocks stay. Each block is a variable of 1 or 0."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import nn

from supernet.dimensions import Widths
from supernet.routes import routed, set_route
from supernet.tracing.stacks import Block, remove_all
from supernet.variables import Variable


class Depth:
    """In a supernet, a dropped block is only bypassed, so that all else keeps its name."""

    def __init__(
        self, model: nn.Module, blocks: Sequence[Block], variables: Sequence[Variable]
    ) -> None:
        self._model, self.blocks, self.variables = model, list(blocks), list(variables)
        for block in self.dropped({each.name: each.max_width for each in variables}):
            set_route(model.get_submodule(block.name), block.bypass)

    @contextmanager
    def applied(self, widths: Widths, pattern: int, keep_statistics: bool) -> Iterator[None]:
        with ExitStack() as routes:
            for block in self.dropped(widths):
                routes.enter_context(routed(self._model.get_submodule(block.name), block.bypass))
            yield

    def extracted(self, model: nn.Module, widths: Widths, pattern: int) -> nn.Module:
        keys = defaultdict(list)
        for block in self.dropped(widths):
            keys[block.stack].append(block.key)
        remove_all(model, list(keys.items()))
        return model

    def dropped(self, widths: Widths) -> list[Block]:
        pairs = zip(self.blocks, self.variables, strict=True)
        return [block for block, variable in pairs if not widths[variable.name]]
