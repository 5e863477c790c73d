"""Train without dropout for a while, in a model that otherwise stays in train mode."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """By the rate and not by the mode, since attention reads its dropout layer's rate itself."""
    with ExitStack() as undo:
        for layer in model.modules():
            if isinstance(layer, nn.Dropout):
                undo.callback(setattr, layer, "p", layer.p)
                layer.p = 0.0
        yield
