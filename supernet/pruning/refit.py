"""After a cut, let each layer that lost inputs give its old outputs from those that remain."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from supernet.layout import Cut, Layout, Reader
from supernet.pruning.hooks import Enough, Reading, sampled_rows, watching
from supernet.pruning.importance import Counted, Probe
from supernet.pruning.norm_refit import refit_norms
from supernet.pruning.regression import Ridge, as_matrix, as_weight, input_dim, input_rows, windows
from supernet.pruning.routing_replay import Decisions
from supernet.tensors import is_within

_ROWS_PER_INPUT = 16
_MOST_GRAM_ENTRIES = 1 << 26


@dataclass
class _Layer:
    """A weight of the narrow model, and the regression that will correct it."""

    weight: torch.Tensor
    ridge: Ridge = field(default_factory=Ridge)
    function: str = ""
    bias: torch.Tensor | None = None


@torch.no_grad()
def refit(
    wide: nn.Module,
    narrow: nn.Module,
    narrow_layout: Layout,
    cut: Cut,
    probes: Sequence[Probe],
    counted: Sequence[Counted],
    passes: int,
    dropped: Collection[str] = (),
    deciding_weights: Collection[str] = (),
) -> None:
    """From the first layer to the last, in about so many `passes` over the batches.

    A later pass also makes up for what the earlier ones could not restore, and the layers behind
    a block that is `dropped` make up for that.
    """
    calls, input_dims = _calls(wide, cut, probes[0], dropped)
    for wave in _waves(narrow, input_dims, passes):
        # A head runs on each level of a pyramid, so a pass ends only after the wave's last call.
        end = max(at for at, reader in enumerate(calls) if reader.weight in wave) + 1
        later = set(calls[end:]) - set(calls[:end])
        fit = _Wave(wide, narrow, narrow_layout, cut, wave, later, len(probes))
        for probe, its_counted in zip(probes, counted, strict=True):
            fit.add(probe, its_counted, Decisions(deciding_weights))
        fit.solve()
    refit_norms(wide, narrow, cut, probes, counted)


def _calls(
    wide: nn.Module, cut: Cut, probe: Probe, dropped: Collection[str]
) -> tuple[list[Reader], dict[str, int]]:
    """The readers of one pass; and the weights to refit, with the dimension of their inputs."""
    readers: list[Reader] = []
    input_dims: dict[str, int] = {}
    parameters, passed = dict(wide.named_parameters()), list[bool]()

    def note(reading: Reading) -> Any:
        readers.append(reading.reader)
        name, axis = reading.reader.weight, reading.reader.axis
        is_cut = len(cut.positions[axis]) < len(cut.layout.axes[axis])
        stays = name in parameters and not any(is_within(name, block) for block in dropped)
        dim = input_dim(reading, parameters[name]) if name and stays else None
        if (is_cut or passed) and name and dim is not None:
            input_dims[name] = dim
        return reading.result()

    with watching(wide, cut.layout, note), ExitStack() as hooks:
        for block in map(wide.get_submodule, dropped):
            hooks.enter_context(block.register_forward_hook(lambda *_: passed.append(True)))
        probe.loss(wide)
    return readers, input_dims


def _waves(narrow: nn.Module, input_dims: Mapping[str, int], passes: int) -> list[list[str]]:
    """Consecutive layers that are fitted together, as far as their Gram matrices fit in memory."""
    waves: list[list[str]] = []
    entries = 0
    for name, dim in input_dims.items():
        weight = narrow.get_parameter(name)
        own = (weight[0].numel() if dim else len(weight)) ** 2
        entries += own
        if not waves or len(waves[-1]) >= len(input_dims) / passes or entries > _MOST_GRAM_ENTRIES:
            waves.append([])
            entries = own
        waves[-1].append(name)
    return waves


class _Wave:
    def __init__(
        self,
        wide: nn.Module,
        narrow: nn.Module,
        narrow_layout: Layout,
        cut: Cut,
        names: Sequence[str],
        later: set[Reader],
        batches: int,
    ) -> None:
        self._wide, self._narrow, self._narrow_layout, self._cut = wide, narrow, narrow_layout, cut
        self._layers = {name: _Layer(narrow.get_parameter(name)) for name in names}
        self._later, self._batches = later, batches
        self._generator = torch.Generator().manual_seed(0)

    def add(self, probe: Probe, counted: Counted, decisions: Decisions) -> None:
        self._counted = counted
        self._targets: dict[Any, tuple[Any, ...]] = {}
        remembering = watching(self._wide, self._cut.layout, self._remember)
        with suppress(Enough), remembering, decisions.noted(self._wide):
            probe.loss(self._wide)
        comparing = watching(self._narrow, self._narrow_layout, self._compare)
        with suppress(Enough), comparing, decisions.imposed(self._narrow):
            probe.loss(self._narrow)

    def solve(self) -> None:
        for layer in self._layers.values():
            if layer.function:
                change = layer.ridge.solve()
                if layer.bias is not None:
                    layer.bias += change[:, -1].flatten()
                    change = change[:, :-1]
                layer.weight += as_weight(layer.function, change, layer.weight.shape)

    def _remember(self, reading: Reading) -> Any:
        name, counted = reading.reader.weight, self._counted.get(reading.key)
        if reading.reader in self._later:
            raise Enough
        result = reading.result()
        if name in self._layers and counted is not None:
            positions = reading.activation.movedim(reading.reader.dim, -1).shape[:-1]
            # The images may be smaller than those that were counted on.
            counted = counted if counted.shape == positions else counted.new_ones(positions)
            weight = self._wide.get_parameter(name)
            kernel, whole = weight.shape[2:], input_dim(reading, weight)
            matrix = as_matrix(reading, self._cut.select(name, weight, whole)).float()
            reached = windows(reading, counted[..., None], kernel).flatten(counted.ndim).any(dim=-1)
            wanted = _ROWS_PER_INPUT * matrix.shape[1]
            index = sampled_rows(reached, wanted, self._batches, self._generator)
            kept = result.clone()
            for dim, axis in self._cut.layout.tensors[name]:
                # A grouped convolution's outputs are all along its weight's first dimension.
                if dim != whole:
                    channels = torch.from_numpy(self._cut.positions[axis]).to(kept.device)
                    kept = kept.index_select(reading.reader.dim, channels)
            targets = input_rows(reading, kernel, index) @ matrix
            self._targets[reading.key] = (counted.shape, index, targets, kept)
        return result

    def _compare(self, reading: Reading) -> Any:
        name = reading.reader.weight
        if reading.reader in self._later or not self._targets:
            raise Enough
        shape, *target = self._targets.pop(reading.key, (None,))
        if name is None or shape != reading.activation.movedim(reading.reader.dim, -1).shape[:-1]:
            return reading.result()
        (index, targets, old_result), layer = target, self._layers[name]
        rows = input_rows(reading, layer.weight.shape[2:], index)
        residuals = targets - rows @ as_matrix(reading, layer.weight).float()
        layer.function, layer.bias = reading.name, _bias(reading)
        if layer.bias is not None:
            rows = torch.cat([rows, torch.ones_like(rows[..., :1])], dim=2)
        layer.ridge.add(rows, residuals)
        # Else the layers behind this one would correct the same error a second time.
        return old_result


def _bias(reading: Reading) -> torch.Tensor | None:
    """Not a transposed convolution's, whose outputs would each need another."""
    parameters = [each for each in reading.inputs.tensors() if isinstance(each, nn.Parameter)]
    vectors = [each for each in parameters if each.ndim == 1 and "transpose" not in reading.name]
    return vectors[0] if vectors else None
