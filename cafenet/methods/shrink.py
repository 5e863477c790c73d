"""`shrink`: prune a trained model to a budget or within a drop, and measure what comes out."""

import math
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import nn

from cafenet.engine.hardware import to_contiguous
from cafenet.engine.schedule import Countdown
from cafenet.engine.writer import RunWriter
from cafenet.methods.budgets import timing_log
from cafenet.methods.context import Context
from cafenet.methods.cut_search import SearchedPruning
from cafenet.methods.fine_tuning import FineTuner, ToBudget
from cafenet.methods.generation import Prompts
from cafenet.methods.loop import Record, descend
from cafenet.methods.max_drop import WithinDrop
from cafenet.methods.presets import candidate_count, kept_share, saliency_weights, stage_count
from cafenet.methods.pruning import Pruning, UniformPruning
from cafenet.methods.results import Network, add_result, compare, latencies, save_network
from cafenet.methods.safeguards import CHECKING_PASSES, has_collapsed, has_improved, pass_seconds
from cafenet.recipes.schema import OWN_LOADERS
from cafenet.runs.folder import WIDTHS, network_name
from cafenet.runs.result import MUTE, Comparison, CurvePoint, ResultFile, Scores, read_result
from cafenet.tasks.dry_run import working_copy
from flops.constraints import Constraints
from search.stages import Stage, geometric_stages
from supernet.dimensions.width import released
from supernet.network import Supernet
from supernet.tensors import aliased, copied, device_of, named_tensors
from supernet.widened import as_stored

# Of a time limit, for the passes over the calibration batches.
_CUTTING_SHARE = 0.15
_CUTTING_SHARE_WITHOUT_TRAINING = 0.6
_CUTTING_SHARE_WITHIN_A_DROP = 0.3
_SEARCH_BESIDE_CUTTING = 0.5
# Narrow layers run less efficiently, so time falls more slowly than FLOPs.
_TIME_BY_FLOPS = 0.75
# Where max_drop ends a descent is not known before.
_CUTS_WITHIN_A_DROP = 8
# Of the original over a batch. With less time, the larger networks take too much of it.
_PASSES_FOR_A_SCHEDULE_EACH = 150


class Size(NamedTuple):
    """What a descent has reached for one budget."""

    network: Network
    facts: dict[str, Any]
    """Fields of its comparison that say how it was reached."""


