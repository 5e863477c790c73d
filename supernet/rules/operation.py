"""The vocabulary in which a rule says what one call does to channels, and the table of rules."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from torch import nn

from supernet.graph import Attention, Attribute, ChannelGraph, Producer, Size
from supernet.recording import Call, Ids, TracedSize, Value, target_of


class Operation:
    """One recorded call. Every input dimension that its rule does not mention is frozen.

    A rule reads `inputs`, `outputs`, `output`, `arg` and `parameter`, whose tensors are
    stand-ins with a `shape` and an `ndim`, and calls `carry` and `tie`. The rest is internal.
    """

    def __init__(
        self,
        call: Call,
        graph: ChannelGraph,
        modules: Mapping[str, nn.Module],
        weights: Mapping[str, Value],
    ) -> None:
        self.call, self.inputs, self.outputs = call, call.inputs, call.outputs
        self.output = call.outputs[0]
        self._graph, self._modules, self._weights = graph, modules, weights
        self._mentioned: set[tuple[Value, int]] = set()

    def arg(self, position: int, name: str, default: Any = None) -> Any:
        args = self.call.args
        return args[position] if position < len(args) else self.call.kwargs.get(name, default)

    def parameter(self, name: str) -> Value:
        """A parameter or buffer of the module that makes the call."""
        return self._weights[f"{self.call.module}.{name}".lstrip(".")]

    def carry(self, source: Value, dim: int, to: int | None = None) -> None:
        """Dimension `dim` of `source` becomes dimension `to` (default: the same) of each output."""
        for output in self.outputs:
            self.write(output, dim if to is None else to, self.read(source, dim))

    def tie(self, first: Value, first_dim: int, second: Value, second_dim: int) -> None:
        """The two dimensions must keep the same channels."""
        self.match([(first, first_dim), (second, second_dim)])

    def read(self, value: Value, dim: int) -> Ids | None:
        self._mentioned.add((value, dim % value.ndim))
        return value.channels.get(dim % value.ndim)

    def write(self, output: Value, dim: int, ids: Ids | None) -> None:
        if ids is None:
            return
        if len(ids) != output.shape[dim]:
            raise ValueError(
                f"The rule for {self.call} puts {len(ids)} channels into a dimension "
                f"of size {output.shape[dim]}."
            )
        output.channels[dim % output.ndim] = ids

    def match(self, dims: Iterable[tuple[Value, int]]) -> Ids | None:
        """Tie equally long dimensions position by position, and return their common ids."""
        common, unfollowed = None, None
        for value, dim in dims:
            ids = self.read(value, dim)
            if ids is None:
                unfollowed = value
            elif common is None:
                common = ids
            else:
                self.tie_ids(common, ids)
        if unfollowed:
            self.freeze(common, f"joins it to {unfollowed.origin}")
        return common

    def tie_ids(self, first: Ids | None, second: Ids | None) -> None:
        if first is None or second is None:
            self.freeze(second if first is None else first, "joins it to a tensor of fixed size")
        elif len(first) != len(second):
            raise ValueError(
                f"The rule for {self.call} ties {len(first)} to {len(second)} channels."
            )
        elif first is not second:
            self._graph.ties.append((first, second))

    def tie_rows(self, rows: Ids) -> Ids:
        """Make all rows keep the same columns, and return one of them."""
        first = rows[0].copy()
        self.tie_ids(np.tile(first, len(rows) - 1), rows[1:].ravel())
        return first

    def tie_slices(self, value: Value, dim: int, count: int) -> Ids | None:
        """Keep `count` consecutive slices of a dimension alike, and return one of them."""
        ids = self.read(value, dim)
        return ids if ids is None or count == 1 else self.tie_rows(ids.reshape(count, -1))

    def freeze(self, ids: Ids | None, reason: str) -> None:
        if ids is not None:
            self._graph.frozen.append((ids, f"{self.call} {reason}"))

    def mix(self, value: Value, dim: int) -> None:
        """The call normalises or reduces across this dimension, at any length."""
        if (ids := self.read(value, dim)) is not None:
            self._graph.mixed.append(ids)

    def produce(self, weight: Value, dim: int) -> None:
        """This dimension of the output is the width of the layer that owns `weight`."""
        layer, _, key = (weight.name or "").rpartition(".")
        # A tied weight has several owners, and the one that makes the call is meant.
        if not weight.name or self._weights.get(f"{self.call.module}.{key}") is weight:
            layer = self.call.module
        size = self.size(self.output, dim)
        self._graph.producers.append(Producer(layer or weight.name or "model", size, self.call))

    def multiply_adds(self, *dims: tuple[Value, int] | int, unseen: bool = False) -> None:
        """Add the product of these lengths to the cost. torch's counter misses what is `unseen`."""
        sizes = [dim if isinstance(dim, int) else self.size(*dim) for dim in dims]
        self._graph.products.setdefault(self.call, []).append(sizes)
        if unseen:
            self._graph.unseen.add(self.call)

    def attend(
        self, heads: Iterable[Ids | None], within: Iterable[tuple[Value, int]], memory: list[Value]
    ) -> None:
        """The call multiplies activations, and the heads do not meet in it."""
        found = [ids for ids in heads if ids is not None]
        features = [ids for value, dim in within if (ids := value.channels.get(dim)) is not None]
        self._graph.attention.append(Attention(self.call, found, features, memory))

    def splits_a_head(self, dim: int) -> bool:
        return (self.call, dim) in self._graph.within_heads

    def note_split(self, dim: int, sizes: Mapping[int, Any]) -> None:
        """`sizes` are what the caller gave for the dimensions that the channels spread over."""
        self._graph.splits[self.call, dim] = self.output.channels[dim]
        if any(map(self.is_attribute, sizes.values())):
            self._graph.split_by_attribute.add((self.call, dim))
        if sizes[dim] == -1:
            self._graph.inferred_splits.add((self.call, dim))

    def is_produced(self, value: Value, dim: int) -> bool:
        sizes = (each.size for each in self._graph.producers if not isinstance(each.size, int))
        return any(value.channels[dim][0] in ids for ids in sizes)

    def is_attribute(self, size: Any) -> bool:
        return isinstance(self._source_of(size), Attribute)

    def sized_by(self, size: Any, ids: Ids | None) -> None:
        """The caller gave `size` as the length of `ids`, so whatever it came from must follow."""
        source = self._source_of(size)
        if source is None or ids is None or size != len(ids):
            return
        if isinstance(source, Attribute):
            self.tie_ids(self._graph.attributes.setdefault(source, ids), ids)
        elif source is not ids:
            self._graph.same_sizes.append((source, ids))

    def create(self, dim: int, size: Any, any_attribute: bool = True) -> None:
        """The output has a new dimension, which follows whatever `size` came from."""
        source = self._source_of(size)
        if isinstance(source, Attribute):
            if any_attribute and source not in self._graph.attributes:
                self._graph.attributes[source] = self._graph.new_ids(size)
            source = self._graph.attributes.get(source)
        if source is not None and len(source) == self.output.shape[dim]:
            self.write(self.output, dim, source)

    def _source_of(self, size: Any) -> Attribute | Ids | None:
        if not (isinstance(size, TracedSize) and size.serves(self.call.module, self._weights)):
            return None
        if size.is_attribute:
            return Attribute(size.module, size.source, None)
        value, dim = size.source
        return value.channels.get(dim)

    def bind(self, name: str, value: Value, dim: int, index: int | None = None) -> None:
        """Keep an attribute of the calling layer, if it has it, equal to a dimension's length."""
        ids = value.channels.get(dim % value.ndim)
        owners = [weight.name.rpartition(".")[0] for weight in self.inputs if weight.name]
        for module in dict.fromkeys([self.call.module, *owners]):
            current = vars(self._modules[module]).get(name)
            if index is not None:
                current = current[index] if isinstance(current, tuple | list) else None
            if ids is not None and isinstance(current, int) and current == len(ids):
                bound = self._graph.attributes.setdefault(Attribute(module, name, index), ids)
                self.tie_ids(bound, ids)

    def size(self, value: Value, dim: int) -> Size:
        return value.channels.get(dim % value.ndim, value.shape[dim])

    def freeze_unmentioned(self, reason: str) -> None:
        for value in self.inputs:
            for dim, ids in value.channels.items():
                if (value, dim) not in self._mentioned:
                    self.freeze(ids, reason)


Rule = Callable[[Operation], None]

RULES: dict[Any, Rule] = {}


def rule_for(names: str) -> Callable[[Rule], Rule]:
    """Register a rule under the space-separated names of torch's functions, or of operators."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def register_rule(operation: Any, rule: Rule | None = None) -> None:
    """Tell supernets built from now on how channels pass through an operation.

    `operation` is a torch function, a `torch.library` operator or an `nn.Module` subclass.
    Without `rule`, it is declared element-wise. The self-check freezes what a wrong rule breaks.
    """
    if isinstance(operation, nn.Module):
        raise TypeError(f"Give the class {type(operation).__name__}, and not an instance of it.")
    RULES[target_of(operation)] = rule or RULES["add"]
