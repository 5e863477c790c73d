"""Sizes that a module only states, such as `num_features`. New heads are built by them.

No call shows what they mean, so they are known by the field's usual names. A size that another
method splits by, where `forward` chunks, is known by that.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType

import torch

from supernet.graph import Attribute
from supernet.layout import feature_taps
from supernet.recording import Ids, Value, repeatable_randomness
from supernet.tensors import is_within, throwaway
from supernet.tracing.grouping import Grouping
from supernet.tracing.tracer import TracedModel

_SIDE = re.compile(r"(?P<side>in|out)(put)?_?(features|channels|chs|planes|dim|size)")
_OF_THE_LAST_FEATURES = ("num_features", "head_hidden_size", "last_channel")
_OF_ANY_WIDTH = re.compile(
    r"(num_)?channels|dim|d_model|(embed|embedding|hidden|intermediate|inner)_(dim|size|features)"
)


def stated_sizes(traced: TracedModel, grouping: Grouping) -> dict[Attribute, Ids]:
    """Those that can change, with the channels that they count."""
    found, calls = {}, traced.calls
    for attribute, module, size in _candidates(traced):
        within = [call for call in calls if is_within(call.module, module)]
        flowing = [call for call in within if call.outputs[0].from_input]
        side = _SIDE.fullmatch(attribute.name)
        chunks = [call for call in within if (call.module, call.target) == (module, "chunk")]
        kind = type(traced.model.get_submodule(attribute.module))
        if chunks and attribute.name in _names_beside_split(kind):
            values = [value for call in chunks for value in call.outputs]
        elif side and side["side"] == "in":
            values = [value for call in flowing[:1] for value in call.inputs if value.from_input]
        elif side or attribute.index is not None:
            values = [value for call in flowing[-1:] for value in call.outputs]
        else:
            values = [value for call in flowing for value in call.outputs]
        dims = _dims_of(values, size)
        dims = dims[-1:] if attribute.name in _OF_THE_LAST_FEATURES else dims
        is_clear = len({grouping.atoms(ids).tobytes() for ids in dims}) == 1
        if is_clear and grouping.groups_in(dims[:1]):
            found[attribute] = dims[0]
    return _unread(traced, found)


def _candidates(traced: TracedModel) -> Iterator[tuple[Attribute, str, int]]:
    """Each with the module whose channels it may count, and its value."""
    chunking = {call.module for call in traced.calls if call.target == "chunk"}
    for owner, module in traced.model.named_modules():
        for name, size in vars(module).items():
            is_size = type(size) is int and (
                name in _OF_THE_LAST_FEATURES
                or _SIDE.fullmatch(name)
                or _OF_ANY_WIDTH.fullmatch(name)
                or (owner in chunking and name in _names_beside_split(type(module)))
            )
            if is_size and Attribute(owner, name, None) not in traced.graph.attributes:
                yield Attribute(owner, name, None), owner, size
        for at, tap in enumerate(feature_taps(module)):
            tapped = f"{owner}.{tap['module']}".removeprefix(".")
            yield Attribute(owner, "feature_info", at), tapped, tap["num_chs"]


def _names_beside_split(kind: type) -> set[str]:
    """Those in its methods that call `split`. An exporter may put one in for `forward`."""
    methods = (each for base in kind.__mro__ for each in vars(base).values())
    names = (each.__code__.co_names for each in methods if isinstance(each, FunctionType))
    return {name for own in names if "split" in own for name in own}


def _dims_of(values: Sequence[Value], size: int) -> list[Ids]:
    return [ids for value in values for ids in value.channels.values() if len(ids) == size]


def _unread(traced: TracedModel, sizes: Mapping[Attribute, Ids]) -> dict[Attribute, Ids]:
    """Without those that `forward` scales or branches by, and that it thus misses if they go."""
    sizes, passes = dict(sizes), list(traced.passes)
    while passes and (plain := [each for each in sizes if each.index is None]):
        model, (inputs, training, _) = throwaway(traced.model), passes[-1]
        modules = {each: model.get_submodule(each.module) for each in plain}
        for attribute, module in modules.items():
            del vars(module)[attribute.name]
        try:
            with repeatable_randomness(), torch.no_grad():
                inputs.map(torch.clone).feed(model.train(training))
            passes.pop()
        except Exception as error:
            missed = getattr(error, "name", None), type(getattr(error, "obj", None))
            read = [each for each, module in modules.items() if (each.name, type(module)) == missed]
            for attribute in read or plain:
                del sizes[attribute]
    return sizes
