"""Add to a result what only `cafenet shrink` knows: names, preprocessing and the test metric."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cafenet.engine.writer import RunWriter
from cafenet.errors import as_input_error
from cafenet.exporting.evaluation import score_on_batches
from cafenet.methods.shrinking.named import Named
from cafenet.runs.card import ModelCard
from cafenet.runs.folder import REPORT, RESULT, RunFolder
from cafenet.runs.tensor_files import load_tensors, save_tensors
from cafenet.tasks.batch import upcast
from cafenet.tasks.loader import Loader
from cafenet.tasks.task import Task
from supernet.tensors import device_of, throwaway


def check_test_set(named: Named, task: Task) -> None:
    """Else a mistake would show after the training. Only `evaluate` knows its own batches."""
    if named.data.test is not None:
        batch = Loader(named.data.test, "test", device_of(task.model)).first
        if named.data.evaluate is None:
            with as_input_error("The model fails on `test`", Exception), torch.no_grad():
                task.caller.result(task.eval_mode(throwaway(task.model)), upcast(batch))


def complete(
    named: Named,
    networks: Mapping[str, nn.Module],
    cards: Mapping[str, ModelCard],
    writer: RunWriter,
) -> dict[str, Any]:
    """Returns the result. Repeating it mends what a kill left half done."""
    before, data, folder = writer.read(RunFolder.result) or {}, named.data, RunFolder(writer.path)
    is_accuracy = before["metric_is_default"] and before["metric"] == "accuracy"
    key = "test_accuracy" if is_accuracy else "test_metric"
    images = named.arguments.reading.get("settings", {})
    stored = before | named.card | {"images": images, "has_test_set": data.test is not None}
    for role, network in networks.items():
        if role != "base":
            known = cards[role].as_json()
            writer.ranks.from_leader(partial(_add_to_card, folder.network_path(role), known))
        if key in before[role]:
            continue
        score = before[role]["val_metric"]
        if data.test is not None:
            score = score_on_batches(network, cards[role], data.tested(), device_of(network)).value
        stored[role] = before[role] | {key: round(score, 4) if is_accuracy else score}
    if stored != before:
        writer.remove(REPORT)
        writer.write_json(RESULT, stored)
    return stored


def _add_to_card(path: Path, known: dict[str, Any]) -> None:
    tensors, card = load_tensors(path)
    if card | known != card:
        save_tensors(path, tensors, card | known)
