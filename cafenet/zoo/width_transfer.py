"""Carry searched widths to a deeper, shallower, wider or narrower member of their family."""

import re
from collections.abc import Sequence

import torch
from torch import nn

from cafenet.errors import InputError
from cafenet.zoo.names import ZooName
from cafenet.zoo.resetting import reset_parameters
from supernet.network import Supernet
from supernet.variables import MAX_WIDEN, Variable

_ALIGN = 4


def with_widths(name: ZooName, num_classes: int, in_channels: int) -> nn.Module:
    def supernet(depth: float, widen: float) -> Supernet:
        model = name.build(num_classes, in_channels, depth, name.searched_at[1])
        return Supernet(model, torch.zeros(1, in_channels, 32, 32), align=1, widen=widen)

    found = supernet(name.searched_at[0], 1.0).groups
    if len(found) != len(name.widths):
        raise InputError(
            f"The model has {len(found)} width groups, but its name gives {len(name.widths)}."
        )
    ratios = {
        group: name.width * width / group.width
        for group, width in zip(found, name.widths, strict=True)
    }
    if max(ratios.values()) > MAX_WIDEN:
        raise InputError(
            f"Searched widths can be carried up to {MAX_WIDEN:g} times the searched model's."
        )
    # With room for rounding up.
    net, widths = supernet(name.depth, min(MAX_WIDEN, max(ratios.values()) + 1)), {}
    for group in net.groups:
        wanted = group.width * ratios[_counterpart(group, net.groups, found)]
        if name.width != 1 and wanted > _ALIGN:
            wanted = round(wanted / _ALIGN) * _ALIGN
        widths[group.name] = group.nearest(wanted)
    model = net.extract(widths)
    reset_parameters(model)
    return model


def _counterpart(group: Variable, own: Sequence[Variable], others: Sequence[Variable]) -> Variable:
    """The group of the same role and stage, at the same relative place among those."""
    for likeness in (lambda each: (_role(each), each.width), _role, lambda each: None):
        ours, theirs = (
            [each for each in groups if likeness(each) == likeness(group)]
            for groups in (own, others)
        )
        if theirs:
            break
    return theirs[int((ours.index(group) + 0.5) / len(ours) * len(theirs))]


def _role(group: Variable) -> str:
    """Its name without the numbers of blocks, which shift with the depth."""
    return re.sub(r"\.\d+", ".", group.name)
