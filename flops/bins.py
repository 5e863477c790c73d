"""The grain in which a group's width changes: its step, and its FLOPs-sensitive bin."""

from collections.abc import Sequence
from math import lcm
from statistics import median

LEAST_BINS = 4
_FINEST_BINS = 16


def aligned_step(width: int, unit: int, align: int, least_align: int = 1) -> int:
    """The least change that is a multiple of `unit` and `align`, which halves in narrow groups.

    It stays at `least_align` or above, unless the whole group is narrower than that.
    """
    least = least_align if lcm(unit, least_align) <= width else 1
    while align // 2 >= least and lcm(unit, align) * LEAST_BINS > width:
        align //= 2
    return lcm(unit, align)


def sensitive_bins(
    sensitivities: Sequence[float], steps: Sequence[int], widths: Sequence[int], bin_size: float
) -> list[int]:
    """Channels per bin, so that a bin costs as much as `bin_size` of the dearest channels.

    A bin is a whole number of steps: at least one, and at most a quarter of the width.
    """
    dearest = max(sensitivities, default=0.0)
    bins = []
    for sensitivity, step, width in zip(sensitivities, steps, widths, strict=True):
        # Layers that run only in training cost nothing at inference.
        wanted = bin_size * dearest / sensitivity if sensitivity else width
        bins.append(step * max(1, min(round(wanted / step), width // (LEAST_BINS * step))))
    return bins


def useful_bin_sizes(
    sensitivities: Sequence[float], steps: Sequence[int], widths: Sequence[int]
) -> tuple[float, float]:
    """The coarsest and finest bin size worth using: beyond them, most groups' bins are clamped."""
    groups = [group for group in zip(sensitivities, steps, widths, strict=True) if group[0]]
    if not groups:
        return 1.0, 1.0
    dearest = max(sensitivities)
    coarsest = median(width / LEAST_BINS * cost / dearest for cost, _, width in groups)
    finest = median(
        max(step, width / _FINEST_BINS) * cost / dearest for cost, step, width in groups
    )
    return float(f"{coarsest:.3g}"), float(f"{min(finest, coarsest / 3):.3g}")
