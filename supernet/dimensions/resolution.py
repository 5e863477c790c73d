"""Resolution: the height of the images that the model gets. Their width follows in proportion."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from torch import nn

from supernet.dimensions import Widths
from supernet.routes import set_route
from supernet.tensors import Inputs
from supernet.tracing.resolutions import Resizing
from supernet.variables import Variable


class Resolution:
    """One variable, or none. A supernet resizes its inputs itself; an extracted model does not."""

    def __init__(
        self, model: nn.Module, resizings: Mapping[int, Resizing], variables: Sequence[Variable]
    ) -> None:
        self._model, self.resizings, self.variables = model, resizings, list(variables)
        for variable in variables:
            set_route(model, resizings.get(variable.max_width))

    def applied(
        self, widths: Widths, pattern: int = 0, keep_statistics: bool = False
    ) -> AbstractContextManager[None]:
        return self.fed(self._model, widths)

    def extracted(self, model: nn.Module, widths: Widths, pattern: int) -> nn.Module:
        set_route(model, None)
        return model

    @contextmanager
    def fed(self, model: nn.Module, widths: Widths) -> Iterator[None]:
        """Within the block, `model` takes the original's inputs and gives outputs of its shapes."""
        with ExitStack() as undo:
            # In place of a narrowed supernet's own resizing, or the images would shrink twice.
            if resizing := self._resizing(widths):
                undo.callback(set_route, model, set_route(model, resizing))
            yield

    def inputs(self, inputs: Inputs, widths: Widths) -> Inputs:
        """As the extracted model wants them."""
        resizing = self._resizing(widths)
        return resizing.inputs(inputs) if resizing else inputs

    def _resizing(self, widths: Widths) -> Resizing | None:
        heights = (widths.get(each.name, each.whole) for each in self.variables)
        return self.resizings.get(next(heights, 0))
