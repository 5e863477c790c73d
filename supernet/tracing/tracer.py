"""Record a model in eval and in train mode, and apply the rules to every call."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from supernet.graph import ChannelGraph, Split, marked
from supernet.recording import Ids, Trace, Value, record
from supernet.rules import RULES
from supernet.rules.operation import Operation
from supernet.tensors import Inputs, device_of, throwaway
from supernet.tracing.counting import dispatched_flops, unfollowed_flops, warn_of_uncounted
from supernet.tracing.heads import cached_outputs, splits_within_heads

__all__ = ["BATCH", "TracedModel", "dispatched_flops", "run", "trace_model"]

BATCH = 2
"""Batch norm cannot train on one example, and a batch of one hides in reshapes."""


@dataclass(frozen=True)
class TracedModel:
    model: nn.Module
    inputs: Inputs
    traces: dict[bool, Trace]
    """By whether the model was in train mode."""
    weights: dict[str, Value]
    graph: ChannelGraph
    unfollowed_flops: int
    """Per example, of the calls whose rule counts nothing. All that they touch is frozen."""


def trace_model(model: nn.Module, example_input: Any, within_heads: bool = False) -> TracedModel:
    weights: dict[str, Value] = {}
    inputs, in_eval = _first_trace(model, Inputs.of(example_input), weights)
    traces = {False: _usable(in_eval, inputs, "eval")}
    traces[True] = _usable(run(throwaway(model), inputs, True, weights=weights), inputs, "train")
    graph = _follow_channels(model, list(traces.values()), weights, within_heads)
    if not all(call.outputs[0].from_input for call in graph.products):
        _mark_what_grows_with_the_batch(model, inputs, in_eval)
    warn_of_uncounted(in_eval, graph)
    unfollowed = unfollowed_flops(model, inputs, in_eval.calls, graph) // BATCH
    return TracedModel(model, inputs, traces, weights, graph, unfollowed)


def _first_trace(
    model: nn.Module, given: Inputs, weights: dict[str, Value]
) -> tuple[Inputs, Trace]:
    """A list of tensors may be several batches or one, and only the model can tell."""
    attempts = {}
    for listed in (False, True) if given.first_list() else (False,):
        inputs = _pair_of_examples(replace(given, listed=listed), device_of(model))
        attempts[listed] = inputs, run(throwaway(model), inputs, False, weights=weights)
        if not attempts[listed][1].error:
            return attempts[listed]
    return attempts[given.is_listed()]


def _usable(trace: Trace, inputs: Inputs, mode: str) -> Trace:
    if trace.error:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in inputs.tensors())
        raise ValueError(
            f"The model fails in {mode} mode on input of shape {shapes}: {trace.error}"
        ) from trace.error
    if not trace.outputs:
        raise ValueError("The model returns no tensor, so its outputs cannot be kept whole.")
    return trace


def run(model: nn.Module, inputs: Inputs, training: bool, **options: Any) -> Trace:
    model.train(training)
    return record(model, inputs, opaque=RULES.keys(), **options)


def _pair_of_examples(inputs: Inputs, device: torch.device) -> Inputs:
    if not inputs.batch_size():
        raise ValueError("example_input must hold a tensor whose first dimension is the batch.")
    generator = torch.Generator().manual_seed(0)

    def varied(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach().cpu()
        is_batch = tensor.ndim >= 3 if inputs.listed else tensor.shape[:1] == (BATCH,)
        if is_batch and tensor.is_floating_point() and tensor.min() == tensor.max():
            # The self-check learns little from an all-zero example.
            tensor = torch.rand(tensor.shape, generator=generator).to(tensor.dtype)
        return tensor.to(device)

    return inputs.with_batch_size(BATCH).map(varied)


def _mark_what_grows_with_the_batch(model: nn.Module, inputs: Inputs, trace: Trace) -> None:
    """A position code made from the input's shape alone still costs FLOPs for each example."""
    more = inputs.with_batch_size(BATCH + 1)
    for call, other in zip(trace.calls, run(throwaway(model), more, False).calls, strict=False):
        if call.target == other.target and call.outputs[0].shape != other.outputs[0].shape:
            call.outputs[0].from_input = True


def _follow_channels(
    model: nn.Module, traces: list[Trace], weights: dict[str, Value], within_heads: bool
) -> ChannelGraph:
    graph = _apply_rules(model, traces, weights)
    components = _tie_sizes(graph)
    # Which part of a reshape holds the heads shows only further on, in the attention.
    if graph.attention and (splits := splits_within_heads(graph, components, within_heads)):
        graph = _apply_rules(model, traces, weights, splits)
        _tie_sizes(graph)
    _keep_outputs_whole(graph, traces)
    graph.frozen += [
        (ids, "the model caches a tensor of this width between its passes")
        for trace in traces
        for value in trace.memoised
        for ids in value.channels.values()
    ]
    return graph


def _tie_sizes(graph: ChannelGraph) -> Ids:
    """Join what `y.view(x.shape)` keeps equally long. Returns the components from before."""
    components = graph.components()
    for first, second in graph.same_sizes:
        # The same channels in another order, as after a shuffle, are equally many already.
        if not np.isin(components[first], components[second]).any():
            graph.ties.append((first, second))
    return components


def _keep_outputs_whole(graph: ChannelGraph, traces: list[Trace]) -> None:
    components = graph.components()
    is_head = marked(components, (ids for each in graph.attention for ids in each.heads))
    outputs = []
    for trace in traces:
        cached = cached_outputs(graph, trace)
        for value in trace.outputs:
            for ids in value.channels.values():
                if not (value in cached and is_head[components[ids]].all()):
                    outputs.append(ids)
    graph.frozen[:0] = [(ids, "it is an output of the model") for ids in outputs]


def _apply_rules(
    model: nn.Module,
    traces: list[Trace],
    weights: dict[str, Value],
    within_heads: Collection[Split] = (),
) -> ChannelGraph:
    graph = ChannelGraph(within_heads=within_heads)
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, weight in weights.items():
        is_kernel = hasattr(modules.get(name.rpartition(".")[0]), "kernel_size")
        for dim, size in enumerate(weight.shape[:2] if is_kernel else weight.shape):
            if size > 1 and weight.name == name:
                weight.channels[dim] = graph.new_ids(size)
    for trace in traces:
        for call in trace.calls:
            for output in call.outputs:
                output.channels.clear()
            op = Operation(call, graph, modules, weights)
            rule = RULES.get(call.target) or RULES.get(call.name)
            if rule:
                rule(op)
            op.freeze_unmentioned(
                "depends on the number or order of its channels" if rule else "has no rule"
            )
            for output in call.outputs:
                if not rule:
                    output.origin = f"the result of {call}, which has no rule"
                elif call.inputs:
                    output.origin = call.inputs[0].origin
    return graph
