"""Refit the norm before a layer that cannot be refitted itself, such as a tied output layer.

A norm across fewer channels divides by another length. Other layers absorb that in their own refit.
"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from supernet.layout import Cut
from supernet.pruning.hooks import Enough, Reading, watching
from supernet.pruning.importance import Counted, Probe

# Each channel has only two unknowns.
_BATCHES = 4

Targets = dict[str, tuple[torch.Tensor, torch.Tensor]]
"""By norm: its old outputs in the channels that stay, and the positions that count."""


@torch.no_grad()
def refit_norms(
    wide: nn.Module,
    narrow: nn.Module,
    cut: Cut,
    probes: Sequence[Probe],
    counted: Sequence[Counted],
) -> None:
    readers = (each for found in cut.layout.readers.values() for each in found if each)
    axes = {each.axis for each in readers if not each.weight}
    norms = [name for name, module in wide.named_modules() if _is_cut(name, module, cut, axes)]
    rows: dict[str, list[torch.Tensor]] = {}

    def compare(name: str, norm: Any, args: Any, result: torch.Tensor) -> None:
        old, positions = targets.pop(name, (None, None))
        if old is not None and old.shape == result.shape:
            # Whether it scales by its weight or by 1 + weight, this is what it has normalised.
            own, norm.weight.data = norm.weight.data, norm.weight + 1
            normalised, norm.weight.data = norm.forward(*args) - result, own
            rows.setdefault(name, []).append(torch.stack([normalised, old - result])[:, positions])
        if not targets:
            raise Enough

    for probe, its_counted in zip(probes[:_BATCHES], counted, strict=False):
        if not (targets := _targets(wide, norms, cut, probe, its_counted) if norms else {}):
            break
        # Later passes need not run the output layer, which may cost as much as all the others.
        norms = list(targets)
        with suppress(Enough), ExitStack() as hooks:
            for name in targets:
                hook = partial(compare, name)
                hooks.enter_context(narrow.get_submodule(name).register_forward_hook(hook))
            probe.loss(narrow)
    for name, own in rows.items():
        _correct(narrow.get_submodule(name), *torch.cat(own, dim=1).float())


def _is_cut(name: str, module: nn.Module, cut: Cut, axes: set[int]) -> bool:
    """Whether it has only a scale and perhaps a shift, and has lost channels that `axes` have."""
    shapes = {key: each.ndim for key, each in module.named_parameters()}
    if shapes not in ({"weight": 1}, {"weight": 1, "bias": 1}) or isinstance(module, nn.PReLU):
        return False
    layout = cut.layout
    return any(
        len(cut.positions[axis]) < len(layout.axes[axis])
        and any(layout.axes[axis][0] in layout.axes[other] for other in axes)
        for _, axis in layout.tensors.get(f"{name}.weight", ())
    )


def _targets(
    wide: nn.Module, norms: Sequence[str], cut: Cut, probe: Probe, counted: Counted
) -> Targets:
    latest: dict[str, Any] = {}
    targets: Targets = {}

    def note(name: str, norm: nn.Module, args: Any, result: torch.Tensor) -> None:
        latest.update(name=name, result=result)

    def read(reading: Reading) -> Any:
        reader, activation = reading.reader, reading.activation
        is_normed = latest and _is_same(latest["result"], activation)
        if is_normed and not reader.weight and reader.dim == -1 and reading.key in counted:
            kept = torch.from_numpy(cut.positions[reader.axis]).to(activation.device)
            if counted[reading.key].shape == activation.shape[:-1]:
                targets[latest["name"]] = activation[..., kept], counted[reading.key]
        if len(targets) == len(norms):
            raise Enough
        return reading.result()

    with suppress(Enough), watching(wide, cut.layout, read), ExitStack() as hooks:
        for name in norms:
            hooks.enter_context(wide.get_submodule(name).register_forward_hook(partial(note, name)))
        probe.loss(wide)
    return targets


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first, second)


def _correct(norm: Any, normalised: torch.Tensor, residuals: torch.Tensor) -> None:
    """Least squares, channel by channel."""
    has_bias = getattr(norm, "bias", None) is not None
    centred = normalised - has_bias * normalised.mean(dim=0)
    slopes = (centred * residuals).sum(dim=0) / (centred.square().sum(dim=0) + 1)
    norm.weight += slopes
    if has_bias:
        norm.bias += (residuals - slopes * normalised).mean(dim=0)
