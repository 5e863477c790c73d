"""All that can change in a model, in the dimensions that are asked for, and what it costs."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from flops.bins import aligned_step
from flops.cost import CostByResolution, Polynomial
from supernet.layout import Layout
from supernet.recording import Ids
from supernet.tensors import is_within
from supernet.tracing.block_outputs import BlockOutput
from supernet.tracing.blocks import Link, block_outputs, links, residual_blocks
from supernet.tracing.checking import checked_grouping
from supernet.tracing.costs import Costs
from supernet.tracing.grouping import DependencyGroup, Grouping, frozen_by_name
from supernet.tracing.heads import cached_outputs
from supernet.tracing.resolutions import Resizing, image_sides, smaller_resolutions
from supernet.tracing.selections import deciding_weights, unrun_layers
from supernet.tracing.stacks import Block, removable_blocks
from supernet.tracing.stated_sizes import stated_sizes
from supernet.tracing.tracer import TracedModel, trace_model
from supernet.variables import Variable

_NAMED_LAYERS = 20


@dataclass(frozen=True)
class Variables:
    groups: list[Variable]
    """Those of channels, then one for each of the `blocks`, and last the resolution."""
    layout: Layout
    blocks: list[Block]
    resizings: dict[int, Resizing]
    costs: dict[str, Polynomial]
    frozen: dict[str, str]
    fixed_blocks: dict[str, str]
    fixed_flops: dict[str, int]
    unrun: list[str]
    """The layers with weights that no call ran."""
    cached_outputs: list[int]
    takes_tensors: list[bool]
    deciding_weights: set[str]
    block_outputs: list[BlockOutput]
    links: list[Link]


def find_variables(
    model: nn.Module,
    example: Any,
    more: Iterable[Any],
    dimensions: Collection[str],
    freeze: Sequence[str],
    frozen: Mapping[str, str],
    within_heads: bool,
    align: int,
    least_align: int,
    widen: float,
) -> Variables:
    def atom_counts(tied: DependencyGroup) -> list[int]:
        return [
            width // tied.unit
            for width in _variable(tied, align, least_align, widen).legal_widths()
        ]

    traced = trace_model(model, example, more, within_heads or "heads" not in dimensions)
    requested, layers = frozen_by_name(traced, freeze)
    requested += [
        (each.size, frozen[each.layer])
        for each in traced.graph.producers
        if each.layer in frozen and not isinstance(each.size, int)
    ]
    grouping = checked_grouping(traced, requested + _left_out(traced, dimensions), atom_counts)
    traced.graph.attributes |= stated_sizes(traced, grouping)
    groups = [_variable(tied, align, least_align, widen) for tied in grouping.groups]
    layout, unrun = grouping.layout(), unrun_layers(traced)
    if unrun and groups:
        listed = ", ".join(unrun[:_NAMED_LAYERS]) + ", ..." * (len(unrun) > _NAMED_LAYERS)
        warnings.warn(
            f"No traced call runs {listed}. These weights keep their shapes, and may not fit the "
            "narrower layers around them. If you need them, give batches or a loss that run them, "
            "or freeze those layers.",
            stacklevel=3,
        )

    blocks: list[Block] = []
    fixed_blocks: dict[str, str] = {}
    if "depth" in dimensions:
        bypasses, fixed_blocks = residual_blocks(traced, grouping, layers)
        blocks, needed = removable_blocks(traced, bypasses)
        fixed_blocks |= needed
        groups = _with_blocks(groups, blocks)
    costs = Costs(traced, grouping, blocks)
    flops: Polynomial = costs.flops()
    params: Polynomial = costs.params()

    resizings = {}
    if "resolution" in dimensions:
        least = [tied.atoms[: atom_counts(tied)[0]] for tied in grouping.groups]
        narrowest = layout.resized(model, layout.positions(least))
        smaller = smaller_resolutions(traced, costs, [each.width for each in groups], narrowest)
        resizings = {height: resizing for height, (resizing, _) in smaller.items()}
        own = (image_sides(traced.inputs) or (0,))[0]
        heights = (*sorted(smaller), own)
        groups.append(Variable.listed(_free("resolution", groups), "resolution", heights))
        by_height = {height: cost for height, (_, cost) in smaller.items()}
        flops = CostByResolution(by_height | {own: costs.flops()})
        params = CostByResolution(dict.fromkeys(heights, costs.params()))

    in_eval = traced.traces[False]
    cached = cached_outputs(traced.graph, in_eval)
    return Variables(
        groups,
        layout,
        blocks,
        resizings,
        {"flops": flops, "params": params},
        grouping.frozen_layers(),
        fixed_blocks,
        costs.fixed_flops(),
        unrun,
        [index for index, value in enumerate(in_eval.outputs) if value in cached],
        [torch.is_tensor(each) for each in traced.inputs.args],
        deciding_weights(traced),
        block_outputs(traced, grouping),
        links(traced, grouping),
    )


def _variable(tied: DependencyGroup, align: int, least_align: int, widen: float) -> Variable:
    width = len(tied.atoms) * tied.unit
    step = aligned_step(width, tied.unit, align, least_align)
    max_width = max(width, round(width * widen / step) * step) if widen > 1 else width
    variable = Variable(tied.name, tied.layers, width, max_width, step, step, unit=tied.unit)
    return replace(variable, mixed=tied.mixed, dimension="heads" if tied.is_heads else "width")


def _left_out(traced: TracedModel, dimensions: Collection[str]) -> list[tuple[Ids, str]]:
    if {"width", "heads"} <= set(dimensions):
        return []
    grouping = Grouping(traced, traced.graph.frozen)
    kinds = ("heads" if tied.is_heads else "width" for tied in grouping.groups)
    return [
        (grouping.ids_of(index), f'"{kind}" is not among the dimensions')
        for index, kind in enumerate(kinds)
        if kind not in dimensions
    ]


def _with_blocks(groups: list[Variable], blocks: Sequence[Block]) -> list[Variable]:
    gates = {block.name: _free(block.name, groups) for block in blocks}

    def gate_of(group: Variable) -> str | None:
        holders = (name for name in gates if all(is_within(each, name) for each in group.layers))
        return gates.get(next(holders, ""))

    return [replace(group, block=gate_of(group)) for group in groups] + [
        Variable.listed(gate, "depth", (0, 1), layers=(name,)) for name, gate in gates.items()
    ]


def _free(name: str, groups: Sequence[Variable]) -> str:
    """A block that holds weights of its own has a width group of its name."""
    return f"{name}#kept" if any(group.name == name for group in groups) else name
