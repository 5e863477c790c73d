"""After a cut, let each layer that lost inputs give its old outputs from those that remain."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import nn

from supernet.layout import Cut, Layout, Reader, Site
from supernet.pruning import Prunable
from supernet.pruning.hooks import Decisions, Enough, Reading, rows_for, sampled_rows, watching
from supernet.pruning.importance import Counted, Probe
from supernet.pruning.norm_refit import refit_norms
from supernet.pruning.ranking import MOST_GRAM_ENTRIES
from supernet.pruning.regression import Ridge, as_matrix, as_weight, input_dim, input_rows, windows
from supernet.pruning.saliency import Estimates
from supernet.pruning.sweep import Sweep
from supernet.tensors import is_within
from supernet.tracing.blocks import Link

# Of one layer's Gram matrix, unless its weight has more.
_MOST_LAYER_ENTRIES = 1 << 25


@dataclass
class _Layer:
    """A weight of the narrow model, and the regression that will correct it."""

    weight: torch.Tensor
    ridge: Ridge = field(default_factory=Ridge)
    function: str = ""
    bias: torch.Tensor | None = None


@torch.no_grad()
def refit(
    wide: Prunable,
    narrow: Prunable,
    cut: Cut,
    probes: Sequence[Probe],
    estimates: Estimates,
    passes: int,
) -> None:
    """From the first layer to the last, in about so many waves as `passes`, of whole blocks.

    A later wave also makes up for what the earlier ones could not restore, and the layers behind
    a dropped block make up for that. Of `probes`, those serve that `estimates` has read.
    """
    counted = estimates.importance.counted
    probes, gone = probes[: len(counted)], wide.depth.dropped(wide.widest)
    dropped = [each.name for each in narrow.depth.dropped(narrow.widest) if each not in gone]
    with wide.resolution.applied(narrow.widest):
        calls, input_dims = _calls(wide.model, cut, _distinct(probes, counted), dropped)
        links, readers = wide.found.links, [reader for _, reader in calls]
        of_wide, of_narrow = Sweep(wide.model, links), Sweep(narrow.model, links)
        waves = _waves(narrow.model, input_dims, passes, links)
        for number, wave in enumerate(waves):
            # A head runs on each level of a pyramid, so a pass ends only after the last call.
            places = [at for at, reader in enumerate(readers) if reader.weight in wave]
            later = set(readers[places[-1] + 1 :]) - set(readers[: places[-1] + 1])
            fit = _Wave(
                wide.model, narrow.model, narrow.width.layout, cut, wave, later, len(probes)
            )
            wide_done = of_wide.without(list(chain(*waves[number + 1 :]))) if waves[1:] else []
            not_behind = of_narrow.without({module for module, _ in calls[places[0] :]})
            not_before = of_narrow.without({module for module, _ in calls[: places[0]]})
            # A block without a reader is in both, and may lie behind what changes.
            narrow_done = [each for each in not_behind if each not in not_before]
            for batch, probe in enumerate(probes):
                with of_wide.resumed(batch, wide_done), of_narrow.resumed(batch, narrow_done):
                    fit.add(probe, counted[batch], Decisions(wide.found.deciding_weights))
            fit.solve()
        refit_norms(wide.model, narrow.model, cut, probes, counted)


def _distinct(probes: Sequence[Probe], counted: Sequence[Counted]) -> Iterator[Probe]:
    """The first, and each that runs a layer which those before it do not."""
    seen: set[Site] = set()
    for at, (probe, readings) in enumerate(zip(probes, counted, strict=False)):
        sites = {site for site, _ in readings}
        if not (at and sites <= seen):
            yield probe
        seen |= sites


def _calls(
    wide: nn.Module, cut: Cut, probes: Iterable[Probe], dropped: Collection[str]
) -> tuple[list[tuple[str, Reader]], dict[str, int]]:
    """The readers as they run, by module; and the weights to refit, with their input dimension."""
    readers: list[tuple[str, Reader]] = []
    input_dims: dict[str, int] = {}
    parameters, passed = dict(wide.named_parameters()), list[bool]()

    def note(reading: Reading) -> Any:
        readers.append((reading.key[0][0], reading.reader))
        name, axis = reading.reader.weight, reading.reader.axis
        is_cut = len(cut.positions[axis]) < len(cut.layout.axes[axis])
        stays = name in parameters and not any(is_within(name, block) for block in dropped)
        dim = input_dim(reading, parameters[name]) if name and stays else None
        if (is_cut or passed) and name and dim is not None:
            input_dims[name] = dim
        return reading.result()

    with ExitStack() as hooks:
        for block in map(wide.get_submodule, dropped):
            hooks.enter_context(block.register_forward_hook(lambda *_: passed.append(True)))
        for probe in probes:
            passed.clear()
            with watching(wide, cut.layout, note):
                probe.loss(wide)
    return readers, input_dims


def _waves(
    narrow: nn.Module, input_dims: Mapping[str, int], passes: int, links: Sequence[Link]
) -> list[list[str]]:
    """Consecutive layers that are fitted together, as far as their Gram matrices fit in memory."""
    waves: list[list[str]] = []
    entries = 0
    homes = {name: link.name for link in links for name in input_dims if is_within(name, link.name)}
    for name, dim in input_dims.items():
        weight = narrow.get_parameter(name)
        own = (weight[0].numel() if dim else len(weight)) ** 2
        entries += own
        is_full = not waves or (
            len(waves[-1]) >= len(input_dims) / passes
            and homes.get(name, name) != homes.get(waves[-1][-1])
        )
        if is_full or entries > MOST_GRAM_ENTRIES:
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
            inputs, most = matrix.shape[1], max(_MOST_LAYER_ENTRIES, weight.numel())
            # With fewer rows than inputs, the regression holds the rows and no Gram matrix.
            wanted = rows_for(inputs) if inputs**2 <= most else most // inputs
            index = sampled_rows(reached, wanted, self._batches, self._generator)
            kept = result.clone()
            for dim, axis in self._cut.layout.tensors[name]:
                # A grouped convolution's outputs are all along its weight's first dimension.
                if dim != whole:
                    channels = torch.from_numpy(self._cut.positions[axis]).to(kept.device)
                    kept = kept.index_select(reading.reader.dim, channels)
            with _without_autocast(matrix):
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
        layer.function, layer.bias = reading.name, _bias(reading)
        with _without_autocast(rows):
            residuals = targets - rows @ as_matrix(reading, layer.weight).float()
            if layer.bias is not None:
                rows = torch.cat([rows, torch.ones_like(rows[..., :1])], dim=2)
            layer.ridge.add(rows, residuals)
        # Else the layers behind this one would correct the same error a second time.
        return old_result


def _without_autocast(tensor: torch.Tensor) -> torch.autocast:
    """Our sums are made within the model's `forward`, which may have turned it on."""
    return torch.autocast(tensor.device.type, enabled=False)


def _bias(reading: Reading) -> torch.Tensor | None:
    """Not a transposed convolution's, whose outputs would each need another."""
    parameters = [each for each in reading.inputs.tensors() if isinstance(each, nn.Parameter)]
    vectors = [each for each in parameters if each.ndim == 1 and "transpose" not in reading.name]
    return vectors[0] if vectors else None
