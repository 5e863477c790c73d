"""The parts of `result.json` that `run` and `shrink` have in common."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from torch import nn

from cafenet.engine.latency import Profile, describe_target, prepare, resolve_target, time_in_turn
from cafenet.engine.writer import RunWriter
from cafenet.recipes.schema import Target
from cafenet.runs.card import input_shape
from cafenet.runs.folder import CANDIDATES, METRICS, REPORT, RESULT, RunFolder, search_home
from supernet.network import Supernet
from supernet.tensors import Inputs, named_tensors

_TIMING_SECONDS = 0.5


def with_shapes(summaries: Mapping[str, Any], net: Supernet, example: Inputs) -> dict[str, Any]:
    """The `summaries`, by role, with the input that each wants; and what their widths mean."""
    shaped = {
        role: own | {"input_shape": input_shape(net.resolution.inputs(example, own["widths"]))}
        for role, own in summaries.items()
    }
    blocks = {group.name: group.block for group in net.groups if group.block}
    dimensions = {group.name: group.dimension for group in net.groups}
    return shaped | {"dimensions": dimensions, "blocks": blocks}


def timing_seconds(has_latency_budget: bool) -> float:
    return _TIMING_SECONDS * (6 if has_latency_budget else 1)


def timed_comparison(
    networks: Mapping[str, nn.Module],
    examples: Mapping[str, Inputs],
    asked: Target,
    profile: Profile | None,
    costs: dict[str, float],
    limits: dict[str, float],
) -> dict[str, Any]:
    """Times `networks`, by role, and says what the `costs` of the searched one use of `limits`."""
    local = profile if profile and profile.is_of_this_machine() else None
    target = local.target if local else resolve_target(asked)
    passes = [prepare(network, examples[role], target) for role, network in networks.items()]
    measured = time_in_turn(passes, target, timing_seconds(bool(profile)))
    times = dict(zip(networks, measured, strict=True))
    if local:
        costs = costs | {"latency": local.base_ms * times["searched"] / times["base"]}
    return {
        "budget": limits,
        "budget_used": {name: round(costs[name] / limit, 4) for name, limit in limits.items()},
        "latency_ms": {role: round(ms, 4) for role, ms in times.items()},
        "file_bytes": {role: _file_bytes(network) for role, network in networks.items()},
        "timed_in": describe_target(target),
        "predicted_for": describe_target(profile.target) if profile and not local else None,
    }


def _file_bytes(network: nn.Module) -> int:
    """Of its weights, which is all but a header of any export."""
    tensors = {id(each): each for each in named_tensors(network).values()}
    return sum(each.numel() * each.element_size() for each in tensors.values())


def write_result(writer: RunWriter, result: dict[str, Any]) -> dict[str, Any]:
    result = result | {"stages": writer.read(RunFolder.stages), "seconds": writer.read(_seconds)}
    # Removed first, so that a kill cannot leave the new result with the old report.
    writer.remove(REPORT)
    writer.write_json(RESULT, result)
    return result


def _seconds(folder: RunFolder) -> dict[str, float]:
    """Summed from the logs, so that they hold across interruptions."""
    seconds = {"supernet": 0.0, "search": 0.0, "retrain": 0.0}
    homes = [PurePath(), *map(search_home, folder.searches())]
    for log in (PurePath(METRICS), *(home / CANDIDATES for home in homes)):
        for line in folder.lines(log):
            phase = line.get("phase", "search").partition("-")[0]
            seconds[phase if phase in seconds else "retrain"] += line["seconds"]
    return {phase: round(total, 3) for phase, total in seconds.items()}
