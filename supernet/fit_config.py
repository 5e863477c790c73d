"""The shapes that a Hugging Face model's config can state, and the best cut among them.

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
from itertools import islice, product
from typing import Any

import numpy as np
import torch
from torch import nn

from flops.constraints import Constraints
from search.importance_cut import Saliency
from supernet.dimensions import Widths
from supernet.huggingface import configs
from supernet.huggingface.adapters import unadapted
from supernet.huggingface.configs import Field
from supernet.network import Supernet
from supernet.recording import repeatable_randomness
from supernet.space import SearchSpace
from supernet.tensors import Inputs, tensors_in
from supernet.variables import Variable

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
        built_shapes = {prefix + name: each.shape for name, each in built.named_parameters()}
        # Adapters are left out, since they follow the layers that they are merged into.
        own = {
            name: each.shape
            for name, each in net.model.named_parameters()
            if unadapted(name) in built_shapes
        }
        if len(own) != len(built_shapes):
            return None
        shapes = {name: built_shapes[unadapted(name)] for name in own}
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
            if hasattr(small, "merge_and_unload"):
                small.merge_and_unload()  # type: ignore[operator]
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


class ConfigShapes:
    """Raises ValueError for a model that has no config, or none with a field that can fall."""

    def __init__(self, net: Supernet, example: Inputs, min_ratio: float = 0.0) -> None:
        self._net = net
        self._legal = {each.name: set(each.legal_widths(min_ratio)) for each in net.groups}
        self._trials = ConfigTrials(net, example, self._legal)
        if not (owners := configs.saved_owners(net.model)):
            raise ValueError("space.fit_config is for Hugging Face models, and this has no config.")
        self._knobs = [knob for owner in owners for knob in self._trials.knobs_of(owner)]
        self._gates = self._trials.countable_blocks()
        if not (self._knobs or self._gates):
            raise ValueError(
                "The model's config can state no smaller shape. Unset space.fit_config."
            )
        self._settings = [
            (ratios, widths)
            for ratios in product(*(knob.ratios for knob in self._knobs))
            if (widths := self._widths(ratios)) is not None
        ]
        self._settings.sort(key=lambda each: net.flops(net.widest | each[1]))
        least = next(widths for ratios, widths in self._settings if self._is_stated(ratios))
        self.least = net.widest | least | dict.fromkeys(self._gates, 0)
        self.least |= {each.name: each.legal_widths()[0] for each in net.resolution.variables}

    def cut(
        self, space: SearchSpace, constraints: Constraints, losses: Saliency, least_load: float
    ) -> Widths:
        """Like `SearchSpace.cut`. No cut goes below `least`, which thus stays within reach."""
        groups = {group.name: group for group in space.groups}
        lost = {
            group.name: dict(zip(group.legal_widths(space.min_ratio), own, strict=True))
            for group, own in zip(space.groups, losses, strict=True)
        }
        gates = [name for name in self._gates if len(lost[name]) > 1]
        gates.sort(key=lambda name: lost[name][0] / max(1, groups[name].sensitivity))
        widest = {name: group.max_width for name, group in groups.items()}
        heights = [each.name for each in self._net.resolution.variables]
        sizes = [{name: height} for name in heights for height in lost[name]] or [{}]

        def loss(widths: Widths) -> float:
            kept = (name for name, group in groups.items() if widths.get(group.block or "", 1))
            return sum(lost[name][widths[name]] for name in kept)

        def shortfall(widths: Widths) -> float:
            return max(0, least_load - constraints.load(space.ordered(widths)))

        found = []
        for (ratios, own), size in product(self._settings, sizes):
            if all(
                width in lost[name] and width >= self.least[name] for name, width in own.items()
            ):
                shorter = (
                    widest | own | size | dict.fromkeys(gates[:count], 0)
                    for count in range(len(gates) + 1)
                )
                fitting = (each for each in shorter if constraints.load(space.ordered(each)) <= 1)
                found += [
                    ((shortfall(each), loss(each)), ratios, each) for each in islice(fitting, 1)
                ]
        found.sort(key=lambda each: each[0])
        return next((widths for _, ratios, widths in found if self._is_stated(ratios)), self.least)

    def write(self, model: nn.Module, widths: Widths) -> None:
        """Set the sizes in the configs of `model`, which was extracted at `widths` of `cut`."""
        ratios = next(
            ratios
            for ratios, own in self._settings
            if own.items() <= widths.items() and self._is_stated(ratios)
        )
        for owner, changes in self._changes(ratios).items():
            configs.update(model.get_submodule(owner).config, changes)

    def _widths(self, ratios: Sequence[Fraction]) -> dict[str, int] | None:
        """Of all groups of channels, if they are legal."""
        widths = {}
        for group in self._net.width.variables:
            pairs = zip(self._knobs, ratios, strict=True)
            width = group.width * math.prod(r for knob, r in pairs if group.name in knob.groups)
            if width not in self._legal[group.name]:
                return None
            widths[group.name] = int(width)
        return widths

    def _changes(self, ratios: Sequence[Fraction]) -> dict[str, dict[str, Any]]:
        numbers: dict[str, dict[Field, Any]] = {knob.owner: {} for knob in self._knobs}
        for knob, ratio in zip(self._knobs, ratios, strict=True):
            for field, number in knob.fields.items():
                numbers[knob.owner][field] = numbers[knob.owner].get(field, number) * ratio
        return {
            owner: configs.changes_of(
                self._net.model.get_submodule(owner).config, {f: int(n) for f, n in own.items()}
            )
            for owner, own in numbers.items()
        }

    def _is_stated(self, ratios: Sequence[Fraction]) -> bool:
        """A config may refuse two values together that it takes one at a time."""
        widths = self._net.widest | (self._widths(ratios) or {})
        return all(
            built is not None and all(built[name] == widths[name] for name in self._within(owner))
            for owner, changes in self._changes(ratios).items()
            for built in [self._trials.shapes_as(owner, changes)]
        )

    def _within(self, owner: str) -> set[str]:
        return {name for knob in self._knobs if knob.owner == owner for name in knob.groups}
