"""Train without dropout for a while, in a model that otherwise stays in train mode."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

# As torch, torchvision, timm and Hugging Face name them. Eval mode would also end checkpointing.
_RATES = re.compile(r"dropout|drop_prob|drop_path|layerdrop")
_LAYERS = re.compile(r"Dropout|StochasticDepth")


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Also without stochastic depth, and where a module passes its own rate to a function."""
    with ExitStack() as undo:
        for module in model.modules():
            for name, value in vars(module).items():
                if isinstance(value, float) and _is_rate(module, name):
                    undo.callback(setattr, module, name, value)
                    setattr(module, name, 0.0)
        yield


def _is_rate(module: nn.Module, name: str) -> bool:
    if name == "p":
        return any(_LAYERS.search(kind.__name__) for kind in type(module).__mro__)
    return bool(_RATES.search(name)) and "keep" not in name
