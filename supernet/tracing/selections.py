"""Thresholds, NMS and routing: calls that choose by value, and the layers that never ran."""

import re
from collections.abc import Iterator
from itertools import accumulate
from math import prod

from torch.jit import ScriptModule

from supernet.recording import Call, Ids, Value
from supernet.tensors import is_within
from supernet.tracing.tracer import TracedModel

_RANKINGS = frozenset("topk sort argsort argmax argmin".split())


def deciding_weights(traced: TracedModel) -> set[str]:
    """Of the last layers before each choice that further layers follow: an RPN's, a router's."""
    names: set[str] = set()
    for _, _, trace in traced.passes:
        makers = {output: call for call in trace.calls for output in call.outputs}
        layers = {call: weight for call in trace.calls if (weight := _weight_of(traced, call))}
        last = max((at for at, call in enumerate(trace.calls) if call in layers), default=0)
        pending = [value for call in trace.calls[:last] for value in _criteria(call)]
        seen = set(pending)
        while pending:
            if (call := makers.get(pending.pop())) in layers:
                names.add(layers[call])
            elif call:
                pending += set(call.inputs) - seen
                seen.update(call.inputs)
    return names


def _weight_of(traced: TracedModel, call: Call) -> str | None:
    matrices = (value.name for value in call.inputs if value.name and value.ndim > 1)
    return next(matrices, None) if call in traced.graph.products else None


def _criteria(call: Call) -> list[Value]:
    """What a call chooses by, and not what it chooses from."""
    if not (call.is_selection or call.target in _RANKINGS):
        return []
    return call.inputs[1:] if call.target in ("getitem", "masked_select") else call.inputs


def like_unvisited(traced: TracedModel) -> list[tuple[Ids, str]]:
    """The channels to freeze because an expert that got no token would not follow their cut."""
    used = _used(traced)
    unvisited = {_kind(name): name for name in sorted(_unvisited_experts(traced))}
    return [
        (ids, f"the example sends nothing to {other}, so give a larger one")
        for name, weight in traced.weights.items()
        if weight in used and weight.ndim > 1 and (other := unvisited.get(_kind(name)))
        for ids in weight.channels.values()
    ]


def unrun_layers(traced: TracedModel) -> list[str]:
    """The outermost modules whose weights no pass used, so that nothing tells how to cut them."""
    model, used, experts = traced.model, _used(traced), _unvisited_experts(traced)
    scripts = [key for key, each in model.named_modules() if isinstance(each, ScriptModule)]
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    idle = [name for name in names if traced.weights[name] not in used and name not in experts]
    idle = [name for name in idle if not any(is_within(name, each) for each in scripts)]
    busy = {owner for name in set(names) - set(idle) for owner in _owners(name)}
    # A single number fits any width.
    idle = [name for name in idle if prod(traced.weights[name].shape) > 1]
    return list(dict.fromkeys(next(x for x in _owners(name) if x not in busy) for name in idle))


def _unvisited_experts(traced: TracedModel) -> set[str]:
    if not any(call.is_selection for call in traced.calls):
        return set()
    used = _used(traced)
    kinds = {_kind(name) for name, weight in traced.weights.items() if weight in used}
    return {n for n, weight in traced.weights.items() if weight not in used and _kind(n) in kinds}


def _used(traced: TracedModel) -> set[Value]:
    return {value for call in traced.calls for value in call.inputs}


def _kind(weight: str) -> str:
    return re.sub(r"\d+", "", weight)


def _owners(weight: str) -> Iterator[str]:
    """From the outermost module to the weight itself."""
    return accumulate(weight.split("."), "{}.{}".format)
