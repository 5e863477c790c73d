"""Resolution: the height of the images that the model gets. Their width follows in proportion."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import nn

from supernet.dimensions import Widths
from supernet.groups import Variable
from supernet.routes import routed, set_route
from supernet.tensors import Inputs
from supernet.tracing.resolutions import Resizing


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

    def fed(self, model: nn.Module, widths: Widths) -> AbstractContextManager[None]:
        """Within the block, `model` takes the original's inputs and gives outputs of its shapes."""
        resizing = self._resizing(widths)
        return routed(model, resizing) if resizing else nullcontext()

    def inputs(self, inputs: Inputs, widths: Widths) -> Inputs:
        """As the extracted model wants them."""
        resizing = self._resizing(widths)
        return resizing.inputs(inputs) if resizing else inputs

    def _resizing(self, widths: Widths) -> Resizing | None:
        heights = (widths.get(each.name, each.whole) for each in self.variables)
        return self.resizings.get(next(heights, 0))
