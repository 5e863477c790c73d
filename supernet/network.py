"""The supernet: one set of weights that runs at any widths."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import nn

from flops.bins import sensitive_bins, useful_bin_sizes
from supernet.checking import checked_grouping
from supernet.devices import device_of
from supernet.grouping import Coupling, frozen_by_name
from supernet.groups import Group
from supernet.importance import atom_importance
from supernet.layout import Layout, Slicer
from supernet.masking import Masker
from supernet.patterns import MAX_OFFSET, pattern_channels, pattern_count, sharing_degree
from supernet.recording import Ids, Inputs, map_tensors
from supernet.statistics import measure_statistics
from supernet.tracing import trace_model
from supernet.widening import widened

MAX_WIDEN = 8.0

Widths = Mapping[str, int]
Prices = Callable[[Sequence[int]], list[float]]
"""From the groups' widths to what one channel of each costs, which bins are sensitive to."""


class Supernet(nn.Module):
    """A copy of `model` whose groups of channels can take any legal widths.

    Args:
        model: Any module. It is left unchanged.
        example_input: A batch: a tensor, a tuple of arguments, or a dict of keyword arguments.
        offset: r of locally free sharing. 0 is the usual slimmable network.
        align: Widths are multiples of this. It halves in narrow groups.
        widen: How much wider than the model each group may become.
        bin_size: beta, the channels in a bin of the group whose channels cost the most.
            By default it is chosen so that a typical group has up to 16 bins.
        freeze: Names or glob patterns of layers, or of their parents, that keep their width.
    """

    _layout: Layout

    def __init__(
        self,
        model: nn.Module,
        example_input: Any,
        offset: int = 1,
        align: int = 8,
        widen: float = 1.0,
        *,
        bin_size: float | None = None,
        freeze: Sequence[str] = (),
    ) -> None:
        super().__init__()
        _check_options(model, offset, align, widen, bin_size)

        def atom_counts(coupling: Coupling) -> list[int]:
            widths = Group.of(coupling, align, widen).legal_widths()
            return [width // coupling.unit for width in widths]

        traced = trace_model(model, example_input)
        requested = frozen_by_name(traced, [freeze] if isinstance(freeze, str) else freeze)
        grouping = checked_grouping(traced, requested, atom_counts)
        self.offset = offset
        self.patterns = pattern_count(offset)
        self.frozen = grouping.frozen_layers()
        self._flops, self._params = grouping.flops(), grouping.params()
        self._prices: Prices = self._flops.sensitivities
        self._input_count = len(traced.inputs.args)
        self.training = model.training

        groups = [Group.of(coupling, align, widen) for coupling in grouping.couplings]
        layout = grouping.layout()
        model, wide = widened(model, layout, [group.max_width // group.unit for group in groups])
        self._adopt(model, wide, groups, bin_size)

    def uniform(self, ratio: float) -> dict[str, int]:
        """Each group at the legal width nearest to `ratio` times the model's own."""
        if not 0 < ratio < float("inf"):
            raise ValueError(f"The ratio must be a positive number, not {ratio}.")
        return {group.name: group.nearest(group.width * ratio) for group in self.groups}

    def sample(self, seed: int | np.random.Generator | None = None) -> dict[str, int]:
        """Each group at a uniformly drawn number of bins."""
        rng = np.random.default_rng(seed)
        return {group.name: int(rng.choice(group.binned_widths())) for group in self.groups}

    def flops(self, widths: Widths) -> int:
        """Multiply-adds of convolutions, linear layers and matrix products, for one example."""
        return self._flops(self._checked(widths))

    def params(self, widths: Widths) -> int:
        return self._params(self._checked(widths))

    def forward(self, inputs: Any, widths: Widths | None = None, pattern: int = 0) -> Any:
        """Run one sub-network; by default the model's own widths. Changes no running statistic."""
        with self._sliced(self.uniform(1.0) if widths is None else widths, pattern) as model:
            return Inputs.of(inputs).feed(model)

    def calibrate(self, batches: Iterable[Any], widths: Widths, pattern: int = 0) -> None:
        """Set the running statistics to this sub-network's own, averaged over `batches`.

        A batch is an input, or a sequence that starts with the inputs, such as (images, labels).
        """
        batches = [batches] if isinstance(batches, torch.Tensor) else batches
        with self._sliced(widths, pattern, keep_statistics=True) as model:
            measure_statistics(model, map(self._without_labels, batches))

    def sort_channels(self, batches: Iterable[Any]) -> None:
        """Let narrow widths keep the channels that the outputs depend on most.

        For trained weights, before the supernet is trained. `batches` are as for `calibrate`;
        a few dozen small ones do. No tensor moves, so the model's own widths compute the same.
        """
        batches = [batches] if isinstance(batches, torch.Tensor) else batches
        net, device = copy.deepcopy(self).eval().requires_grad_(), device_of(self)
        inputs = (
            map_tensors(lambda tensor: tensor.to(device), self._without_labels(batch))
            for batch in batches
        )
        with torch.enable_grad():
            importance = atom_importance(net.model, self._layout, map(net, inputs))
        orders = []
        for group, order in zip(self.groups, self._layout.orders, strict=True):
            own, added = np.split(order, [group.width // group.unit])
            orders.append(np.r_[own[np.argsort(-importance[own], kind="stable")], added])
        self._layout = replace(self._layout, orders=tuple(orders))

    def extract(self, widths: Widths, pattern: int = 0) -> nn.Module:
        """An independent model of the user's class, with the current running statistics."""
        positions = self._layout.positions(self._atoms(widths, pattern))
        return self._layout.resized(self.model, positions)

    def sharing_degree(
        self, widths: Widths, other: Widths, pattern: int = 0, other_pattern: int = 0
    ) -> dict[str, float]:
        """For each group, the share of the narrower network's channels that the wider one uses."""
        both = zip(self._atoms(widths, pattern), self._atoms(other, other_pattern), strict=True)
        return {
            group.name: sharing_degree(*atoms)
            for group, atoms in zip(self.groups, both, strict=True)
        }

    def get_extra_state(self) -> torch.Tensor:
        """The order of the channels, without which the weights of a state dict mean little."""
        return torch.tensor([atom for order in self._layout.orders for atom in order.tolist()])

    def set_extra_state(self, state: torch.Tensor) -> None:
        orders, own = state.cpu().numpy(), self.get_extra_state().numpy()
        if not np.array_equal(np.sort(orders), np.sort(own)):
            raise RuntimeError("The state dict is from a supernet with other width groups.")
        ends = np.cumsum([len(order) for order in self._layout.orders])
        self._layout = replace(self._layout, orders=tuple(np.split(orders, ends)[:-1]))

    def extra_repr(self) -> str:
        return f"groups={len(self.groups)}, frozen={len(self.frozen)}, offset={self.offset}"

    # The methods below are for the pipeline, and are no part of the public interface.

    def _narrowed_around(self, widths: Widths, pattern: int, bin_size: float) -> "Supernet":
        """The next stage's supernet: that sub-network first, and offset + 1 bins to spare."""
        groups, orders = [], []
        winners = self._atoms(widths, pattern)
        for group, order, won in zip(self.groups, self._layout.orders, winners, strict=True):
            ceiling = widths[group.name] + (self.offset + 1) * group.bin
            max_width = max(width for width in group.legal_widths() if width <= ceiling)
            groups.append(replace(group, max_width=max_width))
            orders.append(np.r_[won, order[~np.isin(order, won)]][: max_width // group.unit])
        narrowed = copy.deepcopy(self, {id(self.model): None, id(self._slicer): None})
        model = self._layout.resized(self.model, self._layout.positions(orders))
        narrowed._adopt(model, self._layout.narrowed(orders), groups, bin_size)
        return narrowed

    def _distinct_patterns(self, widths: Widths) -> list[int]:
        """The patterns that differ from all earlier ones. At the layers' ends, some do not."""
        first: dict[bytes, int] = {}
        for pattern in range(self.patterns):
            first.setdefault(np.concatenate(self._atoms(widths, pattern)).tobytes(), pattern)
        return list(first.values())

    @contextmanager
    def _sliced(
        self, widths: Widths, pattern: int, keep_statistics: bool = False
    ) -> Iterator[nn.Module]:
        positions = self._layout.positions(self._atoms(widths, pattern))
        with self._slicer.sliced(positions, keep_statistics):
            yield self.model

    def _masker(self) -> Masker:
        return Masker(self._layout, self.model)

    def _pattern_masks(self, widths: Widths) -> torch.Tensor:
        """For each pattern, a mask over atom numbers."""
        masks = [self._layout.kept(self._atoms(widths, each)) for each in range(self.patterns)]
        return torch.from_numpy(np.stack(masks))

    def _adopt(
        self, model: nn.Module, layout: Layout, groups: Sequence[Group], bin_size: float | None
    ) -> None:
        self.model, self._layout, self._slicer = model, layout, Slicer(layout, model)
        costs = self._flops.sensitivities([group.max_width for group in groups])
        self.groups = [
            replace(group, sensitivity=cost) for group, cost in zip(groups, costs, strict=True)
        ]
        self._rebin(bin_size)

    def _rebin(self, bin_size: float | None, prices: Prices | None = None) -> None:
        self._prices = prices or self._prices
        self._bin_sizes = useful_bin_sizes(*self._bin_facts(self._prices))
        self.groups = self._binned(bin_size, self._prices)

    def _binned(self, bin_size: float | None, prices: Prices) -> list[Group]:
        facts = self._bin_facts(prices)
        bins = sensitive_bins(*facts, bin_size or useful_bin_sizes(*facts)[1])
        return [replace(group, bin=size) for group, size in zip(self.groups, bins, strict=True)]

    def _bin_facts(self, prices: Prices) -> tuple[list[float], list[int], list[int]]:
        widest = [group.max_width for group in self.groups]
        return prices(widest), [group.step for group in self.groups], widest

    def _without_labels(self, batch: Any) -> Any:
        if not isinstance(batch, tuple | list):
            return batch
        return batch[: self._input_count] if isinstance(batch[0], torch.Tensor) else batch[0]

    def _atoms(self, widths: Widths, pattern: int) -> list[Ids]:
        if not (isinstance(pattern, Integral) and 0 <= pattern < self.patterns):
            raise ValueError(f"The pattern must be 0 to {self.patterns - 1}, not {pattern!r}.")
        atoms = []
        sizes = self._checked(widths)
        for group, order, width in zip(self.groups, self._layout.orders, sizes, strict=True):
            count, bin_count = width // group.unit, group.bin // group.unit
            atoms.append(
                order[pattern_channels(count, len(order), bin_count, self.offset, pattern)]
            )
        return atoms

    def _checked(self, widths: Widths) -> list[int]:
        if not isinstance(widths, Mapping):
            raise ValueError(f"Widths must map group names to channels, not be {widths!r}.")
        names = [group.name for group in self.groups]
        if unknown := widths.keys() - names:
            name = min(map(str, unknown))
            cause = f"it is frozen: {self.frozen[name]}" if name in self.frozen else None
            raise ValueError(f"{name!r} is no width group; {cause or f'these are: {names}'}.")
        for group in self.groups:
            if group.name not in widths:
                raise ValueError(f"The widths lack the group {group.name!r}.")
            width: Any = widths[group.name]
            if (
                type(width) is bool
                or not isinstance(width, Integral)
                or not group.allows(int(width))
            ):
                own = f", or {group.width}" if group.width % group.step else ""
                raise ValueError(
                    f"The width of {group.name!r} must be a multiple of {group.step} from "
                    f"{group.step} to {group.max_width}{own}, not {width!r}."
                )
        return [int(widths[name]) for name in names]


def _check_options(
    model: Any, offset: Any, align: Any, widen: float, bin_size: float | None
) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy layers without a size. Run it once on an example.")
    if not (isinstance(offset, int) and 0 <= offset <= MAX_OFFSET):
        raise ValueError(f"offset must be a whole number from 0 to {MAX_OFFSET}, not {offset!r}.")
    if not (isinstance(align, int) and align >= 1):
        raise ValueError(f"align must be a whole number of at least 1, not {align!r}.")
    if not 1 <= widen <= MAX_WIDEN:
        raise ValueError(f"widen must be from 1 to {MAX_WIDEN:g}, not {widen!r}.")
    if bin_size is not None and not 0 < bin_size < float("inf"):
        raise ValueError(f"bin_size must be a positive number, not {bin_size!r}.")
