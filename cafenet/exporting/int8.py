"""An export in int8: calibrated on `train`, and measured on `val` beside the original."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from cafenet.engine.deployment import teacher_forced, without_labels
from cafenet.engine.latency import Pass, describe_target, session_pass, time_in_turn
from cafenet.engine.quantization import Feed, quantize_faithfully, schemes_for
from cafenet.errors import InputError, as_input_error
from cafenet.exporting.evaluation import Score, images_of, score_on_batches
from cafenet.exporting.export import (
    Draft,
    Export,
    Exportable,
    checked_draft,
    difference,
)
from cafenet.exporting.formats import files_of_export, open_export, replace_card
from cafenet.recipes.schema import Target
from cafenet.report.summary import FileRow
from cafenet.runs.folder import RunFolder
from cafenet.runs.tensor_files import checksum
from cafenet.tasks.batch import Batch, bytes_in
from cafenet.tasks.calls import Caller
from cafenet.tasks.data_file import UserData, is_data_file, read_data_file
from cafenet.tasks.loader import Loader
from cafenet.tasks.outputs import Outputs
from cafenet.zoo.network_files import resized
from supernet.tensors import Inputs

_CALIBRATION_EXAMPLES = 128
_CALIBRATION_BYTES = 1 << 26
_TIMING_SECONDS = 0.5
_MOST_LOST_SHARE = 0.02
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Int8Data:
    calibration: list[Inputs]
    """Copies, so that nothing else of `train` is kept."""
    measuring: UserData
    """`val`, and the user's functions."""
    target: Target = Target(runtime="onnxruntime")  # noqa: RUF009

    @classmethod
    def given(cls, data: Any, functions: UserData, exportable: Exportable) -> "Int8Data":
        """`data` is a pair of loaders, or as `--data`."""
        if isinstance(data, str | os.PathLike) and is_data_file(data):
            own = replace(read_data_file(os.fspath(data)), **functions.functions())
        elif isinstance(data, str | os.PathLike):
            images = images_of(exportable.card, data, _CPU)
            own = replace(functions, train=images[0], val=images[1])
        elif isinstance(data, tuple | list) and len(data) == 2:
            own = replace(functions, train=data[0], val=data[1])
        else:
            raise InputError(
                "int8 needs data to be calibrated and measured on, which no folder, module or "
                "pickled result holds. Give data=(train, val), or --data FILE.py:NAME."
            )
        own.check()
        train, caller = Loader(own.train, "train", _CPU), Caller(None, own.batch_loss)
        with train.borrowed():
            if train.is_one_shot:
                train.hold(_CALIBRATION_EXAMPLES)
            inputs = partial(caller.inputs, exportable.network)
            count = math.ceil(_CALIBRATION_EXAMPLES / max(1, inputs(train.first).batch_size()))
            calls = calibration_calls(train.spread(count, 0), inputs)
        if (val := Loader(own.val, "val", _CPU)).is_one_shot:
            val.hold()
        return cls(calls, replace(own, train=None, val=val.given))


