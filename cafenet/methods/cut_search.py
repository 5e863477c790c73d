"""Pruning whose greedy cut is only the start: evolution moves bins by what they really lose."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from cafenet.engine.schedule import Countdown
from cafenet.methods.distillation import output_error
from cafenet.methods.loop import Record, narrowed
from cafenet.methods.pruning import Pruning
from cafenet.seeding import seeded
from search.bin_moves import BinMoves, Family, Prices
from search.importance_cut import Saliency
from search.space import Candidate
from search.stages import Stage
from supernet.network import Supernet
from supernet.space import SearchSpace
from supernet.tensors import is_within

# Of a stage's budget.
_FIRST_BIN = 0.04
_ROUNDS = 3
# The calibration batches are dealt into four: to refit on and to score on, first for all
# candidates and then for the finalists, who are scored on batches that have chosen nothing.
_PARTS = 4
_SCREENING, _FINAL = ((0,), (1,)), ((0, 1), (2, 3))
_SCREENINGS_IN_THE_FINAL = 4


@dataclass
class SearchedPruning(Pruning):
    candidates: int = 0
    """In each stage, besides the greedy cut."""
    search_seconds: float | None = None
    """Likewise."""
    _prices: Prices = field(init=False)

    def select(self, net: Supernet, stage: Stage, earlier: Sequence[Record]) -> Record:
        """A stage starts from the prices that the one before it has found."""
        space, found = net.space(self.context.recipe.space.min_ratio), (earlier or [{}])[-1]
        saliency = super().saliency(space, stage)
        self._prices = np.array(found.get("prices", [1.0] * len(net.groups)))
        self._prices = self.context.runtime.ranks.from_leader(
            lambda: self._evolved(net, space, saliency, stage)
        )
        return super().select(net, stage, earlier) | {"prices": self._prices.tolist()}

    def saliency(self, space: SearchSpace, stage: Stage) -> Saliency:
        return _priced(super().saliency(space, stage), self._prices)

    def _evolved(
        self, net: Supernet, space: SearchSpace, saliency: Saliency, stage: Stage
    ) -> Prices:
        aim, progress = self.constraints.within(stage.budget), self.context.runtime.progress
        deadline = Countdown(self.search_seconds or math.inf)
        if len(self.counted) < max(_PARTS, len(self.task.pieces)):
            return self._prices

        def cut(prices: Prices) -> Candidate:
            return self.greedy(space, aim, _priced(saliency, prices))

        moves = BinMoves(cut, aim.load, self._prices, _families(net), _FIRST_BIN, _ROUNDS)
        with progress.task(f"Searching stage {stage.number}", 1 + self.candidates) as advance:
            for number in range(1 + self.candidates):
                started = time.perf_counter()
                if not (asked := moves.ask()):
                    break
                moves.tell([-self._divergence(net, space, asked[0], *_SCREENING)])
                advance(number + 1, "")
                seconds = time.perf_counter() - started
                if deadline.left() < (1 + _SCREENINGS_IN_THE_FINAL) * seconds:
                    break
            if moves.prices is self._prices:
                return self._prices
            greedy, evolved = (
                self._divergence(net, space, cut(each), *_FINAL)
                for each in (self._prices, moves.prices)
            )
        progress.say(f"The greedy cut diverges by {greedy:.3g}, and the evolved by {evolved:.3g}.")
        return moves.prices if evolved < greedy else self._prices

    @torch.no_grad()
    def _divergence(
        self,
        net: Supernet,
        space: SearchSpace,
        candidate: Candidate,
        fitted: Sequence[int],
        held_out: Sequence[int],
    ) -> float:
        """From the original, after a refit. Both sets of batches are given by their parts."""
        task, numbers, total = self.task, range(len(self.counted)), 0.0
        narrow, cut = narrowed(net, {"widths": space.named(candidate)})
        self.refit(net, narrow, cut, [each for each in numbers if each % _PARTS in fitted])
        original, small = task.eval_mode(task.model), task.eval_mode(narrow.model)
        batches = [task.pieces[each] for each in numbers if each % _PARTS in held_out]
        for batch in batches:
            with seeded(0), self.context.runtime.hardware.bf16_matmul():
                loss, result = task.forward(small, batch)
            # Without labels the loss is a divergence. With several outputs, only it weighs them.
            if task.outputs.has_labels and task.outputs.kind != "none":
                with seeded(0), self.context.runtime.hardware.bf16_matmul():
                    targets = task.forward(original, batch).outputs
                loss = output_error(result, targets, loss, batch, task.outputs, 1.0)
            total += float(loss)
        return total / len(batches) if math.isfinite(total) else math.inf


def _priced(saliency: Saliency, prices: Prices) -> Saliency:
    return [losses * price for losses, price in zip(saliency, prices, strict=True)]


def _families(net: Supernet) -> list[Family]:
    """Widths that blocks share, since one of them prices all others; then the other kinds of
    variable; then late and early layers."""
    links = [link.name for link in net.found.links]
    homes = [
        [at for at, link in enumerate(links) if all(is_within(x, link) for x in each.layers)]
        for each in net.groups
    ]
    kinds = np.array([each.dimension for each in net.groups])
    places = np.array([(own[0] + 0.5) / len(links) if len(own) == 1 else np.nan for own in homes])
    families = [
        (kinds == "width") & np.isnan(places),
        kinds == "heads",
        kinds == "depth",
        kinds == "resolution",
        places > 2 / 3,
        places < 1 / 3,
    ]
    return [each for each in families if each.any() and not each.all()]
