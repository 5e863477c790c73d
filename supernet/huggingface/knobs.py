"""Find the fields of a Hugging Face config that state a smaller model, by building such models.

No field is known by its name alone. One counts as a knob if the model that is built with a
smaller value computes what our own cut of the same shapes does.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from supernet.groups import Variable
from supernet.huggingface import configs
from supernet.huggingface.configs import Field
from supernet.network import Supernet
from supernet.recording import repeatable_randomness
from supernet.tensors import Inputs, is_within, tensors_in

_COUNTS_HEADS = re.compile(r"heads|n_head")
_SIZES_THE_MLP = re.compile(r"inner|intermediate|ffn|mlp")
_TRIED_RATIOS = 3
_MOST_RATIOS = 24


@dataclass(frozen=True)
class Knob:
    """Fields of one config that fall by one ratio, and the groups that fall with them."""

    owner: str
    fields: Mapping[Field, int]
    groups: frozenset[str]
    ratios: Sequence[Fraction]
    """Ascending, and up to 1."""


class ConfigTrials:
    def __init__(self, net: Supernet, example: Inputs, legal: Mapping[str, set[int]]) -> None:
        self._net, self._example, self._legal = net, example, legal

    def knobs_of(self, owner: str) -> Iterator[Knob]:
        module = self._net.model.get_submodule(owner)
        numbers = configs.whole_numbers(module.config)
        widths = {group.width for group in self._net.width.variables}
        heads = {each: n for each, n in numbers.items() if _COUNTS_HEADS.search(each.name)}
        singles = [
            {field: number}
            for field, number in numbers.items()
            if field not in heads and (number in widths or _SIZES_THE_MLP.search(field.name))
        ]
        # Such a field is derived from the hidden width until it is given.
        for name, value in vars(module.config).items():
            if value is None and _SIZES_THE_MLP.search(name):
                same = (n for n in widths if self.shapes_as(owner, {name: n}) == self._net.widest)
                singles += [{Field(name): number} for number in islice(same, 1)]
        given = {f: n for each in singles for f, n in each.items() if f not in numbers}
        for fields in [heads, *singles]:
            knob = self._knob(owner, fields, given)
            # Where the heads' size follows from the hidden width, both must fall together.
            if not knob and fields != heads:
                knob = self._knob(owner, fields | heads, given)
            if knob:
                yield knob

    def _knob(
        self, owner: str, fields: Mapping[Field, int], given: Mapping[Field, int]
    ) -> Knob | None:
        config, whole = self._net.model.get_submodule(owner).config, self._net.widest
        steps = math.gcd(*fields.values())
        ratios = [Fraction(step, steps) for step in range(1, steps)]

        def changes(ratio: Fraction) -> dict[str, Any]:
            scaled = {field: int(number * ratio) for field, number in fields.items()}
            return configs.changes_of(config, {**given, **scaled})

        def is_accepted(ratio: Fraction) -> bool:
            return configs.changed_config(config, changes(ratio)) is not None

        by_half = sorted(ratios, key=lambda ratio: abs(2 * ratio - 1))
        for ratio in islice(filter(is_accepted, by_half), _TRIED_RATIOS):
            widths = self.shapes_as(owner, changes(ratio)) or whole
            fallen = frozenset(name for name in whole if widths[name] != whole[name])
            if fallen and all(widths[name] == whole[name] * ratio for name in fallen):
                small = self._net.width.extracted(self._net.model, widths, 0)
                if not self._is_rebuilt(small, owner, changes(ratio)):
                    return None
                legal = [
                    r
                    for r in ratios
                    if all(whole[name] * r in self._legal[name] for name in fallen)
                ]
                legal = list(filter(is_accepted, legal))
                spread = legal[:: math.ceil(len(legal) / _MOST_RATIOS) or 1]
                return Knob(owner, fields, fallen, [*spread, Fraction(1)])
        return None

    def countable_blocks(self) -> list[str]:
        """Those without which the config, with one layer less, builds the shorter model.

        The first of a stack answers for the rest, which it moves. A config may set the last apart.
        """
        net, stacks, gates = self._net, defaultdict(list), []
        saved = configs.saved_owners(net.model)
        for gate, block in zip(net.depth.variables, net.depth.blocks, strict=True):
            stacks[block.stack].append(gate)

        def is_countable(gate: Variable, owner: str) -> bool:
            return self._is_rebuilt(net.extract(net.widest | {gate.name: 0}), owner, {})

        for stack, own in stacks.items():
            owners = [each for each, _ in stack.counts if each in saved]
            if owners and not stack.leaves_identity and is_countable(own[0], owners[0]):
                gates += own if is_countable(own[-1], owners[0]) else own[:-1]
        return [gate.name for gate in gates if not gate.pinned]

    def shapes_as(self, owner: str, changes: Mapping[str, Any]) -> dict[str, int] | None:
        """The widths at which our tensors have the shapes that the changed config builds."""
        net, layout = self._net, self._net.width.layout
        if not (built := configs.skeleton(net.model.get_submodule(owner), changes)):
            return None
        prefix = f"{owner}." if owner else ""
        shapes = {prefix + name: each.shape for name, each in built.named_parameters()}
        own = {
            name: each.shape
            for name, each in net.model.named_parameters()
            if is_within(name, owner)
        }
        if shapes.keys() != own.keys():
            return None
        sizes = {
            axis: shapes[name][dim] for name in own for dim, axis in layout.tensors.get(name, ())
        }
        widths, atoms = net.widest, []
        for group, order in zip(net.width.variables, layout.orders, strict=True):
            axes = (axis for axis in sizes if np.isin(layout.axes[axis], order).all())
            shares = (sizes[axis] / len(layout.axes[axis]) for axis in axes)
            atoms.append(order[: round(next(shares, 1) * len(order))])
            widths[group.name] = len(atoms[-1]) * group.unit
        positions = layout.positions(atoms)
        for name, shape in own.items():
            expected = list(shape)
            for dim, axis in layout.tensors.get(name, ()):
                expected[dim] = len(positions[axis])
            if expected != list(shapes[name]):
                return None
        return widths

    @torch.no_grad()
    def _is_rebuilt(self, small: nn.Module, owner: str, changes: Mapping[str, Any]) -> bool:
        """Whether `small` computes the same once its `owner` is built from the changed config."""

        def outputs(model: nn.Module) -> list[torch.Tensor]:
            return tensors_in(self._example.map(torch.clone).feed(model.eval()))

        with suppress(Exception), repeatable_randomness():
            expected, part = outputs(small), small.get_submodule(owner)
            built = type(part)(configs.changed_config(part.config, changes))
            built.to(next(part.parameters())).load_state_dict(part.state_dict())
            if owner:
                small.set_submodule(owner, built)
            pairs = zip(outputs(small if owner else built), expected, strict=True)
            return all(
                (new - old).norm() <= 1e-3 * old.norm()
                for new, old in pairs
                if old.is_floating_point()
            )
        return False
