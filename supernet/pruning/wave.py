"""Layers that are refitted from the same passes: one of the wide model, and one of the narrow."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from supernet.layout import Cut, Reader
from supernet.pruning.hooks import Enough, Reading, Watch, rows_for, sampled_rows
from supernet.pruning.importance import Counted
from supernet.pruning.regression import Ridge, as_matrix, as_weight, input_dim, input_rows, windows
from supernet.pruning.sums import Stream, Sums

# Of one layer's Gram matrix, unless its weight has more.
_MOST_LAYER_ENTRIES = 1 << 25

Pass = Callable[[Watch, Sums], None]
"""Runs a model on one batch, with both in place."""


@dataclass
class _Layer:
    """A weight of the narrow model, and the regression that will correct it."""

    weight: torch.Tensor
    ridge: Ridge
    function: str = ""
    bias: torch.Tensor | None = None


@dataclass
class _Target:
    """What one call gave in the wide model, in the channels that stay."""

    positions: torch.Size
    index: tuple[torch.Tensor, ...]
    outputs: torch.Tensor
    """At `index`, and without the bias."""
    result: torch.Tensor
    stream: torch.Tensor | None = None


class Wave:
    """The layer `steering` also brings the residual stream that it joins back to the wide model's.

    A pass ends at the first of the `later` readers.
    """

    def __init__(
        self,
        wide: nn.Module,
        narrow: nn.Module,
        cut: Cut,
        names: Collection[str],
        steering: str | None,
        later: Collection[Reader],
        batches: int,
    ) -> None:
        self._wide, self._cut, self._steering = wide, cut, steering
        self._layers = {
            name: _Layer(narrow.get_parameter(name), Ridge(name == steering)) for name in names
        }
        self._later, self._batches, self._sums = later, batches, Sums()
        self._generator = torch.Generator().manual_seed(0)

    def add(self, of_wide: Pass, of_narrow: Pass, counted: Counted) -> None:
        self._targets: dict[Any, _Target] = {}
        self._steered: list[tuple[Ridge, torch.Tensor, torch.Tensor]] = []
        of_wide(partial(self._remember, counted), self._sums)
        of_narrow(self._compare, self._sums)
        for ridge, rows, residuals in self._steered:
            ridge.add(rows, residuals)

    def solve(self) -> None:
        for layer in self._layers.values():
            if layer.function:
                change = layer.ridge.solve()
                if layer.bias is not None:
                    layer.bias += change[:, -1].flatten()
                    change = change[:, :-1]
                layer.weight += as_weight(layer.function, change, layer.weight.shape)

    def _remember(self, of_batch: Counted, reading: Reading) -> Any:
        name, counted = reading.reader.weight, of_batch.get(reading.key)
        if reading.reader in self._later and self._sums.followed is None:
            raise Enough
        result = reading.result()
        if name not in self._layers or counted is None:
            return result
        positions = reading.activation.movedim(reading.reader.dim, -1).shape[:-1]
        # The images may be smaller than those that were counted on.
        counted = counted if counted.shape == positions else counted.new_ones(positions)
        weight = self._wide.get_parameter(name)
        kernel, whole = weight.shape[2:], input_dim(reading, weight)
        matrix = as_matrix(reading, self._cut.select(name, weight, whole)).float()
        reached = windows(reading, counted[..., None], kernel).flatten(counted.ndim).any(dim=-1)
        inputs, most = matrix.shape[1], max(_MOST_LAYER_ENTRIES, weight.numel())
        # With fewer rows than inputs, the regression holds the rows and no Gram matrix.
        wanted = rows_for(inputs) if inputs**2 <= most else most // inputs
        index = sampled_rows(reached, wanted, self._batches, self._generator)
        with _without_autocast(matrix):
            outputs = input_rows(reading, kernel, index) @ matrix

        def kept(tensor: torch.Tensor) -> torch.Tensor:
            for dim, axis in self._cut.layout.tensors[name]:
                # A grouped convolution's outputs are all along its weight's first dimension.
                if dim != whole:
                    channels = torch.from_numpy(self._cut.positions[axis]).to(tensor.device)
                    tensor = tensor.index_select(reading.reader.dim, channels)
            return tensor

        target = _Target(positions, index, outputs, kept(result.clone()))
        self._targets[reading.key] = target
        if name == self._steering:
            self._sums.follow(result, lambda stream: setattr(target, "stream", kept(stream.values)))
        return result

    def _compare(self, reading: Reading) -> Any:
        name, dim = reading.reader.weight, reading.reader.dim
        if (reading.reader in self._later or not self._targets) and self._sums.followed is None:
            raise Enough
        target = self._targets.pop(reading.key, None)
        positions = reading.activation.movedim(dim, -1).shape[:-1]
        if not (name and target and target.positions == positions):
            return reading.result()
        layer = self._layers[name]
        rows = input_rows(reading, layer.weight.shape[2:], target.index)
        layer.function, layer.bias = reading.name, _bias(reading)
        with _without_autocast(rows):
            residuals = target.outputs - rows @ as_matrix(reading, layer.weight).float()
            if layer.bias is not None:
                rows = torch.cat([rows, torch.ones_like(rows[..., :1])], dim=2)
            if (wanted := target.stream) is None:
                layer.ridge.add(rows, residuals)
            else:
                self._steered.append((layer.ridge, rows, residuals))
                steer = partial(_steer, residuals, wanted, dim, target.index)
                self._sums.follow(target.result, steer)
        # Else the layers behind this one would correct the same error a second time.
        return target.result


def _steer(
    residuals: torch.Tensor,
    wanted: torch.Tensor,
    dim: int,
    index: tuple[torch.Tensor, ...],
    stream: Stream,
) -> None:
    change = stream.change_towards(wanted).movedim(dim, -1)[index]
    residuals += change.unflatten(1, (len(residuals), -1)).transpose(0, 1)


def _without_autocast(tensor: torch.Tensor) -> torch.autocast:
    """Our sums are made within the model's `forward`, which may have turned it on."""
    return torch.autocast(tensor.device.type, enabled=False)


def _bias(reading: Reading) -> torch.Tensor | None:
    """Not a transposed convolution's, whose outputs would each need another."""
    parameters = [each for each in reading.inputs.tensors() if isinstance(each, nn.Parameter)]
    vectors = [each for each in parameters if each.ndim == 1 and "transpose" not in reading.name]
    return vectors[0] if vectors else None
