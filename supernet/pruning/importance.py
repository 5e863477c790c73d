"""How much the loss would rise without each channel, given the channels that stay.

Put a gate of 1 on a channel wherever it is read. The squared gradient of one example's loss at
that gate estimates the loss of removing the channel (Theis et al., 2018), in the same unit for
all layers. A trained model has nearly all its gradient on the few examples that it gets wrong, so
each example is scaled to count alike. A refit rebuilds whatever the remaining channels predict, so
a channel counts only for the rest: of two copies, the second is worth nothing. That rest is like
noise, so `by_position` gives each token or pixel a gate of its own. A block has one gate, on all
that it adds to its input.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from operator import length_hint
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from supernet.graph import FIXED
from supernet.layout import Layout, Reader
from supernet.pruning.hooks import Enough, Reading, watching
from supernet.pruning.ranking import UNKNOWN, Correlations, Floats, Ranking
from supernet.pruning.sweep import Sweep
from supernet.recording import Ids
from supernet.routes import routed
from supernet.tensors import Inputs, device_of
from supernet.tracing.blocks import Link
from supernet.tracing.stacks import Block

# Of the mean squared gradient. An example with less has only rounding errors to scale up.
_ROUNDING = 1e-12
# Of probes that do not say how many they are. It only spreads the sampled rows over them.
_USUAL_BATCHES = 8

Counted = dict[Any, torch.Tensor]
"""For each reading of one batch, the positions that reach the loss. Padding does not."""


@dataclass(frozen=True)
class Probe:
    """The loss of any model on one batch of so many examples."""

    loss: Callable[[nn.Module], torch.Tensor]
    examples: int


@dataclass(frozen=True)
class Importance:
    rankings: Iterable[Ranking]
    """Read when first needed. They take long, whatever the number of batches."""
    saliency: Floats
    """By atom number: what each would lose if no other stood in for it."""
    block_losses: Floats
    probes: list[Probe]
    """Those that were read."""
    counted: list[Counted]
    example_weights: list[torch.Tensor]
    """For each batch, what the squares of `per_example` count for."""
    is_flat: bool
    """No channel has any gradient."""

    @property
    def orders(self) -> list[Ids]:
        return [each.order for each in self.ranked]

    @cached_property
    def ranked(self) -> list[Ranking]:
        return list(self.rankings)


def measure_importance(
    model: nn.Module,
    layout: Layout,
    probes: Iterable[Probe],
    blocks: Sequence[Block] = (),
    expected: int = 0,
    links: Sequence[Link] = (),
    by_position: bool = False,
) -> Importance:
    batches = expected or length_hint(probes) or _USUAL_BATCHES
    meter = _Meter(model, layout, blocks, batches, by_position)
    for probe in probes:
        meter.add(probe)
    saliency, of_blocks = meter.saliency.numpy(), meter.block_saliency.numpy().max(axis=0)
    if not np.isfinite(np.r_[saliency[FIXED + 1 :], of_blocks]).all():
        raise FloatingPointError("The gradient of the loss is NaN or infinite.")
    rankings = meter.rankings(Sweep(model, links))
    block_losses = np.where(meter.reached_blocks, of_blocks, UNKNOWN)
    is_flat = not (saliency.any() or of_blocks.any())
    return Importance(
        rankings,
        saliency,
        block_losses,
        meter.probes,
        meter.counted,
        meter.example_weights,
        is_flat,
    )


class _Meter:
    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        blocks: Sequence[Block],
        batches: int,
        by_position: bool,
    ) -> None:
        self._model, self._layout, self._by_position = model, layout, by_position
        self._unstopped, device = False, device_of(model)
        self._blocks, self.reached_blocks = blocks, [False] * len(blocks)
        self.block_saliency = torch.zeros(2, len(blocks), dtype=torch.float64)
        self.probes, self.counted = list[Probe](), list[Counted]()
        self.example_weights = list[torch.Tensor]()
        # Asking for this one gradient runs every hook, and computes none for the weights.
        self._anchor = torch.zeros((), device=device, requires_grad=True)
        self._axes = [torch.tensor(axis, device=device) for axis in layout.axes]
        self.saliency = torch.zeros(len(layout.kept([])), dtype=torch.float64)
        self._correlations = Correlations(model, layout, batches)
        self._waves = self._correlations.waves()
        self._readers: dict[Any, Reader] = {}

    def add(self, probe: Probe) -> None:
        self._measure(probe)
        channels, blocks = (each.cpu().double() ** 2 for each in (self._gates, self._block_gates))
        weights = _equalising(channels.sum(dim=1) if channels.any() else blocks.sum(dim=(0, 1)))
        if self._by_position:
            squares = self._squares.cpu().double()
            self.saliency += _equalising(squares.sum(dim=1)) @ squares
        else:
            self.saliency += weights @ channels
        self.block_saliency += blocks @ weights
        self.example_weights.append(weights)
        self.probes.append(probe)
        self.counted.append(self._counted)

    def rankings(self, sweep: Sweep) -> Iterator[Ranking]:
        """The last wave's correlations came with the gradients. The others follow in a sweep."""
        (*waves, last), saliency = self._waves, self.saliency.numpy()
        ranked = {group: self._correlations.ranking(group, saliency) for group in last}
        for number, wave in enumerate(waves):
            later = self._keys(chain(*waves[number + 1 :]))
            done = sweep.without({module for (module, _), _ in later})
            for batch in range(len(self.probes)):
                with sweep.resumed(batch, done):
                    self._correlate(batch, wave)
            ranked |= {group: self._correlations.ranking(group, saliency) for group in wave}
        yield from (ranked[group] for group in sorted(ranked))

    def _keys(self, groups: Iterable[int]) -> set[Any]:
        """Of the readings of their channels."""
        reads = partial(self._correlations.reads, groups=set(groups))
        return {key for key, reader in self._readers.items() if reads(reader)}

    @torch.no_grad()
    def _correlate(self, batch: int, groups: Sequence[int]) -> None:
        counted = self.counted[batch]
        waiting = self._keys(groups) & counted.keys()

        def note(reading: Reading) -> Any:
            if not waiting:
                raise Enough
            if reading.key in waiting:
                waiting.remove(reading.key)
                activation = reading.activation.movedim(reading.reader.dim, -1)
                with torch.autocast(activation.device.type, enabled=False):
                    self._correlations.add(reading.reader, activation, counted[reading.key], groups)
            return reading.result()

        with suppress(Enough), watching(self._model, self._layout, note):
            self.probes[batch].loss(self._model)

    @torch.enable_grad()
    def _measure(self, probe: Probe) -> None:
        """A model that reads channels behind `detach`, `no_grad` or a checkpoint is overruled."""
        loss = self._gated_loss(probe, self._unstopped)
        if not self._unstopped and self._is_stopped(loss):
            try:
                self._backward(self._gated_loss(probe, unstopped=True))
                self._unstopped = True
                return
            except RuntimeError:
                loss = self._gated_loss(probe, unstopped=False)
        self._backward(loss)

    def _gated_loss(self, probe: Probe, unstopped: bool) -> torch.Tensor:
        self._gates = self._anchor.new_zeros(probe.examples + 1, len(self.saliency))
        self._squares = torch.zeros_like(self._gates)
        self._block_gates = self._anchor.new_zeros(2, len(self._blocks), probe.examples + 1)
        self._counted: Counted = {}
        self._nodes: list[Any] = []
        with watching(self._model, self._layout, self._gated, unstopped), ExitStack() as routes:
            for index, block in enumerate(self._blocks):
                gated = partial(self._gated_block, index)
                routes.enter_context(routed(self._model.get_submodule(block.name), gated))
            return probe.loss(self._model) * probe.examples

    def _is_stopped(self, loss: torch.Tensor) -> bool:
        """Whether the graph of the loss lacks a gate."""
        reached, pending = set(), [loss.grad_fn]
        while pending:
            if (node := pending.pop()) and node not in reached:
                reached.add(node)
                pending += [before for before, _ in node.next_functions]
        return not reached.issuperset(self._nodes)

    def _backward(self, loss: torch.Tensor) -> None:
        if loss.requires_grad:
            torch.autograd.grad(loss, self._anchor, allow_unused=True)
        self._nodes.clear()

    def _gated_block(self, index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        bypass = self._blocks[index].bypass
        given = bypass.input_among(args, kwargs)
        inputs = Inputs(args, kwargs).map(
            lambda each: each + self._anchor if each is given else each
        )
        result = inputs.feed(forward)
        output = result if torch.is_tensor(result) else result[0]

        def note(grad: torch.Tensor) -> None:
            self.reached_blocks[index] = True
            for gates, stand_in in zip(self._block_gates, (before, before * growth), strict=True):
                gates[index] += per_example(grad * (after - stand_in), gates.shape[1] - 1)

        if output.requires_grad:
            before, after = given.detach(), output.detach().clone()
            # A norm behind it hides from the gradient a block that dwarfs its input. Such a norm
            # would scale the bypassed input up, so a second gate judges by that.
            lengths = [each.norm(dim=bypass.dim, keepdim=True) for each in (after, before)]
            growth = torch.where(lengths[1] > 0, lengths[0] / lengths[1], 1).clamp(min=1)
            output.register_hook(note)
        return result

    def _gated(self, reading: Reading) -> Any:
        gated = reading.activation + self._anchor
        self._nodes.append(gated.grad_fn)
        if gated.requires_grad and gated.numel():
            gated.register_hook(partial(self._note, reading.key, reading.reader, gated.detach()))
        return reading.result(gated)

    def _note(self, key: Any, reader: Reader, activation: torch.Tensor, grad: torch.Tensor) -> None:
        activation, grad = activation.movedim(reader.dim, -1), grad.movedim(reader.dim, -1)
        # Tokens may be flattened into the batch. What does not divide so is one example.
        examples = slice(-1, None) if len(activation) % (len(self._gates) - 1) else slice(-1)
        count, atoms = len(self._gates[examples]), self._axes[reader.axis]
        gates = (activation * grad).reshape(count, -1, activation.shape[-1]).to(self._gates.dtype)
        self._gates[examples].index_add_(1, atoms, gates.sum(dim=1))
        if self._by_position:
            self._squares[examples].index_add_(1, atoms, gates.square_().sum(dim=1))

        # An example with no gradient at all is one that the model gets right, and no padding.
        reaches = grad.any(dim=-1).reshape(count, -1)
        counted = (reaches | ~reaches.any(dim=1, keepdim=True)).reshape(grad.shape[:-1])
        self._counted[key], self._readers[key] = counted, reader
        self._correlations.add(reader, activation, counted, self._waves[-1])


def per_example(products: torch.Tensor, examples: int) -> torch.Tensor:
    """Their sums, and one more place for what does not divide into so many."""
    if len(products) % examples:
        return F.pad(products.sum()[None], (examples, 0))
    return F.pad(products.reshape(examples, -1).sum(dim=1), (0, 1))


def _equalising(squares: torch.Tensor) -> torch.Tensor:
    """Each example then has 1 in all. The last place, which all share, gets their mean's weight."""
    totals = torch.cat([squares[:-1], (squares[:-1].mean() + squares[-1] / len(squares))[None]])
    return torch.where(totals > 0, 1 / totals.clamp(min=_ROUNDING * totals.mean()), 1)
