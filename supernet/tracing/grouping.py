"""From tied channels to width groups, and their layout."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

import numpy as np

from flops.cost import CONSTANT, Extent
from supernet.graph import FIXED, Size, marked
from supernet.layout import Layout, Reader, Site
from supernet.recording import Call, Ids, Value
from supernet.tracing.tracer import TracedModel


@dataclass(frozen=True)
class DependencyGroup:
    """Atoms that occur in the same places, so that any of them can stand in for another."""

    name: str
    layers: tuple[str, ...]
    atoms: Ids
    unit: int
    """Channels per atom in the first of `layers`, whose width is the group's."""
    mixed: bool
    """Some layer normalises or reduces across these channels."""
    is_heads: bool


class Grouping:
    """The groups that remain when `frozen` channels, each with its reason, are left out."""

    def __init__(self, traced: TracedModel, frozen: Sequence[tuple[Ids, str]]) -> None:
        self._traced, graph = traced, traced.graph
        components = graph.components()
        self._reasons: list[str] = []
        self._reason_of = np.full(components.max() + 1, -1)
        # In reverse, so that the first reason found for a channel is the one that stays.
        fixed = (np.array([FIXED]), "it is joined to channels of fixed number, such as padding")
        for ids, reason in reversed([*frozen, fixed]):
            self._reason_of[components[ids]] = len(self._reasons)
            self._reasons.append(reason)
        self._components = components

        self.groups: list[DependencyGroup] = []
        self._atom_of = np.zeros_like(self._reason_of)
        self._find_groups()
        sizes = [len(tied.atoms) for tied in self.groups]
        self._group_of = np.repeat([CONSTANT, *range(len(sizes))], [1, *sizes])
        self._sizes = dict(enumerate(sizes)) | {CONSTANT: 1}
        self._extents: dict[int, Extent] = {}

    def atoms(self, ids: Ids) -> Ids:
        return self._atom_of[self._components[ids]]

    def ids_of(self, group: int) -> Ids:
        return np.flatnonzero(self._group_of[self._atom_of[self._components]] == group)

    def groups_in(self, dims: Sequence[Ids]) -> list[int]:
        return sorted({group for ids in dims for group in self.extent(ids)} - {CONSTANT})

    def extent(self, size: Size) -> Extent:
        if isinstance(size, int):
            return {CONSTANT: size}
        if id(size) not in self._extents:
            groups, counts = np.unique(self._group_of[self.atoms(size)], return_counts=True)
            self._extents[id(size)] = {
                group: count // self._sizes[group]
                for group, count in zip(groups.tolist(), counts.tolist(), strict=True)
            }
        return self._extents[id(size)]

    def shape(self, value: Value, counts: Sequence[int]) -> tuple[int, ...]:
        """The shape that `value` must have when the groups have `counts` atoms."""
        return tuple(
            sum(per * (1 if group == CONSTANT else counts[group]) for group, per in extent.items())
            for extent in self.extents(value)
        )

    def layout(self) -> Layout:
        axes: dict[bytes, int] = {}

        def axis(ids: Ids) -> int:
            return axes.setdefault(self.atoms(ids).tobytes(), len(axes))

        tensors = {
            name: dims
            for name, weight in self._traced.weights.items()
            if (dims := tuple((d, axis(i)) for d, i in weight.channels.items() if self._varies(i)))
        }
        bound = self._traced.graph.attributes.items()
        attributes = {attribute: axis(ids) for attribute, ids in bound if self._varies(ids)}
        readers = find_readers(self._traced, lambda ids: axis(ids) if self._varies(ids) else None)
        return Layout(
            orders=tuple(tied.atoms for tied in self.groups),
            axes=tuple(np.frombuffer(key, dtype=np.int64) for key in axes),
            tensors=tensors,
            attributes=attributes,
            readers=readers,
        )

    def frozen_layers(self) -> dict[str, str]:
        """Why each layer with a weight matrix, and no searchable output, has none."""
        searchable = {layer for tied in self.groups for layer in tied.layers}
        outputs = {producer.layer: producer.size for producer in self._traced.graph.producers}
        for name, weight in self._traced.weights.items():
            layer, _, kind = name.rpartition(".")
            if "weight" in kind and weight.ndim > 1 and weight.name == name:
                outputs.setdefault(layer, weight.channels.get(0, weight.shape[0]))
        produced = {producer.layer for producer in self._traced.graph.producers}
        return {
            layer: self._why_frozen(size, layer in produced)
            for layer, size in outputs.items()
            if layer not in searchable and (layer in produced or not self._varies(size))
        }

    def why_fixed(self, sizes: Sequence[Size]) -> str:
        followed = [size for size in sizes if not isinstance(size, int)]
        return self._why_frozen(followed[-1], True) if followed else "its operands have fixed sizes"

    def _why_frozen(self, size: Size, produced: bool) -> str:
        if not isinstance(size, int):
            reason = self._reason_of[self._components[size]].max()
            if reason >= 0:
                return self._reasons[reason]
        if not produced:
            return "the traced forward pass does not use it, or uses it inside TorchScript"
        if isinstance(size, int):
            return "it has one channel" if size == 1 else "its input or weight has a fixed size"
        return "grouping, chunking or shuffling ties its channels so that none can go alone"

    def _varies(self, size: Size) -> bool:
        return set(self.extent(size)) != {CONSTANT}

    def extents(self, value: Value) -> list[Extent]:
        return [self.extent(value.channels.get(dim, size)) for dim, size in enumerate(value.shape)]

    def _signatures(self) -> np.ndarray:
        """A hash, for each component, of how often it occurs in each dimension of each tensor."""
        values = list(self._traced.weights.values())
        values += [output for call in self._traced.calls for output in call.outputs]
        places = {id(ids): ids for value in values for ids in value.channels.values()}
        signatures = np.zeros(len(self._reason_of), dtype=np.uint64)
        marks = np.random.default_rng(0).integers(2**63, size=len(places), dtype=np.uint64)
        for ids, mark in zip(places.values(), marks, strict=True):
            np.add.at(signatures, self._components[ids], mark)
        return signatures

    def _find_groups(self) -> None:
        signatures = self._signatures()
        found: dict[int, tuple[list[str], Ids, int]] = {}
        for producer in self._traced.graph.producers:
            if isinstance(producer.size, int):
                continue
            components = self._components[producer.size]
            components = components[self._reason_of[components] < 0]
            for signature in dict.fromkeys(signatures[components].tolist()):
                members = components[signatures[components] == signature]
                distinct = np.array(list(dict.fromkeys(members.tolist())))
                entry = found.setdefault(signature, ([], distinct, len(members) // len(distinct)))
                if producer.layer not in entry[0]:
                    entry[0].append(producer.layer)
        graph, next_atom = self._traced.graph, FIXED + 1
        heads = [ids for each in graph.attention for ids in each.heads]
        marks = [marked(self._components, dims) for dims in (graph.mixed, heads)]
        for layers, components, unit in found.values():
            if len(components) > 1:
                atoms = self._atom_of[components] = next_atom + np.arange(len(components))
                next_atom += len(atoms)
                facts = (bool(mark[components].any()) for mark in marks)
                self.groups.append(DependencyGroup(layers[0], tuple(layers), atoms, unit, *facts))
        # A layer can feed several groups, as when its output is added to a concatenation.
        named: Counter[str] = Counter()
        for index, tied in enumerate(self.groups):
            named[tied.name] += 1
            if named[tied.name] > 1:
                self.groups[index] = replace(tied, name=f"{tied.name}#{named[tied.name]}")


def _matches(layer: str, pattern: str) -> bool:
    return fnmatchcase(layer, pattern) or fnmatchcase(layer, f"{pattern}.*")


def frozen_by_name(
    traced: TracedModel, patterns: Sequence[str]
) -> tuple[list[tuple[Ids, str]], list[str]]:
    """The outputs of the layers that match a pattern or lie in a module that does; their names."""
    frozen, names = [], []
    for pattern in patterns:
        matches = [
            producer for producer in traced.graph.producers if _matches(producer.layer, pattern)
        ]
        if not matches:
            layers = [producer.layer for producer in traced.graph.producers]
            nearest = get_close_matches(pattern, layers, n=1, cutoff=0)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise ValueError(f"freeze: {pattern!r} names no convolution or linear layer.{hint}")
        sizes = [producer.size for producer in matches if not isinstance(producer.size, int)]
        frozen += [(ids, f"it is frozen on request ({pattern})") for ids in sizes]
        names += [producer.layer for producer in matches]
    return frozen, names


def find_readers(
    traced: TracedModel, axis_of: Callable[[Ids], int | None]
) -> dict[Site, tuple[Reader | None, ...]]:
    """The calls that sum over a group's channels with weights: for each site, its calls in order.

    `axis_of` is None for channels that cannot change.
    """
    uses: dict[Value, set[Site]] = defaultdict(set)
    calls: dict[Site, list[Call]] = {}
    for _, _, trace in traced.passes:
        by_site: dict[Site, list[Call]] = defaultdict(list)
        for call in trace.calls:
            by_site[call.module, call.target].append(call)
            for value in call.inputs if call.outputs[0].from_input else ():
                uses[value].add((call.module, call.target))
        calls = by_site | calls

    # A mask or a position bias is no weight.
    unweighted = {each.call for each in traced.graph.attention if each.memory}

    def reader(call: Call) -> Reader | None:
        sources = [value for value in call.inputs if value.from_input]
        weights = [value for value in call.inputs if not value.from_input and value.ndim > 1]
        if call not in traced.graph.products or call in unweighted or not sources or not weights:
            return None
        # A refit would also change the other use of a tied weight, such as an embedding.
        name = weights[0].name if len(uses[weights[0]]) == 1 else None
        for dim, ids in sources[0].channels.items():
            if (axis := axis_of(ids)) is not None and not _passes_on(call, ids):
                return Reader(call.inputs.index(sources[0]), dim - sources[0].ndim, axis, name)
        return None

    readers = {site: tuple(map(reader, its_calls)) for site, its_calls in calls.items()}
    return {site: found for site, found in readers.items() if any(found)}


def _passes_on(call: Call, ids: Ids) -> bool:
    """As a depthwise convolution does. Its channels are read further on."""
    return any(np.isin(ids, own).all() for own in call.outputs[0].channels.values())