@dataclass
class Shrinker:
    context: Context
    keeps_calibration: bool
    """The user has said how many examples to read, so no time limit lowers their number."""

    def run(self) -> tuple[ResultFile, dict[str, Network]]:
        """And the networks, by the names of their files."""
        context, settings, budgets = self.context, self.context.recipe.shrink, self.context.sizes
        started, self._prompts = time.perf_counter(), Prompts.of(context.task)
        self._generating_seconds = time.perf_counter() - started
        # Each network gets no more, even where a pause has left more.
        count = len(budgets) * (1 + context.baseline)
        self._seconds = context.deadline and context.deadline.left() / count
        loads = dict.fromkeys(budgets, 1.0) if settings.allocation == "uniform" else {}
        if settings.max_drop is None:
            sizes = self._to_budgets("searched", budgets, loads)
        else:
            sizes = dict.fromkeys(budgets, self._within_drop(next(iter(loads.values()), None)))
        roles = {"searched": sizes} | (
            {"uniform": self._baselines(sizes)} if context.baseline else {}
        )
        whole, metric = context.net.uniform(1.0), context.task.original_metric
        networks = {"base": self._network(context.sources.model, whole, metric)} | {
            self._file_name(role, name): size.network
            for role, own in roles.items()
            for name, size in own.items()
        }
        times, comparisons = latencies(context, networks, context.profile), []
        curve = [networks["base"].measurement(context).model_dump()]
        for name, size in sizes.items():
            files = {role: self._file_name(role, name) for role in ("base", *roles)}
            timed = {role: (networks[file], times[file]) for role, file in files.items()}
            comparison = compare(context, timed, budgets[name], context.profile)
            curve += [*size.facts.pop("curve", []), comparison.searched.model_dump()]
            comparisons.append(comparison.changed(name=name, size=name or None, **size.facts))
            _warn(comparisons[-1])
        *larger, smallest = comparisons
        if context.writer:
            context.writer.write_json(WIDTHS, smallest.searched.widths)
        first = smallest.changed(name="winner", curve=_curve(curve))
        return add_result(context, first, larger), networks

    def _baselines(self, sizes: Mapping[str, Size]) -> dict[str, Size]:
        """Each uses as much of its budget as the size beside it."""
        budgets, loads = dict(self.context.sizes), {}
        for name, size in sizes.items():
            candidate, own = list(size.network.widths.values()), budgets[name]
            if self.context.recipe.shrink.max_drop is not None:
                budgets[name] = own.within({key: own.costs(candidate)[key] for key in own.limits})
            loads[name] = budgets[name].load(candidate)
        return self._to_budgets("uniform", budgets, loads)

    def _within_drop(self, load: float | None) -> Size:
        context, original = self.context, self.context.task.original_metric or 0.0
        plan = WithinDrop(context, self._tuner, self._metric, original, self._deadline(1))
        share = _CUTTING_SHARE_WITHIN_A_DROP / min(plan.stage_count, _CUTS_WITHIN_A_DROP)
        method = self._pruning(context.constraints, load, share)
        net, records = descend(context.net, method, plan, context.writer)
        net = plan.finish(net, len(records))
        facts = {
            "collapsed": self._has_collapsed(net),
            "stopped_by": plan.stopped_by,
            "curve": [each | {"val_metric": each["metric"]} for each in records],
            "max_drop": context.recipe.shrink.max_drop,
        }
        return self._size("searched", net, facts, plan.state.metric)

    def _to_budgets(
        self, role: str, budgets: Mapping[str, Constraints], loads: Mapping[str, float]
    ) -> dict[str, Size]:
        """Each size is cut from the one before it. Those with `loads` get uniform widths."""
        context, net, sizes, done = self.context, self.context.net, {}, 0
        legs = self._waypoints(role, budgets) | dict(budgets)
        of_a_size = len(budgets) / len(legs)
        share = of_a_size * (_CUTTING_SHARE if self._tuner else _CUTTING_SHARE_WITHOUT_TRAINING)
        for index, (name, constraints) in enumerate(legs.items()):
            stages = self._stages(net, constraints, done, is_one=len(legs) > len(budgets))
            load = loads.get(name, 1.0) if loads else None
            method = self._pruning(constraints, load, share / len(stages))
            tuner = self._tuner and self._tuner.for_size(index, len(legs), constraints)
            deadline = self._deadline(kept_share(context.net, constraints), of_a_size)
            checkpoint = self._checkpoint(role, name)
            plan = ToBudget(checkpoint, context, constraints, stages, tuner, deadline)
            # A single size answers for all of the way down.
            top = context.net if len(budgets) == 1 and name in budgets else net
            net, facts = self._descended(net, top, method, plan, role == "searched")
            if name in budgets:
                sizes[name] = self._size(self._file_name(role, name), net, facts)
            done += len(stages)
        return sizes

    def _stages(
        self, net: Supernet, constraints: Constraints, done: int = 0, is_one: bool = False
    ) -> list[Stage]:
        count = stage_count(self.context.recipe.shrink, kept_share(net, constraints))
        start = constraints.costs(list(net.widest.values()))
        stages = geometric_stages(start, constraints.limits, 1 if is_one else count)
        return [replace(stage, number=done + stage.number) for stage in stages]

    def _waypoints(self, role: str, budgets: Mapping[str, Constraints]) -> dict[str, Constraints]:
        """The earlier stages of a single budget, where each is trained as a size of its own."""
        context, ((name, last), *others) = self.context, budgets.items()
        stages = [] if others or not self._tuner else self._stages(context.net, last)[:-1]
        waypoints = {f"stage {each.number}": last.within(each.budget) for each in stages}
        if not waypoints or (choice := context.recipe.shrink.schedules) == "one":
            return {}
        # A resumed call may be timed otherwise, and goes on as it began.
        for begun, kept in (("stage 1", waypoints), (name, {})):
            if context.writer and context.writer.has_checkpoint(self._checkpoint(role, begun)):
                return kept
        return waypoints if choice == "each" or self._has_ample_time else {}

    @cached_property
    def _has_ample_time(self) -> bool:
        context, ranks = self.context, self.context.runtime.ranks
        if not self._seconds:
            return False
        batches = context.task.batches_per_epoch(ranks.size) or math.inf
        passes = self._seconds / max(self._pass_seconds, 1e-9)
        steps = min(passes, context.recipe.shrink.epochs * batches)
        return ranks.from_leader(lambda: steps > _PASSES_FOR_A_SCHEDULE_EACH)

    def _checkpoint(self, role: str, size: str) -> str:
        file = self._file_name(role, size)
        return {"searched": "shrink", "uniform": "uniform"}.get(file, f"shrink to {file}")

    def _descended(
        self, start: Supernet, top: Supernet, method: Pruning, plan: ToBudget, is_recorded: bool
    ) -> tuple[Supernet, dict[str, Any]]:
        """The network, and what the safeguards say of it. They judge all training since `top`."""
        context = self.context
        net = descend(start, method, plan, context.writer if is_recorded else None)[0]
        best = plan.finish(net)
        collapsed = self._has_collapsed(best)
        # The training between the cuts may have done harm too. Only cutting again without it
        # tells, for which a time limit has no room unless there is a sign.
        stages = plan.stages if top is start else self._stages(top, plan.constraints)
        if plan.tuner and stages[1:] and (best is not net or collapsed or not plan.deadline):
            cut = descend(top, method, replace(plan, tuner=None, stages=stages), None)[0]
            is_better = partial(has_improved, context.task, cut.model, best.model)
            if not context.runtime.ranks.from_leader(is_better):
                best, collapsed = cut, self._has_collapsed(cut)
        return best, {"training_discarded": best is not net, "collapsed": collapsed}

    def _has_collapsed(self, net: Supernet) -> bool:
        task, original = self.context.task, self.context.net.model
        with self.context.runtime.hardware.bf16_matmul():
            return self.context.runtime.ranks.from_leader(
                partial(has_collapsed, task, original, net.model)
            )

    def _file_name(self, role: str, size: str) -> str:
        return network_name(role, None if size == next(reversed(self.context.sizes)) else size)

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
        if load is not None:
            return UniformPruning(*parts, load)
        candidates = candidate_count(settings, kept_share(context.net, constraints))
        if not candidates or settings.max_drop is not None:
            return Pruning(*parts)
        searching = _SEARCH_BESIDE_CUTTING * share * self._seconds if self._seconds else None
        return SearchedPruning(*parts, candidates, searching)

    @cached_property
    def _tuner(self) -> FineTuner | None:
        return FineTuner.of(self.context) if self.context.recipe.shrink.epochs else None

    @cached_property
    def _pass_seconds(self) -> float:
        return pass_seconds(self.context.task)

    def _deadline(self, kept: float, share: float = 1.0) -> Countdown | None:
        """Of the next network. It leaves time to check and measure one that has `kept`."""
        if not (self.context.deadline and self._seconds):
            return None
        in_model, besides = self.context.task.evaluation_seconds
        in_model += CHECKING_PASSES * self._pass_seconds + self._generating_seconds
        seconds = min(share * self._seconds, self.context.deadline.left())
        return Countdown(seconds - in_model * kept**_TIME_BY_FLOPS - besides)

    def _extracted(self, net: Supernet) -> nn.Module:
        """In eval mode, and in the original's precision."""
        own, widths = named_tensors(self.context.sources.model), net.widest
        # Without training, nothing changes a network once it is cut, so it can give its matrices.
        is_own = self.context.task.shares and net is not self.context.net
        network = aliased(net.model, as_stored)
        network = released(network if is_own else copied(network))
        # Before any block is taken out, all tensors still have the original's names.
        for key, tensor in named_tensors(network).items():
            tensor.data = tensor.data.to(own.get(key, tensor).dtype)
        for dimension in (net.depth, net.resolution):
            network = dimension.extracted(network, widths, 0)
        return to_contiguous(network, self.context.runtime.hardware.device).eval()

    def _metric(self, net: Supernet, network: nn.Module | None = None) -> float:
        network = self._extracted(net) if network is None else network
        with net.resolution.fed(network, net.widest):
            return self.context.runtime.ranks.gathered(self.context.task.evaluate(network))[0]

    def _size(
        self, file: str, net: Supernet, facts: dict[str, Any], metric: float | None = None
    ) -> Size:
        """Measured, stored, and on the original's device."""
        context, model = self.context, self._extracted(net)
        if context.config_shapes:
            context.config_shapes.write(model, net.widest)
        metric = self._metric(net, model) if metric is None else metric
        if not math.isfinite(metric):
            warnings.warn(f"The metric of the {file} network is {metric}.", stacklevel=4)
        if self._prompts:
            generations, is_mute = self._prompts.compared(model)
            collapsed = facts["collapsed"] or is_mute
            facts = facts | {"generations": generations, "is_mute": is_mute, "collapsed": collapsed}
        _forget_cached_loss(model, context.sources.model)
        network = self._network(model, net.widest, metric)
        save_network(context, file, network)
        model.to(device_of(context.sources.model))
        return Size(network, facts)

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


