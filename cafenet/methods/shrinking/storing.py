"""What `shrink` keeps in a run folder, besides its checkpoints."""

from typing import Any

from torch import nn

from cafenet.engine.writer import RunWriter
from cafenet.methods.shrinking.result import ShrinkResult
from cafenet.runs import FORMAT
from cafenet.runs.card import input_shape
from cafenet.runs.folder import STAGES, RunFolder
from cafenet.zoo.sources import describe
from search.stages import Stage
from supernet.tensors import Inputs, device_of


def card_of(original: nn.Module, example: Inputs) -> dict[str, Any]:
    """Preprocessing and classes are the user's own, so none are stated."""
    return {
        "format": FORMAT,
        "model": describe(original),
        "input": {"shape": input_shape(example), "mean": None, "std": None},
        "classes": [],
    }


def record_stage(writer: RunWriter, stage: Stage, record: dict[str, Any]) -> None:
    """In place of any that a kill left behind the last checkpoint."""
    earlier = writer.read(RunFolder.stages)[: stage.number - 1]
    writer.write_json(STAGES, {"format": FORMAT, "stages": [*earlier, record]})


def finished_result(writer: RunWriter, original: nn.Module, baseline: bool) -> ShrinkResult | None:
    result = writer.read(RunFolder.result) or {}
    roles = ["searched", "uniform"] if baseline or result.get("uniform") else ["searched"]
    if not all(result.get(role) and writer.has_network(role) for role in roles):
        return None
    networks = {role: writer.load_network(role, original).to(device_of(original)) for role in roles}
    return ShrinkResult(result, {"base": original, **networks})
