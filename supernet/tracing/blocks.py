"""Find the residual blocks: children of a Sequential or ModuleList that add to their input."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from math import prod
from typing import Any

import numpy as np
import torch
from torch import nn

from supernet.recording import Call, Ids, Trace, Value, Visit
from supernet.tensors import is_within
from supernet.tracing.block_outputs import BlockOutput
from supernet.tracing.grouping import Grouping
from supernet.tracing.heads import cached_outputs
from supernet.tracing.tracer import TracedModel

_SUMS = ("add", "iadd", "radd", "addcmul")
# These may return the very tensor that they got, which a trace then knows by the new value.
_MAY_PASS_ON = ("contiguous", "dropout", "to", "float", "type", "type_as")

Argument = int | str
"""A position, or a keyword."""


@dataclass(frozen=True)
class Bypass:
    """The route past a block."""

    returned: tuple[Argument | None, ...]
    """What takes the place of each of its results. The first is the block's input."""
    kind: type | None
    """The tuple or list that holds them, if any does."""
    dim: int
    """That of the input's channels."""

    def __call__(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        # What follows may work in place, as it could on the block's own result.
        return self.results(self.input_among(args, kwargs).clone(), args, kwargs)

    def results(self, first: torch.Tensor, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        return self.kind([first, *map(given.get, self.returned[1:])]) if self.kind else first

    def input_among(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> torch.Tensor:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        return given[self.returned[0]]


@dataclass(frozen=True)
class Link:
    """A residual block of which the model needs nothing but the output."""

    name: str
    bypass: Bypass
    feeds: str | None
    """The next one, if nothing else reads that output."""


def links(traced: TracedModel, grouping: Grouping) -> list[Link]:
    """In the order in which they run."""
    flows = [_Flow(traced, each.trace) for each in traced.passes]
    found = {
        name: bypass
        for name, bypass in residual_blocks(traced, grouping, ())[0].items()
        # A bypass could not make up a size that is returned beside the output.
        if not bypass.kind
        or all(isinstance(each, Value | None) for each in flows[0].visits[name][0].result)
    }
    return [
        Link(name, found[name], after if all(each.feeds(name, after) for each in flows) else None)
        for name, after in zip_longest(found, list(found)[1:])
    ]


def residual_blocks(
    traced: TracedModel, grouping: Grouping, requested: Collection[str]
) -> tuple[dict[str, Bypass], dict[str, str]]:
    """Those that the traces allow to be bypassed, and why each other one must stay.

    `requested` are the layers that the user has frozen.
    """
    flows = [_Flow(traced, each.trace) for each in traced.passes]
    names = Counter(id(each) for _, each in traced.model.named_modules(remove_duplicate=False))
    blocks, staying = {}, {}
    for name, (visit, *again) in flows[0].visits.items():
        bypass = flows[0].bypass(visit, grouping)
        if bypass is None:
            continue
        if again or names[id(traced.model.get_submodule(name))] > 1:
            staying[name] = "it runs in several places"
        elif any(is_within(layer, name) for layer in requested):
            staying[name] = "a layer in it is frozen on request"
        elif _is_hooked(traced.model.get_submodule(name)):
            staying[name] = "a forward hook reads from it"
        elif leak := next(filter(None, (flow.leak(name) for flow in flows)), None):
            staying[name] = leak
        else:
            blocks[name] = bypass
    return _without_nesting(traced.model, blocks), staying


def block_outputs(traced: TracedModel, grouping: Grouping) -> list[BlockOutput]:
    """Of the residual blocks that run once, whether or not they can be bypassed."""
    flow = _Flow(traced, traced.traces[False])
    bypasses = {
        name: bypass
        for name, (visit, *again) in flow.visits.items()
        if not again and (bypass := flow.bypass(visit, grouping))
    }
    outputs = []
    for name, bypass in _without_nesting(traced.model, bypasses).items():
        output = _results(flow.visits[name][0])[0]
        outputs.append(BlockOutput(name, bypass.dim, _atoms(output, bypass.dim, grouping)))
    return outputs


def lasting_outputs(traced: TracedModel, trace: Trace) -> list[Value]:
    """All but a cache: its keys and values, and its scalars, such as a sliding window's size."""
    cached = cached_outputs(traced.graph, trace)
    return [
        value
        for value in trace.outputs
        if not cached or (value not in cached and (value.ndim or value.from_input))
    ]


def _is_hooked(block: nn.Module) -> bool:
    """No trace shows who needs what a hook keeps. Hugging Face's only list the layers' outputs."""
    hooks = (hook for module in block.modules() for hook in module._forward_hooks.values())
    homes = (str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks)
    return any(home not in ("torch", "transformers") for home in homes)


def _without_nesting(model: nn.Module, blocks: Mapping[str, Bypass]) -> dict[str, Bypass]:
    """A mere sequence of blocks, such as a stage, gives way to them. No other block does."""

    def is_sequence(name: str) -> bool:
        inner = [other for other in blocks if other != name and is_within(other, name)]
        module, kinds = model.get_submodule(name), {type(model.get_submodule(x)) for x in inner}
        matrices = (key for key, each in module.named_parameters(name) if each.ndim > 1)
        has_no_more = all(any(is_within(key, other) for other in inner) for key in matrices)
        return bool(inner) and (
            isinstance(module, nn.Sequential) or (len(kinds) == 1 and has_no_more)
        )

    outer = [name for name in blocks if not is_sequence(name)]
    return {
        name: blocks[name]
        for name in outer
        if not any(other != name and is_within(name, other) for other in outer)
    }


class _Flow:
    """Which call of one trace makes each value, and which ones read it."""

    def __init__(self, traced: TracedModel, trace: Trace) -> None:
        self._trace, self._products = trace, traced.graph.products
        self._makers = {out: at for at, call in enumerate(trace.calls) for out in call.outputs}
        self._readers: dict[Value, list[int]] = defaultdict(list)
        for at, call in enumerate(trace.calls):
            for value in call.inputs:
                self._readers[value].append(at)
        self._returned = set(lasting_outputs(traced, trace))
        self._weights = traced.weights
        self.visits: dict[str, list[Visit]] = defaultdict(list)
        for visit in sorted(trace.visits, key=lambda each: each.calls.start):
            self.visits[visit.module].append(visit)

    def bypass(self, visit: Visit, grouping: Grouping) -> Bypass | None:
        output, *others = _results(visit) or [None]
        has_weights = any(value.name for at in visit.calls for value in self._call(at).inputs)
        if not (isinstance(output, Value) and has_weights):
            return None
        given: dict[Value | None, Argument] = {value: key for key, value in visit.arguments.items()}
        sources = self._summed_sources(output, visit.calls)
        for source in (each for each in visit.arguments.values() if each in sources):
            if source.shape == output.shape and _same_channels(source, output, grouping):
                passed = (given.get(each and self._source(each, visit)) for each in others)
                kind = type(visit.result) if type(visit.result) in (tuple, list) else None
                return Bypass((given[source], *passed), kind, max(source.channels, default=-1))
        return None

    def leak(self, block: str) -> str | None:
        """Why the rest of the model needs more of it than its first result."""
        for visit in self.visits.get(block, ()):
            given = set(visit.arguments.values())
            outputs = (out for at in visit.calls for out in self._call(at).outputs)
            made = (out for out in outputs if self._source(out, visit) not in given)
            own = (value for name, value in self._weights.items() if is_within(name, block))
            for value in {*made, *own}.difference(_results(visit)[:1]):
                if value in self._returned:
                    return "the model returns a tensor from within it"
                if outside := [at for at in self._readers[value] if at not in visit.calls]:
                    return f"{self._call(min(outside))} uses a tensor from within it"
        return None

    def feeds(self, block: str, other: str | None) -> bool:
        """Whether the `other` block alone reads its output, also under a name that it gives it."""
        own, later = self.visits.get(block, []), self.visits.get(other, []) if other else []
        within = {at for visit in (*own, *later) for at in visit.calls}
        outputs = {_results(visit)[0] for visit in own}
        outputs |= {
            value
            for visit in later
            for at in visit.calls
            for value in self._call(at).outputs
            if self._source(value, visit) in outputs
        }
        return all(
            each not in self._returned and within.issuperset(self._readers[each])
            for each in outputs
        )

    def _call(self, at: int) -> Call:
        return self._trace.calls[at]

    def _source(self, value: Value, visit: Visit) -> Value:
        """What it was before the block only passed it on."""
        while (at := self._makers.get(value, -1)) in visit.calls:
            if self._call(at).target not in _MAY_PASS_ON:
                break
            value = self._call(at).inputs[0]
        return value

    def _summed_sources(self, output: Value, calls: range) -> set[Value]:
        """The values from outside that reach `output` through a sum, and no weight matrix."""
        found, pending = set(), {(output, False)}
        seen = set(pending)
        while pending:
            value, is_summed = pending.pop()
            if self._makers.get(value, -1) not in calls:
                found |= {value} if is_summed else set()
                continue
            call = self._call(self._makers[value])
            sources = [each for each in call.inputs if each.from_input]
            is_sum = call.target in _SUMS and len(sources) > 1
            if is_sum or (len(sources) == 1 and call not in self._products):
                alike = (each for each in sources if prod(each.shape) == prod(value.shape))
                steps = {(each, is_summed or is_sum) for each in alike} - seen
                pending |= steps
                seen |= steps
        return found


def _results(visit: Visit) -> list[Any]:
    results = visit.result if type(visit.result) in (tuple, list) else [visit.result]
    return [each if isinstance(each, Value) else None for each in results]


def _same_channels(first: Value, second: Value, grouping: Grouping) -> bool:
    return all(
        np.array_equal(_atoms(first, dim, grouping), _atoms(second, dim, grouping))
        for dim in range(first.ndim)
    )


def _atoms(value: Value, dim: int, grouping: Grouping) -> Ids:
    ids = value.channels.get(dim)
    return np.zeros(value.shape[dim], int) if ids is None else grouping.atoms(ids)
