"""The supernet: one set of weights that runs at any widths."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import nn

from flops.budget import parse_budget
from flops.constraints import Constraints
from search.evolution import Evolution
from search.strategy import run_search
from supernet.dimensions import Dimension, Widths
from supernet.dimensions.depth import Depth
from supernet.dimensions.resolution import Resolution
from supernet.dimensions.width import Width, pattern_count, sharing_degree
from supernet.layout import Cut, Layout, widen_model
from supernet.pruning.importance import Probe, measure_importance
from supernet.recording import Ids
from supernet.space import SearchSpace
from supernet.statistics import recalibrate
from supernet.tensors import Inputs, aliased, copied, device_of, map_tensors, tensors_in
from supernet.tracing.variables import find_variables
from supernet.variables import DIMENSIONS, MAX_OFFSET, MAX_WIDEN, Variable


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
        dimensions: Any of "width", "heads", "depth" and "resolution".
        more_inputs: Further calls of the model, as `example_input`. What only they run is cut
            along with the rest. The FLOPs are those of `example_input`.
        frozen: The `frozen` of an earlier supernet. Those layers stay frozen, so that the groups
            are the ones that its widths and weights mean.
        within_heads: Where written-out attention infers a head's size, cut the channels within
            all heads, and not their number. So it is where "heads" is no dimension.
        least_align: `align` halves no further than this. A GPU is slow at widths below steps of 8.
        shares: Use the memory of `model`'s matrices, in a supernet that is only run and cut.
    """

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
        dimensions: Collection[str] = ("width", "heads"),
        more_inputs: Iterable[Any] = (),
        frozen: Mapping[str, str] | None = None,
        within_heads: bool = False,
        least_align: int = 1,
        shares: bool = False,
    ) -> None:
        super().__init__()
        freeze, dimensions = (
            [each] if isinstance(each, str) else list(each) for each in (freeze, dimensions)
        )
        _check_options(model, offset, align, widen, bin_size, dimensions)
        found = find_variables(
            model,
            example_input,
            more_inputs,
            dimensions,
            freeze,
            frozen or {},
            within_heads,
            align,
            least_align,
            widen,
        )
        self.offset, self.patterns, self.training = offset, pattern_count(offset), model.training
        self.found, self.frozen, self.cost_models = found, dict(found.frozen), dict(found.costs)
        self.within_heads = within_heads
        counts = [group.max_width // group.unit for group in found.groups if not group.values]
        if shares and widen == 1:
            self._adopt(aliased(model), found.layout, found.groups)
        else:
            self._adopt(*widen_model(model, found.layout, counts), found.groups)
        self.adopt_bins(self.space().binned(bin_size, self.cost_models["flops"].sensitivities))

    @property
    def groups(self) -> list[Variable]:
        return [variable for dimension in self._dimensions for variable in dimension.variables]

    def uniform(self, ratio: float) -> dict[str, int]:
        """Each group at the legal width nearest to `ratio` times the model's own.

        All blocks stay, and so does the resolution.
        """
        if not 0 < ratio < float("inf"):
            raise ValueError(f"The ratio must be a positive number, not {ratio}.")
        return {
            group.name: group.whole if group.values else group.nearest(group.width * ratio)
            for group in self.groups
        }

    def sample(self, seed: int | np.random.Generator | None = None) -> dict[str, int]:
        """Each group at a uniformly drawn number of bins."""
        rng = np.random.default_rng(seed)
        return {group.name: int(rng.choice(group.binned_widths())) for group in self.groups}

    def widths_for(self, budget: str | float) -> dict[str, int]:
        """Uniformly scaled widths that fill a budget of FLOPs or parameters, such as "50%"."""
        return self.space().uniform_baseline(self._constraints(budget))

    def search(
        self,
        budget: str | float,
        score: Callable[[dict[str, int]], Any],
        *,
        population: int = 20,
        generations: int = 10,
        seed: int = 0,
    ) -> dict[str, int]:
        """The widths within `budget` with the highest `score(widths)` that evolution finds.

        It starts from `widths_for(budget)`, so the result never scores below those.
        """
        if population < 2 or generations < 1:
            raise ValueError("A search needs a population of at least 2, and 1 generation.")
        space, constraints = self.space(), self._constraints(budget)

        def scored(candidate: Sequence[int]) -> float:
            if math.isnan(value := float(score(space.named(candidate)))):
                raise ValueError(f"score(widths) is NaN for {space.named(candidate)}.")
            return value

        grid, uniform = space.grid(constraints), space.ordered(space.uniform_baseline(constraints))
        evolution = Evolution(grid, population, seed, [grid.nearest(uniform)])
        scores = run_search(evolution, lambda batch: list(map(scored, batch)), generations)
        if uniform not in scores:
            scores[uniform] = scored(uniform)
        return space.named(max(scores, key=scores.__getitem__))

    def flops(self, widths: Widths) -> int:
        """Multiply-adds of convolutions, linear layers and matrix products, for one example."""
        return self.cost_models["flops"](list(self._checked(widths).values()))

    def params(self, widths: Widths) -> int:
        return self.cost_models["params"](list(self._checked(widths).values()))

    def forward(self, inputs: Any, widths: Widths | None = None, pattern: int = 0) -> Any:
        """Run one sub-network; by default the model's own widths. Changes no running statistic."""
        with self.subnet(self.uniform(1.0) if widths is None else widths, pattern) as model:
            return Inputs.of(inputs).feed(model)

    def calibrate(self, batches: Iterable[Any], widths: Widths, pattern: int = 0) -> None:
        """Set the running statistics to this sub-network's own, averaged over `batches`.

        A batch is an input, or a sequence that starts with the inputs, such as (images, labels).
        """
        with self.subnet(widths, pattern, keep_statistics=True) as model:
            recalibrate(model, self._inputs_of(batches))

    def sort_channels(self, batches: Iterable[Any]) -> None:
        """Let narrow widths keep the channels that the outputs depend on most.

        For trained weights, before the supernet is trained. `batches` are as for `calibrate`;
        a few dozen small ones do. No tensor moves, so the model's own widths compute the same.
        """
        generator = torch.Generator().manual_seed(0)

        def projection(inputs: Inputs, model: nn.Module) -> torch.Tensor:
            """In place of a loss, which would need labels."""
            # A tensor that was made in inference mode cannot enter a graph, but its clone can.
            outputs = enumerate(tensors_in(inputs.map(torch.clone).feed(model)))
            terms = (
                (each * torch.randn(each.shape, generator=generator).to(each.device)).sum()
                for at, each in outputs
                if each.is_floating_point() and at not in self.found.cached_outputs
            )
            return sum(terms, torch.zeros(()))

        calls = map(Inputs.of, self._inputs_of(batches))
        probes = (Probe(partial(projection, each), each.batch_size()) for each in calls)
        own = self.width.atoms(self.space().named([each.whole for each in self.groups]), 0)
        with torch.inference_mode(False):
            net = self.narrowed(own, {})[0].eval()
            # No refit follows, so a channel counts whether or not the others could replace it.
            saliency = measure_importance(net.model, net.width.layout, probes).saliency
        orders = [
            np.r_[atoms[np.argsort(-saliency[atoms], kind="stable")], order[len(atoms) :]]
            for atoms, order in zip(own, self.width.layout.orders, strict=True)
        ]
        self.width.reorder(orders)

    def extract(self, widths: Widths, pattern: int = 0) -> nn.Module:
        """An independent model of the user's class, with the current running statistics."""
        model, widths = self.model, self._checked(widths, pattern)
        for dimension in self._dimensions:
            model = dimension.extracted(model, widths, pattern)
        return model

    def sharing_degree(
        self, widths: Widths, other: Widths, pattern: int = 0, other_pattern: int = 0
    ) -> dict[str, float]:
        """For each group, the share of the narrower network's channels that the wider one uses."""
        ours = self.width.atoms(self._checked(widths, pattern), pattern)
        theirs = self.width.atoms(self._checked(other, other_pattern), other_pattern)
        names = (group.name for group in self.width.variables)
        return dict(zip(names, map(sharing_degree, ours, theirs), strict=True))

    def get_extra_state(self) -> torch.Tensor:
        """The order of the channels, without which the weights of a state dict mean little.

        Behind it, as -1 - value, what each block and the resolution can still be at most.
        """
        atoms = [atom for order in self.width.layout.orders for atom in order.tolist()]
        return torch.tensor(atoms + [-1 - each.max_width for each in self.groups if each.values])

    def set_extra_state(self, state: torch.Tensor) -> None:
        orders, own = state.cpu().numpy(), self.get_extra_state().numpy()
        if not np.array_equal(np.sort(orders), np.sort(own)):
            raise RuntimeError("The state dict is from a supernet with other width groups.")
        ends = np.cumsum([len(order) for order in self.width.layout.orders], dtype=int)
        self.width.reorder(np.split(orders, ends)[:-1])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Supernet":
        if id(self.model) not in memo:
            copied(self.model, memo)
        memo[id(self.found)] = self.found
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def extra_repr(self) -> str:
        return f"groups={len(self.groups)}, frozen={len(self.frozen)}, offset={self.offset}"

    # The members below, the dimensions, `found` and `cost_models` are for CafeNet's methods alone.

    def space(self, min_ratio: float = 0.0) -> SearchSpace:
        return SearchSpace(self.groups, self.frozen, min_ratio)

    def adopt_bins(self, space: SearchSpace) -> None:
        self.width.variables = [group for group in space.groups if not group.values]

    def pin(self, names: Collection[str]) -> None:
        """Let searches leave these groups whole, and no others."""
        for dimension in self._dimensions:
            dimension.variables = [
                replace(group, pinned=group.name in names) for group in dimension.variables
            ]

    @contextmanager
    def subnet(
        self, widths: Widths, pattern: int, keep_statistics: bool = False
    ) -> Iterator[nn.Module]:
        widths = self._checked(widths, pattern)
        with ExitStack() as applied:
            for dimension in self._dimensions:
                applied.enter_context(dimension.applied(widths, pattern, keep_statistics))
            yield self.model

    def narrowed(self, atoms: Sequence[Ids], ceilings: Widths) -> tuple["Supernet", Cut]:
        """A supernet of real, smaller tensors, in which each group has only its `atoms`.

        The blocks and the resolution that `ceilings` names can be no more than it says.
        """
        layout = self.width.layout
        cut = Cut(layout, layout.positions(atoms))
        channels = zip(self.width.variables, atoms, strict=True)
        most = {**ceilings, **{group.name: len(kept) * group.unit for group, kept in channels}}
        groups = [
            replace(each, max_width=most.get(each.name, each.max_width)) for each in self.groups
        ]
        narrow = copy.deepcopy(self, dict.fromkeys(map(id, [self.model, *self._dimensions])))
        narrow._adopt(layout.resized(self.model, cut.positions), layout.narrowed(atoms), groups)
        return narrow, cut

    def narrowed_as(self, extra_state: torch.Tensor) -> "Supernet":
        """Like the narrower supernet whose state dict has this entry, but with our weights."""
        state, listed = extra_state.numpy(), [each.name for each in self.groups if each.values]
        atoms = [order[np.isin(order, state)] for order in self.width.layout.orders]
        ceilings = dict(zip(listed, (-1 - state[state < 0]).tolist(), strict=True))
        return self.narrowed(atoms, ceilings)[0]

    @property
    def widest(self) -> dict[str, int]:
        return {group.name: group.max_width for group in self.groups}

    @property
    def _dimensions(self) -> list[Dimension]:
        return [self.width, self.depth, self.resolution]

    def _adopt(self, model: nn.Module, layout: Layout, groups: Sequence[Variable]) -> None:
        costs = self.cost_models["flops"].sensitivities([group.max_width for group in groups])
        groups = [replace(each, sensitivity=cost) for each, cost in zip(groups, costs, strict=True)]
        blocks = slice(len(layout.orders), len(layout.orders) + len(self.found.blocks))
        self.model, self.width = model, Width(model, layout, groups[: blocks.start], self.offset)
        self.depth = Depth(model, self.found.blocks, groups[blocks])
        self.resolution = Resolution(model, self.found.resizings, groups[blocks.stop :])

    def _constraints(self, budget: str | float) -> Constraints:
        if "latency" in parse_budget(budget):
            raise ValueError("A supernet knows no latency. Give that budget to `shrink` or `run`.")
        if not self.groups:
            raise ValueError("The model has no width that can change. `frozen` says why.")
        return self.space().resolve(budget, Constraints(self.cost_models), "network")

    def _checked(self, widths: Widths, pattern: int = 0) -> dict[str, int]:
        if not (isinstance(pattern, Integral) and 0 <= pattern < self.patterns):
            raise ValueError(f"The pattern must be 0 to {self.patterns - 1}, not {pattern!r}.")
        return self.space().checked(widths)

    def _inputs_of(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Without their labels, and on the model's device."""
        device, takes_container = device_of(self), self.found.takes_tensors[:1] == [False]
        for batch in [batches] if isinstance(batches, torch.Tensor) else batches:
            if isinstance(batch, tuple | list):
                is_packed = not (torch.is_tensor(batch[0]) or takes_container)
                batch = batch[0] if is_packed else batch[: len(self.found.takes_tensors)]
            yield map_tensors(lambda tensor: tensor.to(device), batch)


def _check_options(
    model: Any, offset: Any, align: Any, widen: float, bin_size: float | None, dimensions: list[str]
) -> None:
    if not dimensions or any(each not in DIMENSIONS for each in dimensions):
        raise ValueError(f"dimensions must be some of {DIMENSIONS}, not {dimensions!r}.")
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy layers without a size. Run it once on an example.")
    if absent := [name for name, each in model.named_parameters() if each.is_meta]:
        raise ValueError(f"{absent[0]} is offloaded to the meta device. Load all of the model.")
    if not (isinstance(offset, int) and 0 <= offset <= MAX_OFFSET):
        raise ValueError(f"offset must be a whole number from 0 to {MAX_OFFSET}, not {offset!r}.")
    if not (isinstance(align, int) and align >= 1):
        raise ValueError(f"align must be a whole number of at least 1, not {align!r}.")
    if not 1 <= widen <= MAX_WIDEN:
        raise ValueError(f"widen must be from 1 to {MAX_WIDEN:g}, not {widen!r}.")
    if bin_size is not None and not 0 < bin_size < float("inf"):
        raise ValueError(f"bin_size must be a positive number, not {bin_size!r}.")