def calibration_calls(batches: Sequence[Batch], inputs: Callable[[Batch], Inputs]) -> list[Inputs]:
    """Of a few from all over the `batches`, as copies on the CPU."""
    first = inputs(batches[0])
    examples, size = len(batches) * first.batch_size(), len(batches) * bytes_in(first)
    stride = max(1, examples // _CALIBRATION_EXAMPLES, math.ceil(size / _CALIBRATION_BYTES))
    calls = (inputs(batches[number]) for number in range(0, len(batches), stride))
    return [call.map(lambda each: each.detach().to(_CPU, copy=True)) for call in calls]


def trained_original(folder: RunFolder, stored: Exportable) -> Exportable | None:
    """The model that the user gave, if it has the weights that the folder's run began with."""
    model, manifest = stored.original, folder.manifest()
    if not (isinstance(model, nn.Module) and manifest["identity"]["command"] == "shrink"):
        return None
    if checksum(model.state_dict()) != manifest["identity"].get("weights"):
        return None
    shape = stored.card.input.model_copy(update={"resized_from": None})
    return replace(stored, network=model, card=stored.card.model_copy(update={"input": shape}))


def check_quantize(quantize: str | None, paths: Sequence[Path], has_data: bool = False) -> None:
    if quantize is None:
        if has_data:
            raise InputError('Only quantize="int8" reads data, so it would go unused.')
    elif quantize != "int8":
        raise InputError(f'quantize can only be "int8", and is {quantize!r}.')
    elif not paths:
        raise InputError("--quantize is for an export. Also give --export FILE.onnx.")
    elif others := [path for path in paths if path.suffix != ".onnx"]:
        raise InputError(f"Only an ONNX file can hold int8, so {others[0]} must end in .onnx.")


def export_int8(
    exportable: Exportable,
    original: Exportable | None,
    data: Int8Data,
    path: Path,
    example: Any = None,
) -> Export:
    """`original` is measured beside it, where its trained weights are at hand."""
    with ExitStack() as stack:
        floats = stack.enter_context(checked_draft(exportable, path, example))
        draft = _quantized(floats, data, path)
        name = "original" if exportable is original else "small"
        drafts = {name: floats, f"{name}, int8": draft}
        try:
            # All that there is to warn of has been said of the small one.
            with warnings.catch_warnings(action="ignore"):
                if original and original is not exportable:
                    own = stack.enter_context(checked_draft(original, path, example))
                    drafts = {
                        "original": own,
                        "original, int8": _quantized(own, data, path),
                    } | drafts
        except InputError as error:
            warnings.warn(f"The original is not measured beside {path}. {error}", stacklevel=3)
        rows = _measured(drafts, data, path, original and original.network)
        export = draft.published(path)
    _warn_of_loss(rows[-2], rows[-1], data.measuring)
    return replace(export, rows=rows, timed_in=describe_target(data.target, with_precision=False))


def _warn_of_loss(before: FileRow, after: FileRow, given: UserData) -> None:
    if before.metric is None or after.metric is None:
        return
    lost = before.metric - after.metric
    if given.metric is not None or given.evaluate:
        lost = abs(lost)  # It may be better when lower.
    if not lost <= _MOST_LOST_SHARE * abs(before.metric):
        warnings.warn(
            f"int8 takes the {after.metric_name} from {before.metric:.4g} to {after.metric:.4g}. "
            "If that is too much to lose, export without `quantize`.",
            stacklevel=5,
        )


@torch.no_grad()
def _quantized(floats: Draft, data: Int8Data, path: Path) -> Draft:
    source, feeds = floats.export.path, list[Feed]()
    (target := source.parent / "int8" / source.name).parent.mkdir()
    with as_input_error(f"Cannot quantise to {path}", Exception):
        runner = open_export(source, None, feeds)[0]
        calls = [teacher_forced(each, floats.card.decoder_tokens) for each in data.calibration]
        for call in without_labels(floats.network, [resized(each, floats.card) for each in calls]):
            # The file may have fixed or limited a size.
            with suppress(Exception):
                call.feed(runner)
        if not feeds:
            raise ValueError(f"no batch of `train` fits its inputs, {floats.export.inputs}.")
        schemes = schemes_for(floats.network, floats.checks[0])
        is_static = quantize_faithfully(source, target, schemes, feeds).is_static
        card = floats.card.model_copy(update={"int8": "static" if is_static else "dynamic"})
        replace_card(target, card)
        runner = open_export(target, None)[0]
        error = max(difference(floats.network, runner, call) for call in floats.checks)
    return replace(floats, card=card, export=replace(floats.export, path=target, error=error))


def _measured(drafts: dict[str, Draft], data: Int8Data, path: Path, original: Any) -> list[FileRow]:
    scores: list[Score | None]
    try:
        scores = [_score(each, data.measuring, original) for each in drafts.values()]
    except InputError as error:
        warnings.warn(f"What int8 costs {path} could not be measured. {error}", stacklevel=4)
        scores = [None] * len(drafts)
    passes = [_one_pass(each, data.target) for each in drafts.values()]
    times = time_in_turn(passes, data.target, _TIMING_SECONDS)
    return [
        FileRow(
            name,
            score and score.value,
            score.name if score else "metric",
            bool(score and score.is_accuracy),
            milliseconds,
            sum(each.stat().st_size for each in files_of_export(draft.export.path)),
        )
        for (name, draft), score, milliseconds in zip(drafts.items(), scores, times, strict=True)
    ]


def _score(draft: Draft, given: UserData, original: Any) -> Score:
    runner, card = open_export(draft.export.path, None)
    outputs = Outputs.from_stored(card.outputs or {})
    returned_loss = (card.signature or {})["kwargs"] and not (given.loss or given.batch_loss)
    if (
        returned_loss
        and outputs.has_labels
        and outputs.kind == "classes"
        and not card.own_functions
    ):
        # The file takes no labels, and so has lost the model's own loss.
        given = replace(given, loss=partial(_cross_entropy, outputs))
    return score_on_batches(runner, card, given, _CPU, original)


def _cross_entropy(outputs: Outputs, result: Any, labels: torch.Tensor) -> torch.Tensor:
    logits, targets = outputs.logits(result), outputs.labels({"labels": labels})
    assert targets is not None
    return F.cross_entropy(logits.movedim(outputs.class_dim or 1, 1), targets)


def _one_pass(draft: Draft, target: Target) -> Pass:
    feeds: list[Feed] = []
    call = draft.checks[0].with_batch_size(target.batch_size)
    call.feed(open_export(draft.export.path, None, feeds)[0])
    return session_pass(draft.export.path, feeds, target)
