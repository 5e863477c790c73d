"""`shrink`: prune a trained model to a budget or within a drop, and measure what comes out."""

import math
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from cafenet.engine.hardware import to_contiguous
from cafenet.engine.writer import RunWriter
from cafenet.methods.context import Context
from cafenet.methods.descent import Descent
from cafenet.methods.generation import Prompts
from cafenet.methods.loop import Record
from cafenet.methods.results import Network, add_result, compare, latencies, save_network
from cafenet.recipes.schema import OWN_LOADERS
from cafenet.runs.folder import WIDTHS
from cafenet.runs.result import MUTE, Comparison, CurvePoint, ResultFile, Scores, read_result
from cafenet.tasks.dry_run import working_copy
from flops.constraints import Constraints
from supernet.dimensions.width import released
from supernet.network import Supernet
from supernet.tensors import aliased, copied, device_of, named_tensors
from supernet.widened import as_stored


class Size(NamedTuple):
    """What a descent has reached for one budget."""

    network: Network
    facts: dict[str, Any]
    """Fields of its comparison that say how it was reached."""


class Shrinker:
    def __init__(self, context: Context, keeps_calibration: bool) -> None:
        started = time.perf_counter()
        self.context, self._prompts = context, Prompts.of(context.task)
        self._descent = Descent(context, keeps_calibration, time.perf_counter() - started)

    def run(self) -> tuple[ResultFile, dict[str, Network]]:
        """And the networks, by the names of their files."""
        context, settings, budgets = self.context, self.context.recipe.shrink, self.context.sizes
        loads = dict.fromkeys(budgets, 1.0) if settings.allocation == "uniform" else {}
        if settings.max_drop is None:
            sizes = self._to_budgets("searched", budgets, loads)
        else:
            reached = self._descent.within_drop(next(iter(loads.values()), None), self._metric)
            sizes = dict.fromkeys(budgets, self._size("searched", *reached))
        roles = {"searched": sizes} | (
            {"uniform": self._baselines(sizes)} if context.baseline else {}
        )
        whole, metric = context.net.uniform(1.0), context.task.original_metric
        networks = {"base": self._network(context.sources.model, whole, metric)} | {
            context.network_name(role, name): size.network
            for role, own in roles.items()
            for name, size in own.items()
        }
        times, comparisons = latencies(context, networks, context.profile), []
        curve = [networks["base"].measurement(context).model_dump()]
        for name, size in sizes.items():
            files = {role: context.network_name(role, name) for role in ("base", *roles)}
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

    def _to_budgets(
        self, role: str, budgets: Mapping[str, Constraints], loads: Mapping[str, float]
    ) -> dict[str, Size]:
        return {
            name: self._size(self.context.network_name(role, name), *reached)
            for name, reached in self._descent.to_budgets(role, budgets, loads)
        }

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

    def _size(self, file: str, net: Supernet, facts: dict[str, Any], metric: float | None) -> Size:
        """Measured, stored, and on the original's device."""
        context, model = self.context, self._extracted(net)
        if context.config_shapes:
            context.config_shapes.write(model, net.widest)
        metric = self._metric(net, model) if metric is None else metric
        if not math.isfinite(metric):
            warnings.warn(f"The metric of the {file} network is {metric}.", stacklevel=4)
        if self._prompts:
            generations, is_mute = self._prompts.compared(model, context.task.drop(metric) < 0)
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
