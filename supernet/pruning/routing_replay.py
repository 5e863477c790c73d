"""Let a narrow model choose as a wide one did: the same proposals, experts or tokens.

Behind a choice, the rows of two models are comparable only if both have chosen alike.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from supernet.tensors import tensors_in


class Decisions:
    """The results, on one batch, of the layers with these `weights`, whose outputs choose."""

    def __init__(self, weights: Collection[str]) -> None:
        self._weights = weights
        self._results: dict[str, deque[torch.Tensor]] = defaultdict(deque)

    def noted(self, model: nn.Module) -> TorchFunctionMode:
        return _AfterLayers(model, self._weights, self._note)

    def imposed(self, model: nn.Module) -> TorchFunctionMode:
        return _AfterLayers(model, self._weights, self._impose)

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
        operands = tensors_in([args, kwargs]) if self._names else []
        names = [self._names[id(each)] for each in operands if id(each) in self._names]
        # A call on the weight alone only transposes it, or asks for its shape.
        is_layer = names and len(operands) > 1 and torch.is_tensor(result)
        return self._change(names[0], result) if is_layer else result