def _forget_cached_loss(model: nn.Module, original: nn.Module) -> None:
    """One that the model built at its first use would keep the device and settings of that time."""
    for name, value in (vars(model) | dict(model.named_children())).items():
        is_loss = callable(value) and ("criterion" in name or "loss" in name)
        if is_loss and getattr(original, name, None) is None:
            delattr(model, name)
            if hasattr(original, name):
                setattr(model, name, None)


def finished_result(writer: RunWriter, baseline: bool) -> ResultFile | None:
    result = writer.read(read_result)
    if not result or (baseline and not result.uniform):
        return None
    return result if all(map(writer.has_network, result.network_names)) else None


def _curve(points: Sequence[Record]) -> list[CurvePoint]:
    """From the original down, with the last that was measured at each cost."""
    latest = {(each["flops"], each["params"]): each.get("val_metric") for each in points}
    return [
        CurvePoint(flops=flops, params=params, metric=metric)
        for flops, params in sorted(latest, reverse=True)
        if (metric := latest[flops, params]) is not None
    ]


def _warn(result: Comparison) -> None:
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
    if result.is_mute:
        problems.append(MUTE)
    elif result.collapsed:
        problems.append(
            "The small model has collapsed: its loss hardly depends on its inputs. Raise the "
            "budget, or train for longer."
        )
    for problem in problems:
        warnings.warn(problem, stacklevel=5)
