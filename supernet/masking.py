"""Sub-networks at full width, with the dropped channels' weights zeroed: all shapes stay static."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from supernet.devices import plain_recurrence
from supernet.layout import Layout, swapping, tensor_slots
from supernet.tensors import device_of


class Masker:
    """Equal to slicing, unless a layer normalises or reduces across the channels of a group."""

    def __init__(self, layout: Layout, model: nn.Module) -> None:
        self._slots = tensor_slots(layout, model)
        self._axes = [torch.tensor(axis, device=device_of(model)) for axis in layout.axes]

    @contextmanager
    def masked(self, kept: torch.Tensor) -> Iterator[None]:
        """`kept` is a mask over atom numbers, on the model's device."""
        masks = [kept[axis] for axis in self._axes]
        with swapping() as swap, plain_recurrence(slot.module for slot in self._slots):
            for slot in self._slots:
                tensor = slot.store[slot.key]
                if slot.is_statistic:
                    tensor = tensor.clone()
                # Vectors act on single channels, and no matrix reads a dropped channel any more.
                for dim, axis in slot.dims if tensor.ndim > 1 else ():
                    tensor = tensor * masks[axis].view(-1, *[1] * (tensor.ndim - dim - 1))
                swap(slot.store, slot.key, tensor)
            yield
