"""What the rules learn: which single channels are tied together, and which cannot change."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from supernet.recording import Call, Ids, Value

FIXED = 0
"""The id of a position that no cut removes, such as the padding in a channel dimension."""

Size = int | Ids
"""A dimension: its channel ids where it is followed, else only its length."""


@dataclass(frozen=True)
class Producer:
    """A layer whose output channels are its own."""

    layer: str
    size: Size
    call: Call


@dataclass(frozen=True)
class Attribute:
    """A module's attribute, such as `out_channels`, that holds a dimension's length."""

    module: str
    name: str
    index: int | None
    """The position, where the attribute is a shape or a list of feature maps."""


@dataclass(frozen=True)
class Attention:
    """A product of activations with activations, made for each head alone."""

    call: Call
    heads: list[Ids]
    features: list[Ids]
    """The followed dimensions within a head."""
    memory: list[Value]
    """The keys or values, which a cache would hold."""


Split = tuple[Call, int]
"""A reshape that splits channels into several dimensions, and the one that follows the width."""


@dataclass
class ChannelGraph:
    id_count: int = FIXED + 1
    ties: list[tuple[Ids, Ids]] = field(default_factory=list)
    frozen: list[tuple[Ids, str]] = field(default_factory=list)
    mixed: list[Ids] = field(default_factory=list)
    """Channels that are normalised or reduced together, so dropping one is not zeroing it."""
    producers: list[Producer] = field(default_factory=list)
    attributes: dict[Attribute, Ids] = field(default_factory=dict)
    same_sizes: list[tuple[Ids, Ids]] = field(default_factory=list)
    """Dimensions of which one was given the length of the other."""
    products: dict[Call, list[list[Size]]] = field(default_factory=dict)
    """A call's multiply-adds, as a sum of products of sizes."""
    unseen: set[Call] = field(default_factory=set)
    """The calls whose products torch's own counter misses."""
    attention: list[Attention] = field(default_factory=list)
    splits: dict[Split, Ids] = field(default_factory=dict)
    within_heads: Collection[Split] = ()
    """The splits in which another dimension, that of the heads, must follow the width."""
    split_by_attribute: set[Split] = field(default_factory=set)
    """Those given a module's attribute as a size, such as `num_heads`, which can follow a cut."""
    inferred_splits: set[Split] = field(default_factory=set)
    """Those in which the size that follows the width is given as -1."""

    def new_ids(self, count: int) -> Ids:
        self.id_count += count
        return np.arange(self.id_count - count, self.id_count)

    def components(self) -> Ids:
        """For each id, a label that it shares with all ids that it is tied to."""
        none = np.zeros(0, dtype=np.int64)
        left = np.concatenate([none, *(ids for ids, _ in self.ties)])
        right = np.concatenate([none, *(ids for _, ids in self.ties)])
        edges = coo_array((np.ones(len(left), bool), (left, right)), shape=(self.id_count,) * 2)
        return connected_components(edges, directed=False)[1].astype(np.int64)


def marked(components: Ids, dims: Iterable[Ids]) -> np.ndarray:
    """A mask over the components: those that occur in `dims`."""
    mask = np.zeros(components.max() + 1, bool)
    for ids in dims:
        mask[components[ids]] = True
    return mask
