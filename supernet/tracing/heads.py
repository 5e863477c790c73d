"""Find the reshapes that make attention heads, and the outputs that only cache them."""

from collections import defaultdict
from collections.abc import Iterable

from supernet.graph import Attention, ChannelGraph, Split, marked
from supernet.recording import Ids, Trace, Value

_MOVES = frozenset(
    "getitem view reshape flatten unsqueeze transpose permute mT expand repeat repeat_interleave "
    "contiguous clone detach to float type_as cat concat".split()
)


def splits_within_heads(graph: ChannelGraph, components: Ids, keeps_inferred: bool) -> set[Split]:
    """The reshapes after which each head's own channels follow the width, and not the heads.

    Those channels stay the group only if they are free to change, and the number of heads is a
    constant or, with `keeps_inferred`, the reshape infers their size.
    `components` are from before sizes were tied, which may join the heads to all other channels.
    """
    made = [each.size for each in graph.producers if not isinstance(each.size, int)]
    is_split = marked(components, graph.splits.values()) & marked(components, made)
    final = graph.components()
    named = graph.split_by_attribute - (graph.inferred_splits if keeps_inferred else set())
    wants_heads = marked(
        final, [*map(graph.splits.__getitem__, named), *(ids for ids, _ in graph.frozen)]
    )
    within: list[Ids] = []
    for products in _by_module(graph.attention):
        features = [
            ids for each in products for ids in each.features if is_split[components[ids]].any()
        ]
        if all(wants_heads[final[ids]].all() for ids in features):
            within += features
    is_within = marked(components, within)
    return {split for split, ids in graph.splits.items() if is_within[components[ids]].any()}


def cached_outputs(graph: ChannelGraph, trace: Trace) -> list[Value]:
    """The keys and values that a model returns, both of them and head by head, to get them back."""
    makers = {output: call for call in trace.calls for output in call.outputs}

    def origin(value: Value) -> Value:
        while (call := makers.get(value)) and call.target in _MOVES:
            # Of a concatenation, the last part is the new one.
            source = call.inputs[-1 if call.target in ("cat", "concat") else 0]
            if source.ndim < 4:
                break
            value = source
        return value

    returned = {value: origin(value) for value in trace.outputs if value.ndim == 4}
    cached: set[Value] = set()
    for products in _by_module(each for each in graph.attention if each.call.outputs[0] in makers):
        memory = {origin(value) for each in products if each.heads for value in each.memory}
        if len(memory) > 1 and memory <= set(returned.values()):
            cached |= memory
    return [value for value, source in returned.items() if source in cached]


def _by_module(attention: Iterable[Attention]) -> list[list[Attention]]:
    found = defaultdict(list)
    for each in attention:
        found[each.call.module].append(each)
    return list(found.values())
