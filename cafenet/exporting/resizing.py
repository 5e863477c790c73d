"""Feed a network whose resolution was cut, exactly as its training did."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from supernet.tensors import Inputs
from supernet.tracing.resolutions import Resizing, image_sides


def resizing_for(call: Inputs, card: Mapping[str, Any]) -> Resizing | None:
    """None where the resolution is the original's, or the images have the network's size."""
    before, after = card["input"].get("resized_from"), card["input"]["shape"]
    if not before or image_sides(call) == tuple(after[1:]):
        return None
    scales = card.get("output_scales", [])
    maps = tuple(sides and (Fraction(sides[0]), Fraction(sides[1])) for sides in scales)
    return Resizing(Fraction(after[1], before[1]), maps, card["input"]["sides_multiple_of"])


def resized(call: Inputs, card: Mapping[str, Any]) -> Inputs:
    resizing = resizing_for(call, card)
    return resizing.inputs(call) if resizing else call
