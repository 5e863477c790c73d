"""The shapes that a Hugging Face model's config can state, and the best cut among them."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import islice, product
from typing import Any

from torch import nn

from flops.constraints import Constraints
from search.importance_cut import Saliency
from supernet.dimensions import Widths
from supernet.huggingface import configs
from supernet.huggingface.configs import Field
from supernet.huggingface.knobs import ConfigTrials
from supernet.network import Supernet
from supernet.space import SearchSpace
from supernet.tensors import Inputs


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
