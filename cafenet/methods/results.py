"""From finished networks to `result.json`, for `run` and `shrink` alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from torch import nn

from cafenet.engine.latency import (
    Profile,
    describe_target,
    prepare,
    resolve_target,
    time_in_turn,
)
from cafenet.methods.budgets import summary_of
from cafenet.methods.context import Context, timing_seconds
from cafenet.methods.presets import predicts_tokens
from cafenet.recipes.schema import Target
from cafenet.runs.card import ModelCard, input_shape
from cafenet.runs.folder import CANDIDATES, METRICS, REPORT, RESULT, RunFolder, search_home
from cafenet.runs.result import Comparison, Measurement, ResultFile, Scores, read_result
from cafenet.zoo.network_files import narrowed_card
from flops.constraints import Constraints
from supernet.tensors import Inputs, named_tensors


@dataclass(frozen=True)
class Network:
    model: nn.Module
    widths: dict[str, int]
    scores: list[Scores]
    """Of each training. The `model` is the first one's."""

    def example(self, context: Context) -> Inputs:
        return context.net.resolution.inputs(context.example, self.widths)

    def card(self, context: Context) -> ModelCard:
        return narrowed_card(context.card, context.net, self.widths, context.example)

    def measurement(self, context: Context) -> Measurement:
        first = self.scores[0] if self.scores else Scores()
        facts: dict[str, Any] = summary_of(context.net, self.widths) | dict(first) | {"phase": None}
        facts["input_shape"] = input_shape(self.example(context))
        return Measurement(**facts, seeds=self.scores if first.phase else None)


def save_network(context: Context, name: str, network: Network) -> None:
    if context.writer:
        context.writer.save_network(name, network.model, network.card(context), context.calls)


def latencies(
    context: Context, networks: Mapping[str, Network], profile: Profile | None
) -> dict[str, float]:
    """In milliseconds. They take turns, so that noise hits all alike."""
    target = _target(context, profile)

    def timed() -> list[float]:
        passes = [
            prepare(each.model, each.example(context), target, context.task.copy)
            for each in networks.values()
        ]
        return time_in_turn(passes, target, timing_seconds(bool(profile)))

    return dict(zip(networks, context.runtime.ranks.from_leader(timed), strict=True))


def _target(context: Context, profile: Profile | None) -> Target:
    is_local = profile and profile.is_of_this_machine()
    return profile.target if profile and is_local else resolve_target(context.recipe.latency)


def compare(
    context: Context,
    timed: Mapping[str, tuple[Network, float]],
    constraints: Constraints,
    profile: Profile | None,
) -> Comparison:
    """Of the networks and their latencies, by role. It says what is used of the limits."""
    recipe, task, groups = context.recipe, context.task, context.net.groups
    local = profile if profile and profile.is_of_this_machine() else None
    networks = {role: network for role, (network, _) in timed.items()}
    times = {role: ms for role, (_, ms) in timed.items()}
    costs = constraints.costs(context.space.ordered(networks["searched"].widths))
    if local:
        costs["latency"] = local.base_ms * times["searched"] / times["base"]
    limits, is_shrunk = constraints.limits if recipe.budget else {}, context.command == "shrink"
    images, is_plain = context.sources.images, {*context.sources.own.functions()} <= {"optimizer"}
    is_plain &= not task.evaluator.is_agreement
    measured = {role: each.measurement(context) for role, each in networks.items()}
    return Comparison(
        base=measured["base"],
        searched=measured["searched"],
        uniform=measured.get("uniform"),
        dimensions={group.name: group.dimension for group in groups},
        blocks={group.name: group.block for group in groups if group.block},
        metric="metric" if task.metric_name == "<lambda>" else task.metric_name,
        is_accuracy=task.is_accuracy,
        is_agreement=task.evaluator.is_agreement,
        is_token_loss=is_plain and predicts_tokens(context.net.model, task),
        higher_is_better=task.higher_is_better,
        has_test_set=context.test is not None or not is_shrunk,
        test_examples=len(images.data.test) if images and context.test is None else None,
        budget=limits,
        budget_used={name: round(costs[name] / limit, 4) for name, limit in limits.items()},
        latency_ms={role: round(ms, 4) for role, ms in times.items()},
        file_bytes={role: _file_bytes(each.model) for role, each in networks.items()},
        timed_in=describe_target(_target(context, profile)),
        predicted_for=describe_target(profile.target) if profile and not local else None,
        preset=recipe.shrink.preset if is_shrunk else None,
    )


def add_result(
    context: Context, comparison: Comparison, others: Sequence[Comparison] = ()
) -> ResultFile:
    """A run's first result stays its own. A network of another name goes under `others`."""
    writer, card = context.writer, context.card.as_json()
    result = writer.read(read_result) if writer else None
    if result and result.name != comparison.name:
        result = result.changed(others=result.others | {comparison.name: comparison})
    else:
        result = ResultFile(
            **dict(comparison), **{key: card[key] for key in ("model", "input", "classes")}
        )
        result = result.changed(others={each.name: each for each in others})
    if writer:
        result = result.changed(stages=writer.read(RunFolder.stages), seconds=writer.read(_seconds))
        # Removed first, so that a kill cannot leave the new result with the old report.
        writer.remove(REPORT)
        writer.write_json(RESULT, result.contents())
    return result


def _file_bytes(network: nn.Module) -> int:
    """Of its weights, which is all but a header of any export."""
    tensors = {id(each): each for each in named_tensors(network).values()}
    return sum(each.numel() * each.element_size() for each in tensors.values())


def _seconds(folder: RunFolder) -> dict[str, float]:
    """Summed from the logs, so that they hold across interruptions."""
    seconds = {"supernet": 0.0, "search": 0.0, "retrain": 0.0}
    homes = [PurePath(), *map(search_home, folder.searches())]
    for log in (PurePath(METRICS), *(home / CANDIDATES for home in homes)):
        for line in folder.lines(log):
            phase = line.get("phase", "search").partition("-")[0]
            seconds[phase if phase in seconds else "retrain"] += line["seconds"]
    return {phase: round(total, 3) for phase, total in seconds.items()}
