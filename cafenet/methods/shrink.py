"""`shrink`: prune a trained model to a budget or within a drop, and measure what comes out."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import nn

from cafenet.engine.hardware import to_contiguous
from cafenet.engine.schedule import Countdown
from cafenet.engine.writer import RunWriter
from cafenet.methods.budgets import timing_log
from cafenet.methods.context import Context
from cafenet.methods.fine_tuning import FineTuner, ToBudget
from cafenet.methods.loop import Record, descend
from cafenet.methods.max_drop import WithinDrop
from cafenet.methods.presets import kept_share, saliency_weights, stage_count
from cafenet.methods.pruning import Pruning, UniformPruning
from cafenet.methods.results import Network, add_result, compare, save_network
from cafenet.methods.safeguards import has_collapsed, has_improved
from cafenet.recipes.schema import OWN_LOADERS
from cafenet.runs.folder import WIDTHS
from cafenet.runs.result import CurvePoint, ResultFile, Scores, read_result
from cafenet.tasks.dry_run import working_copy
from flops.constraints import Constraints
from search.stages import Stage, geometric_stages
from supernet.network import Supernet
from supernet.tensors import device_of, named_tensors

# Of a time limit, for the passes over the calibration batches.
_CUTTING_SHARE = 0.15
_CUTTING_SHARE_WITHOUT_TRAINING = 0.6
_CUTTING_SHARE_WITHIN_A_DROP = 0.3
# Narrow layers run less efficiently, so time falls more slowly than FLOPs.
_TIME_BY_FLOPS = 0.75
# Where max_drop ends a descent is not known before.
_CUTS_WITHIN_A_DROP = 8


@dataclass
class Shrinker:
    context: Context
    keeps_calibration: bool
    """The user has said how many examples to read, so no time limit lowers their number."""

    def run(self) -> tuple[ResultFile, dict[str, Network]]:
        context, task, constraints = self.context, self.context.task, self.context.constraints
        # A baseline gets no more, even where a pause has left more.
        self._seconds = context.deadline and context.deadline.left() / (1 + context.baseline)
        net, metric, facts = self._searched()
        whole = context.net.uniform(1.0)
        networks = {
            "base": self._network(context.sources.model, whole, task.original_metric),
            "searched": self._finished("searched", net, metric),
        }
        collapsed = context.runtime.ranks.from_leader(
            partial(has_collapsed, task, context.net.model, net.model)
        )
        if context.baseline:
            candidate = list(net.widest.values())
            if context.recipe.shrink.max_drop is not None:
                costs = constraints.costs(candidate)
                constraints = constraints.within({name: costs[name] for name in constraints.limits})
            uniform = self._to_budget("uniform", constraints, constraints.load(candidate))[0]
            networks["uniform"] = self._finished("uniform", uniform)

        comparison = compare(context, networks, context.constraints, context.profile)
        ends = [each.measurement(context).model_dump() for each in networks.values()][:2]
        facts["curve"] = _curve([ends[0], *facts.get("curve", []), ends[1]])
        comparison = comparison.changed(collapsed=collapsed, **facts)
        if context.writer:
            context.writer.write_json(WIDTHS, net.widest)
        result = add_result(context, comparison)
        _warn(result)
        return result, networks

    def _searched(self) -> tuple[Supernet, float | None, dict[str, Any]]:
        """The last supernet, its metric if that is known already, and how it was reached."""
        context, settings = self.context, self.context.recipe.shrink
        load = 1.0 if settings.allocation == "uniform" else None
        if settings.max_drop is None:
            net, is_discarded = self._to_budget("shrink", context.constraints, load)
            return net, None, {"training_discarded": is_discarded}
        original = context.task.original_metric or 0.0
        plan = WithinDrop(context, self._tuner, self._metric, original, self._deadline(1))
        share = _CUTTING_SHARE_WITHIN_A_DROP / min(plan.stage_count, _CUTS_WITHIN_A_DROP)
        method = self._pruning(context.constraints, load, share)
        net, records = descend(context.net, method, plan, context.writer)
        net = plan.finish(net, len(records))
        curve = [each | {"val_metric": each["metric"]} for each in records]
        facts = {"stopped_by": plan.stopped_by, "curve": curve, "max_drop": settings.max_drop}
        return net, plan.state.metric, facts

    def _to_budget(
        self, name: str, constraints: Constraints, load: float | None
    ) -> tuple[Supernet, bool]:
        """The network, and whether its training was discarded. `load` asks for uniform widths."""
        context, whole = self.context, self.context.net
        kept = kept_share(whole, constraints)
        count = stage_count(context.recipe.shrink, kept)
        widest = constraints.costs(list(whole.widest.values()))
        stages = geometric_stages(widest, constraints.limits, count)
        share = _CUTTING_SHARE if self._tuner else _CUTTING_SHARE_WITHOUT_TRAINING
        method = self._pruning(constraints, load, share / count)
        plan = ToBudget(name, context, constraints, stages, self._tuner, self._deadline(kept))
        net = descend(whole, method, plan, context.writer if name == "shrink" else None)[0]
        best, decided = plan.finish(net), context.runtime.ranks.from_leader
        is_discarded = best is not net
        if not (self._tuner and count > 1):
            return best, is_discarded
        # The training between the cuts may have done harm too. Only cutting again without it
        # tells, for which a time limit has no room unless there is a sign.
        collapsed = partial(has_collapsed, context.task, whole.model, best.model)
        if is_discarded or not context.deadline or decided(collapsed):
            cut = descend(whole, method, replace(plan, tuner=None), None)[0]
            if not decided(partial(has_improved, context.task, cut.model, best.model)):
                return cut, True
        return best, is_discarded

    def _pruning(self, constraints: Constraints, load: float | None, share: float) -> Pruning:
        """Each cut may read calibration batches for that `share` of a time limit."""
        context, settings = self.context, self.context.recipe.shrink

        def weights(stage: Stage) -> dict[str, float]:
            kept = kept_share(context.net, constraints.within(stage.budget))
            return saliency_weights(settings, kept)

        seconds = share * self._seconds if self._seconds and not self.keeps_calibration else None
        timing = timing_log(context.net, context.example, context.profile, context.runtime.ranks)
        parts = (
            context,
            context.task,
            constraints,
            settings.refit_passes,
            timing,
            weights,
            seconds,
        )
        return Pruning(*parts) if load is None else UniformPruning(*parts, load)

    @cached_property
    def _tuner(self) -> FineTuner | None:
        return FineTuner(self.context) if self.context.recipe.shrink.epochs else None

    def _deadline(self, kept: float) -> Countdown | None:
        """Of the next network. It leaves time to measure one of that share of the cost on `val`."""
        if not (self.context.deadline and self._seconds):
            return None
        seconds = min(self._seconds, self.context.deadline.left())
        in_model, besides = self.context.task.evaluation_seconds
        return Countdown(seconds - in_model * kept**_TIME_BY_FLOPS - besides)

    def _extracted(self, net: Supernet) -> nn.Module:
        """In the original's precision."""
        own, widths = named_tensors(self.context.sources.model), net.widest
        # Before any block is taken out, all tensors still have the original's names.
        network = net.width.extracted(net.model, widths, 0)
        for key, tensor in named_tensors(network).items():
            tensor.data = tensor.data.to(own.get(key, tensor).dtype)
        for dimension in (net.depth, net.resolution):
            network = dimension.extracted(network, widths, 0)
        return to_contiguous(network, self.context.runtime.hardware.device)

    def _metric(self, net: Supernet, network: nn.Module | None = None) -> float:
        network = self._extracted(net) if network is None else network
        with net.resolution.fed(network, net.widest):
            return self.context.runtime.ranks.gathered(self.context.task.evaluate(network))[0]

    def _finished(self, role: str, net: Supernet, metric: float | None = None) -> Network:
        """On the original's device."""
        context, model = self.context, self._extracted(net)
        if context.config_shapes:
            context.config_shapes.write(model, net.widest)
        metric = self._metric(net, model) if metric is None else metric
        if not math.isfinite(metric):
            warnings.warn(f"The metric of the {role} network is {metric}.", stacklevel=4)
        network = self._network(model, net.widest, metric)
        save_network(context, role, network)
        model.to(device_of(context.sources.model))
        return network

    def _network(self, model: nn.Module, widths: dict[str, int], metric: float | None) -> Network:
        """The command also fills the test score; without a test set, that is `val`'s."""
        context, task, score = self.context, self.context.task, metric
        if context.test is not None:
            tested = working_copy(model, context.runtime.hardware.device, widened=False)
            with context.net.resolution.fed(tested, widths):
                score = task.on(val=context.test).evaluate(tested)
        key = "test_accuracy" if task.is_accuracy else "test_metric"
        scores = {key: score} if context.recipe.data != OWN_LOADERS else {}
        return Network(model, widths, [Scores.model_validate({"val_metric": metric, **scores})])


