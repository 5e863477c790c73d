"""Record a model in eval and in train mode and on each of its paths, and apply the rules."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from supernet.graph import Attribute, ChannelGraph, Split, marked
from supernet.huggingface.adapters import has_rank_rows, with_each_adapter
from supernet.recording import Call, Ids, Trace, Value, record
from supernet.rules import RULES
from supernet.rules.operation import Operation
from supernet.tensors import Inputs, device_of, throwaway
from supernet.tracing.counting import unfollowed_flops, warn_of_uncounted
from supernet.tracing.heads import cached_outputs, splits_within_heads

BATCH = 2
"""Batch norm cannot train on one example, and a batch of one hides in reshapes."""


class Pass(NamedTuple):
    inputs: Inputs
    training: bool
    trace: Trace


@dataclass(frozen=True)
class TracedModel:
    model: nn.Module
    inputs: Inputs
    traces: dict[bool, Trace]
    """Of `inputs`, by whether the model was in train mode."""
    passes: list[Pass]
    """Those two, and then all that take another path through the model."""
    weights: dict[str, Value]
    graph: ChannelGraph
    unfollowed_flops: int
    """Per example, of the calls whose rule counts nothing. All that they touch is frozen."""

    @property
    def calls(self) -> list[Call]:
        return [call for each in self.passes for call in each.trace.calls]


def trace_model(
    model: nn.Module, example_input: Any, more: Iterable[Any] = (), within_heads: bool = False
) -> TracedModel:
    weights: dict[str, Value] = {}
    inputs, in_eval = _first_trace(model, Inputs.of(example_input), weights)
    traces = {False: _usable(in_eval, inputs, "eval")}
    traces[True] = _usable(run(throwaway(model), inputs, True, weights=weights), inputs, "train")
    passes = [Pass(inputs, training, trace) for training, trace in traces.items()]
    paths = _Paths(model, weights, passes)
    for call in map(Inputs.of, more):
        paths.add(call)
    for each in [each for each in passes if not each.training]:
        for call in with_each_adapter(model, each.inputs):
            paths.add(call)
    graph = _follow_channels(model, [each.trace for each in passes], weights, within_heads)
    if not all(call.outputs[0].from_input for call in graph.products):
        _mark_what_grows_with_the_batch(model, inputs, in_eval)
    warn_of_uncounted(in_eval, graph)
    unfollowed = unfollowed_flops(model, inputs, in_eval.calls, graph) // BATCH
    return TracedModel(model, inputs, traces, passes, weights, graph, unfollowed)


class _Paths:
    """Adds to `passes` those that use a new weight, or known weights in a new order."""

    def __init__(self, model: nn.Module, weights: dict[str, Value], passes: list[Pass]) -> None:
        self._model, self._weights, self._passes = model, weights, passes
        self._idle = {weights[name] for name, _ in model.named_parameters()}
        self._steps: set[Any] = set()
        self._sizes: dict[str, list[int]] = defaultdict(list)
        self._reads_values = False
        for each in passes:
            self._is_new(each)
        self._is_known(passes[0].inputs)

    def add(self, call: Inputs) -> None:
        if call.through and not self._idle:
            return
        call = call.map(lambda tensor: tensor.detach().to(device_of(self._model)))
        # Only the search for an idle layer is worth the time of a whole batch.
        pairs = [call.with_batch_size(BATCH)] if call.batch_size() and not self._idle else []
        for inputs in [*pairs, call]:
            if self._is_known(inputs):
                return
            if not (in_eval := self._traced(inputs, False)).trace.error:
                break
        is_new = self._is_new(in_eval)
        self._passes += [in_eval] * is_new
        if is_new or self._idle:
            in_training = self._traced(inputs, True)
            self._passes += [in_training] * self._is_new(in_training)

    def _traced(self, inputs: Inputs, training: bool) -> Pass:
        trace = run(throwaway(self._model), inputs, training, weights=self._weights)
        return Pass(inputs, training, trace)

    def _is_new(self, made: Pass) -> bool:
        """A call may be meant for one mode alone, so one that fails is passed over."""
        trace, is_loss = made.trace, bool(made.inputs.through)
        if trace.error:
            return False
        # A loss that only reads a weight, to penalise it, does not run its layer.
        calls = [call for call in trace.calls if call.module or not is_loss]
        used = [value for call in calls for value in call.inputs if value.name]
        # Routing orders the experts otherwise for each batch.
        is_routed = any(call.is_selection for call in calls)
        steps = set() if is_loss or is_routed else set(pairwise([*used, len(trace.outputs)]))
        is_new = not (self._idle.isdisjoint(used) and steps <= self._steps)
        self._idle.difference_update(used)
        self._steps |= steps
        self._reads_values |= trace.reads_values or is_routed
        return is_new

    def _is_known(self, inputs: Inputs) -> bool:
        """Whether an earlier call stands for it. Once all layers have run, that is less strict."""

        def described(tensor: torch.Tensor) -> Any:
            may_be_flags = self._reads_values and tensor.ndim < 2 and not tensor.is_floating_point()
            return tensor.tolist() if may_be_flags else (tensor.ndim, tensor.dtype)

        size = sum(tensor.numel() for tensor in inputs.tensors())
        sizes = self._sizes[repr(inputs.map(described))]
        if self._idle:
            is_known = size in sizes and not self._reads_values
        else:
            is_known = bool(sizes) and min(sizes) <= size <= max(sizes)
        sizes.append(size)
        return is_known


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
        (weight.channels[0], "it is the rank of a LoRA adapter, which the adapter's config states")
        for name, weight in weights.items()
        if has_rank_rows(name) and 0 in weight.channels
    ]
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
        for attribute, size in trace.checks:
            value, dim = size.source
            if (ids := value.channels.get(dim)) is not None:
                key = Attribute(attribute.module, attribute.source, None)
                graph.ties.append((graph.attributes.setdefault(key, ids), ids))
    return graph
