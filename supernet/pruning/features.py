"""A model's last features: what its last layer reads."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from supernet.layout import Layout, Reader
from supernet.pruning import Prunable
from supernet.pruning.hooks import Reading, watching
from supernet.tensors import Inputs, is_within


@dataclass(frozen=True)
class Features:
    layer: str
    reader: Reader
    layout: Layout
    """Of the model that they were found in."""

    def kept_by(self, narrow: Layout) -> torch.Tensor:
        """The positions of the channels that a narrower model still has."""
        own, kept = (each.axes[self.reader.axis] for each in (self.layout, narrow))
        return torch.from_numpy(np.flatnonzero(np.isin(own, kept)))


@torch.no_grad()
def last_features(net: Prunable, example: Inputs) -> Features | None:
    """None unless that layer is a plain one, runs once, and lies in no block that may go."""
    calls: list[tuple[str, Reader]] = []

    def note(reading: Reading) -> Any:
        calls.append((reading.key[0][0], reading.reader))
        return reading.result()

    with watching(net.model, net.width.layout, note):
        example.map(torch.clone).feed(net.model)
    if not calls or any(is_within(calls[-1][0], block.name) for block in net.depth.blocks):
        return None
    layer, reader = calls[-1]
    is_plain = isinstance(net.model.get_submodule(layer), nn.Linear | _ConvNd)
    is_alone = [name for name, _ in calls].count(layer) == 1
    return Features(layer, reader, net.width.layout) if is_plain and is_alone else None
