"""Shrink a checked model, measure what comes out, and store it."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from cafenet.engine.hardware import to_contiguous
from cafenet.engine.latency import Profile, Stopwatch
from cafenet.engine.writer import RunWriter
from cafenet.methods.budgets import summary_of
from cafenet.methods.presets import kept_share, stage_count
from cafenet.methods.results import timed_comparison, with_shapes, write_result
from cafenet.methods.shrinking.clock import Timetable
from cafenet.methods.shrinking.cutting import Chooser, by_importance, uniformly
from cafenet.methods.shrinking.descent import Descent
from cafenet.methods.shrinking.result import ShrinkResult
from cafenet.methods.shrinking.storing import card_of, finished_result, record_stage
from cafenet.methods.shrinking.within_drop import WithinDrop
from cafenet.runs.card import ModelCard
from cafenet.runs.folder import WIDTHS
from cafenet.tasks.batch import upcast
from cafenet.zoo.network_files import narrowed_card
from flops.constraints import Constraints
from search.stages import Stage, geometric_stages
from supernet.dimensions import Widths
from supernet.fit_config import ConfigShapes
from supernet.network import Supernet
from supernet.space import SearchSpace
from supernet.tensors import Inputs, device_of, named_tensors

_SECONDS_PER_TIMING = 1.0


@dataclass(frozen=True)
class Shrinker:
    original: nn.Module
    example: Inputs
    """In the original's own precision."""
    base: dict[str, Any]
    """Its widths, costs and metric."""
    descent: Descent
    profile: Profile | None
    config_shapes: ConfigShapes | None
    timetable: Timetable | None
    baseline: bool

    @property
    def writer(self) -> RunWriter | None:
        return self.descent.writer

    def run(self) -> ShrinkResult:
        descent, writer = self.descent, self.writer
        if writer and (finished := finished_result(writer, self.original, self.baseline)):
            descent.runtime.progress.say(f"{writer.path} is finished, so its result is read back.")
            return finished
        networks, summaries = {"base": self.original}, {"base": self.base}
        net, metric, way = self._searched()
        networks["searched"], summaries["searched"] = self._finished("searched", net, metric)
        candidate = list(net.widest.values())
        constraints, costs = descent.constraints, descent.constraints.costs(candidate)
        if self.baseline:
            if descent.recipe.shrink.max_drop is not None:
                constraints = constraints.within({name: costs[name] for name in constraints.limits})
            space = descent.net.space(descent.recipe.space.min_ratio)
            choose = uniformly(space, constraints, constraints.load(candidate))
            net = self._timed(1).to_budget("uniform", self._stages(constraints), choose)
            networks["uniform"], summaries["uniform"] = self._finished("uniform", net)

        result: dict[str, Any] = card_of(self.original, self.example) | {"uniform": None} | way
        result |= with_shapes(summaries, descent.net, self.example)
        result["curve"] = _curve([self.base, *result["curve"], summaries["searched"]])
        result |= descent.runtime.ranks.from_leader(
            lambda: self._timings(networks, summaries, costs)
        )
        evaluator = descent.task.evaluator
        result |= {"metric": evaluator.name, "metric_is_default": evaluator.is_default}
        if (
            result["stopped_by"] == "budget"
            and (share := result["budget_used"].get("latency", 0)) > 1
        ):
            warnings.warn(f"The result takes {share:.1%} of its limit on latency.", stacklevel=3)
        if (
            result["stopped_by"] != "budget"
            and summaries["searched"]["widths"] == self.base["widths"]
        ):
            cause = (
                "The time_limit left no time for a cut"
                if result["stopped_by"] == "time_limit"
                else "No smaller model stays within max_drop"
            )
            warnings.warn(f"{cause}, so the result is the original.", stacklevel=3)
        if writer:
            writer.write_json(WIDTHS, result["searched"]["widths"])
            write_result(writer, result | {"name": "winner", "widths_from": "stages", "others": {}})
        return ShrinkResult(result, networks)

    def _searched(self) -> tuple[Supernet, float | None, dict[str, Any]]:
        """The last supernet, its metric if that is known already, and how it was reached."""
        descent, choose = self._timed(1 + self.baseline), self._chooser()
        if (max_drop := descent.recipe.shrink.max_drop) is None:
            net = descent.to_budget(
                "shrink", self._stages(descent.constraints), choose, self._record
            )
            return net, None, {"stopped_by": "budget", "curve": []}
        search = WithinDrop(descent, choose, self._metric, self.base["val_metric"])
        net, metric, cause = search.run()
        curve = [each | {"val_metric": each["metric"]} for each in search.records]
        return net, metric, {"stopped_by": cause, "curve": curve, "max_drop": max_drop}

    def _timed(self, networks_left: int) -> Descent:
        clock = self.timetable.clock(networks_left) if self.timetable else None
        return replace(self.descent, clock=clock)

    def _stages(self, constraints: Constraints) -> list[Stage]:
        net = self.descent.net
        count = stage_count(self.descent.recipe.shrink, kept_share(net, constraints))
        widest = constraints.costs(list(net.widest.values()))
        return geometric_stages(widest, constraints.limits, count)

    def _chooser(self) -> Chooser:
        if (recipe := self.descent.recipe).shrink.allocation == "uniform":
            return uniformly(
                self.descent.net.space(recipe.space.min_ratio), self.descent.constraints, 1
            )
        allocate = self.config_shapes.cut if self.config_shapes else SearchSpace.cut
        timing: Callable[[Widths], float] | None = None
        if (profile := self.profile) and profile.is_of_this_machine():
            stopwatch = Stopwatch(self.descent.net, upcast(self.example), profile.target)

            def timing(widths: Widths) -> float:
                return stopwatch.share(widths, _SECONDS_PER_TIMING) * profile.base_ms

        may_stop = self.descent.recipe.shrink.max_drop is not None
        return by_importance(allocate, self.descent.constraints, timing, may_stop)

    def _record(self, stage: Stage, widths: Widths) -> None:
        if self.writer:
            costs = self.descent.constraints.costs(self.descent.net.space().ordered(widths))
            record_stage(self.writer, stage, {"budget": stage.budget, "widths": widths, **costs})

    def _extracted(self, net: Supernet) -> nn.Module:
        """In the original's precision."""
        own, widths = named_tensors(self.original), net.widest
        # Before any block is taken out, all tensors still have the original's names.
        network = net.width.extracted(net.model, widths, 0)
        for key, tensor in named_tensors(network).items():
            tensor.data = tensor.data.to(own.get(key, tensor).dtype)
        for dimension in (net.depth, net.resolution):
            network = dimension.extracted(network, widths, 0)
        return to_contiguous(network, self.descent.runtime.hardware.device)

    def _metric(self, net: Supernet, network: nn.Module | None = None) -> float:
        network = self._extracted(net) if network is None else network
        with net.resolution.fed(network, net.widest):
            return self.descent.runtime.ranks.gathered(self.descent.task.evaluate(network))[0]

    def _finished(
        self, role: str, net: Supernet, metric: float | None = None
    ) -> tuple[nn.Module, dict[str, Any]]:
        """The network, on the original's device, and its summary."""
        network, widths = self._extracted(net), net.widest
        if self.config_shapes:
            self.config_shapes.write(network, widths)
        metric = self._metric(net, network) if metric is None else metric
        if not math.isfinite(metric):
            warnings.warn(f"The metric of the {role} network is {metric}.", stacklevel=4)
        if self.writer:
            card = ModelCard(**card_of(self.original, self.example))
            card = narrowed_card(card, net, widths, self.example)
            self.writer.save_network(role, network, card, [self.example])
        summary = summary_of(self.descent.net, widths) | {"val_metric": metric}
        return network.to(device_of(self.original)), summary

    def _timings(
        self, networks: dict[str, nn.Module], summaries: dict[str, Any], costs: dict[str, float]
    ) -> dict[str, Any]:
        descent, resized = self.descent, partial(self.descent.net.resolution.inputs, self.example)
        examples = {role: resized(summaries[role]["widths"]) for role in networks}
        limits = {} if descent.recipe.budget is None else descent.constraints.limits
        return timed_comparison(
            networks, examples, descent.recipe.latency, self.profile, costs, limits
        )


def _curve(points: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """From the original down, with the last that was measured at each cost."""
    latest = {(each["flops"], each["params"]): each["val_metric"] for each in points}
    return [
        {"flops": flops, "params": params, "metric": metric}
        for (flops, params), metric in sorted(
            latest.items(), key=lambda item: item[0], reverse=True
        )
        if metric is not None
    ]