def finished_result(writer: RunWriter, baseline: bool) -> ResultFile | None:
    result = writer.read(read_result)
    roles = ["searched", *["uniform"] * bool(baseline or (result and result.uniform))]
    is_whole = result and all(
        role in result.networks and writer.has_network(role) for role in roles
    )
    return result if is_whole else None


def _curve(points: Sequence[Record]) -> list[CurvePoint]:
    """From the original down, with the last that was measured at each cost."""
    latest = {(each["flops"], each["params"]): each.get("val_metric") for each in points}
    return [
        CurvePoint(flops=flops, params=params, metric=metric)
        for flops, params in sorted(latest, reverse=True)
        if (metric := latest[flops, params]) is not None
    ]


def _warn(result: ResultFile) -> None:
    problems = []
    if result.stopped_by != "budget" and result.searched.widths == result.base.widths:
        is_late = result.stopped_by == "time_limit"
        cause = (
            "The time_limit left no time for a cut"
            if is_late
            else "No smaller model stays within max_drop"
        )
        problems.append(f"{cause}, so the result is the original.")
    else:
        problems += [
            f"The result takes {share:.1%} of its limit on {name}."
            for name, share in result.budget_used.items()
            if share > 1
        ]
    if result.collapsed:
        problems.append(
            "The small model has collapsed: its loss hardly depends on its inputs. Raise the "
            "budget, or train for longer."
        )
    for problem in problems:
        warnings.warn(problem, stacklevel=5)
