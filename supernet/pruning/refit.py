"""After a cut, let each layer give its old outputs from the inputs that it has now."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from supernet.layout import Cut, Reader, Site
from supernet.pruning import Prunable
from supernet.pruning.hooks import Decisions, Enough, Reading, Watch, watchers, watching
from supernet.pruning.importance import Counted, Probe
from supernet.pruning.norm_refit import refit_norms
from supernet.pruning.ranking import MOST_GRAM_ENTRIES
from supernet.pruning.regression import input_dim
from supernet.pruning.sums import Sums
from supernet.pruning.sweep import Sweep
from supernet.pruning.wave import Wave
from supernet.tensors import is_within
from supernet.tracing.blocks import Link


@dataclass
class _Call:
    """Of a reader, in the wide model."""

    module: str
    reader: Reader
    inputs: int
    """That each output has in the narrow model. 0 if its weight cannot be refitted."""
    is_hit: bool
    """It has lost inputs, or lies behind a dropped block."""
    shares_input: bool
    """With the call before it, as a key's projection does with the query's."""
    joins_stream: bool = False


@torch.no_grad()
def refit(
    wide: Prunable,
    narrow: Prunable,
    cut: Cut,
    probes: Sequence[Probe],
    counted: Sequence[Counted],
    passes: int,
) -> None:
    """From the first layer to the last, in about so many waves as `passes`.

    A later wave also makes up for what the earlier ones could not restore, and the layers behind
    a dropped block make up for that.
    """
    gone = wide.depth.dropped(wide.widest)
    dropped = [each.name for each in narrow.depth.dropped(narrow.widest) if each not in gone]
    with wide.resolution.applied(narrow.widest):
        calls = _calls(wide.model, narrow.model, cut, _distinct(probes, counted), dropped)
        with (
            watchers(wide.model, cut.layout) as in_wide,
            watchers(narrow.model, narrow.width.layout) as in_narrow,
        ):
            sides = _Side(wide, in_wide), _Side(narrow, in_narrow)
            waves = _waves(calls, passes)
            for number in range(len(waves)):
                wave = _next_wave(waves, number, calls, cut, *sides, len(probes))
                for batch, probe in enumerate(probes):
                    decisions = Decisions(wide.found.deciding_weights)
                    of_wide = partial(sides[0].run, probe, batch, decisions.noted)
                    of_narrow = partial(sides[1].run, probe, batch, decisions.imposed)
                    wave.add(of_wide, of_narrow, counted[batch])
                wave.solve()
        refit_norms(wide.model, narrow.model, cut, probes, counted)


class _Side:
    """The wide model or the narrow one. Its passes start behind the blocks that are `done`."""

    def __init__(self, net: Prunable, watcher: Callable[[Watch], Any]) -> None:
        self.model, self._watcher = net.model, watcher
        self.sweep, self.done = Sweep(net.model, net.found.links), list[Link]()

    def run(
        self,
        probe: Probe,
        batch: int,
        deciding: Callable[[nn.Module], AbstractContextManager[Any]],
        watch: Watch,
        sums: Sums,
    ) -> None:
        with (
            suppress(Enough),
            self.sweep.resumed(batch, self.done),
            self._watcher(watch),
            sums,
            deciding(self.model),
        ):
            probe.loss(self.model)


def _next_wave(
    waves: Sequence[Sequence[str]],
    number: int,
    calls: Sequence[_Call],
    cut: Cut,
    wide: _Side,
    narrow: _Side,
    batches: int,
) -> Wave:
    """Also tells both sides what is done."""
    names = waves[number]
    # A head runs on each level of a pyramid, so a pass ends only after the last call.
    places = [at for at, each in enumerate(calls) if each.reader.weight in names]
    first, last = places[0], places[-1]
    later = {each.reader for each in calls[last + 1 :]}
    later -= {each.reader for each in calls[: last + 1]}
    if waves[1:]:
        wide.done = wide.sweep.without(list(chain(*waves[number + 1 :])))
    not_behind = narrow.sweep.without({each.module for each in calls[first:]})
    not_before = narrow.sweep.without({each.module for each in calls[:first]})
    # A block without a reader is in both, and may lie behind what changes.
    narrow.done = [each for each in not_behind if each not in not_before]
    # Within a wave, each layer is taken to restore its result, so only earlier ones leave a drift.
    joining = {each.reader.weight for each in calls if each.joins_stream} if number else set()
    steering = next((name for name in reversed(names) if name in joining), None)
    return Wave(wide.model, narrow.model, cut, names, steering, later, batches)


def _distinct(probes: Sequence[Probe], counted: Sequence[Counted]) -> Iterator[Probe]:
    """The first, and each that runs a layer which those before it do not."""
    seen: set[Site] = set()
    for at, (probe, readings) in enumerate(zip(probes, counted, strict=True)):
        sites = {site for site, _ in readings}
        if not (at and sites <= seen):
            yield probe
        seen |= sites


def _calls(
    wide: nn.Module, narrow: nn.Module, cut: Cut, probes: Iterable[Probe], dropped: Collection[str]
) -> list[_Call]:
    calls, sums, passed, before = list[_Call](), Sums(), list[bool](), None
    parameters = {
        name: each
        for name, each in narrow.named_parameters()
        if not any(is_within(name, block) for block in dropped)
    }

    def note(reading: Reading) -> Any:
        nonlocal before
        name, axis, inputs = reading.reader.weight, reading.reader.axis, 0
        weight = parameters.get(name or "")
        if weight is not None and (dim := input_dim(reading, weight)) is not None:
            inputs = weight.shape[1:].numel() if dim else len(weight)
        is_hit = bool(passed) or len(cut.positions[axis]) < len(cut.layout.axes[axis])
        shares_input, before = reading.activation is before, reading.activation
        call = _Call(reading.key[0][0], reading.reader, inputs, is_hit, shares_input)
        calls.append(call)
        result = reading.result()
        # Of two branches that meet in one sum, the later one is followed.
        if inputs and "transpose" not in reading.name:
            sums.follow(result, lambda _: setattr(call, "joins_stream", True))
        return result

    with ExitStack() as hooks:
        for block in map(wide.get_submodule, dropped):
            hooks.enter_context(block.register_forward_hook(lambda *_: passed.append(True)))
        for probe in probes:
            passed.clear()
            with watching(wide, cut.layout, note), sums:
                probe.loss(wide)
    return calls


def _waves(calls: Sequence[_Call], passes: int) -> list[list[str]]:
    """Consecutive layers that are fitted together, as far as their Gram matrices fit in memory."""
    fitted: dict[str, _Call] = {}
    for call in calls:
        # The last layer can make up for what all earlier waves have left.
        is_last = passes > 1 and call is calls[-1] and any(each.is_hit for each in calls)
        if call.reader.weight and call.inputs and (call.is_hit or is_last):
            fitted.setdefault(call.reader.weight, call)
    waves: list[list[str]] = []
    entries = 0
    for name, call in fitted.items():
        entries += call.inputs**2
        is_full = not waves or (len(waves[-1]) >= len(fitted) / passes and not call.shares_input)
        if is_full or entries > MOST_GRAM_ENTRIES:
            waves.append([])
            entries = call.inputs**2
        waves[-1].append(name)
    return waves
