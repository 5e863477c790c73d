"""The public functions. The command line calls the same functions."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cafenet.engine.optimizer import OptimizerFactory
from cafenet.engine.writer import RunWriter
from cafenet.errors import InputError
from cafenet.exporting.evaluation import measure
from cafenet.exporting.export import Export, Exportable, export_network
from cafenet.exporting.int8 import (
    Int8Data,
    calibration_calls,
    check_quantize,
    export_int8,
    trained_original,
)
from cafenet.files import user_path
from cafenet.methods.context import Context, open_context
from cafenet.methods.further_search import OWN_KEYS
from cafenet.methods.pipeline import Pipeline, open_pipeline
from cafenet.methods.request import Request
from cafenet.methods.shrink import Shrinker, finished_result
from cafenet.methods.sources import own_or_images
from cafenet.recipes.reading import Flat, flatten
from cafenet.recipes.schema import OWN_LOADERS, Target
from cafenet.report.page import draw_report
from cafenet.result import Result
from cafenet.runs.folder import REPORT, RunFolder, default_out
from cafenet.runs.result import ResultFile
from cafenet.tasks.calls import BatchLoss, Metric
from cafenet.tasks.data_file import UserData
from cafenet.tasks.images.loading import DataSource
from cafenet.tasks.metrics import Evaluate
from cafenet.zoo.hugging_face import is_saved_folder, pretrained
from cafenet.zoo.network_files import load_network
from cafenet.zoo.sources import ModelSource, build_model, is_users_code
from cafenet.zoo.weights import PRETRAINED
from supernet.tensors import device_of

PathLike = str | os.PathLike[str]


def shrink(
    model: nn.Module,
    train: Any,
    val: Any,
    *,
    budget: str | float | Sequence[str | float] | None = None,
    max_drop: float | None = None,
    epochs: int | None = None,
    time_limit: float | str | None = None,
    dimensions: Collection[str] | None = None,
    loss: Metric | None = None,
    metric: Any = None,
    batch_loss: BatchLoss | None = None,
    evaluate: Evaluate | None = None,
    optimizer: OptimizerFactory | None = None,
    baseline: bool = False,
    out: PathLike | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Result:
    """Make a trained model cheaper, and measure it before and after.

    A batch `(inputs, labels)` is `model(inputs)`. A mapping is `model(**batch)`, and the loss that
    the model returns is used. A tensor, a tuple of one, or a mapping that gives no loss has no
    labels: the original's outputs are then the target. Any other batch needs `batch_loss`.

    Args:
        model: It is left unchanged, and its weights are the start.
        train: A DataLoader or other re-iterable of batches, or a Dataset. All choices use it.
        val: Like `train`. It gives the metric, which only `max_drop` chooses by.
        budget: Multiply-adds per example ("30M"), a share of the model's ("50%"), or limits by
            name ("flops=50%,params=200k,latency=2ms"). A list gives several sizes, each cut from
            the one before it.
        max_drop: The most that the metric may fall, in its own units. The result is the smallest
            model that stays within it, and goes no lower than `budget` if that is given too.
        epochs: Passes over `train`; 5 by default. With 0, it is read only to choose and to refit.
        time_limit: Seconds, or a duration such as "10m", for the whole call. The training is
            fitted to it, or to `epochs` if that is given and shorter.
        dimensions: Any of "width", "heads", "depth" and "resolution"; by default the first three.
        loss: `loss(outputs, labels)`, a mean over the batch. By default, the cross-entropy.
        metric: `metric(outputs, labels)` of the whole set, or a torchmetrics object. By default,
            the accuracy in percent for classes, and otherwise the negative loss. Without labels,
            the agreement with the original: top-1 in percent for logits, the cosine for features.
        batch_loss: `batch_loss(model, batch)`, a scalar tensor, in place of `loss`.
        evaluate: `evaluate(model, batches)`, a number, in place of `metric`.
        optimizer: A function from parameters to an optimizer. Its rates are the schedule's peak.
        baseline: Also train the uniformly scaled network, as `result.uniform`.
        out: A run folder, in which the same call continues. Without it, nothing is written.
        seed: Decides the order of the batches and all other draws.
        settings: Keys such as {"shrink.lr": 1e-4, "space.freeze": ["stem"]}.
        quiet: Show no progress.

    Raises:
        InputError: Before any training, for anything wrong with the arguments or the folder.
        TrainingDiverged: When the loss stops being finite.
    """
    options = {"budget": budget, "seed": seed, "space.dimensions": dimensions}
    own = {"shrink.epochs": epochs, "shrink.max_drop": max_drop, "shrink.time_limit": time_limit}
    given = _with_options(settings, options | own)
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    for key in given.keys() & {"model", "weights", "data"}:
        raise InputError(f"`shrink` takes your model and your loaders, and no setting {key!r}.")
    if (home := device_of(model)).type not in ("cpu", "meta"):
        given = {"device": str(home)} | given
    data = UserData(train, val, None, loss, metric, batch_loss, evaluate, optimizer)
    request = Request(
        given | {"weights": PRETRAINED, "data": OWN_LOADERS}, "shrink", model, own=data
    )
    return shrunk(request, None if out is None else RunFolder(out), baseline, quiet)


def shrunk(
    request: Request, folder: RunFolder | None, baseline: bool, quiet: bool = False
) -> Result:
    with open_context(request, folder, quiet, baseline=baseline) as context:
        writer, original = context.writer, context.sources.model
        if writer and (record := finished_result(writer, context.baseline)):
            context.runtime.progress.say(f"{writer.path} is finished, so its result is read back.")
            result = _stored_result(context, writer, record, device_of(original))
        else:
            record, networks = Shrinker(
                context, "shrink.calibration_examples" in request.given
            ).run()
            exportable = {
                role: Exportable(each.model, each.card(context), context.calls, original)
                for role, each in networks.items()
            }
            result = Result(record, exportable.__getitem__, _int8_data(context))
        if writer and not writer.has(REPORT):
            draw_report(writer)
    return result


def run(
    recipe: PathLike | None = None,
    *,
    model: ModelSource | None = None,
    data: DataSource | None = None,
    budget: str | float | None = None,
    out: PathLike | None = None,
    seed: int | None = None,
    weights: PathLike | None = None,
    baseline: bool | None = None,
    settings: Mapping[str, Any] | None = None,
    loss: Metric | None = None,
    metric: Any = None,
    batch_loss: BatchLoss | None = None,
    evaluate: Evaluate | None = None,
    dimensions: Collection[str] | None = None,
    quiet: bool = False,
) -> Result:
    """Train a supernet, search its widths, and retrain the winner beside a uniform network.

    The same call continues an interrupted run. The result is also `result.json` as a dict.

    Args:
        recipe: A bundled name or a TOML file. The other arguments override it.
        model: A module, a factory or a name. A module is left unchanged, and without
            `weights` its copy starts from new ones. For a trained model, call `shrink`.
        data: A name, a path, or a pair (train, test) of data sets of images or of loaders.
        budget: Multiply-adds per example ("30M"), a share of the model's ("50%"), or limits by
            name ("flops=50%,params=200k,latency=2ms").
        out: The run folder. By default, one under `runs/`.
        seed: Decides all splits, weights and draws.
        weights: A state dict file, or "pretrained" for the hub's weights or the module's own.
        baseline: False skips the uniform network, and with it half of the retraining.
        settings: Recipe keys, dotted or nested, such as {"retrain.epochs": 20}.
        loss, metric, batch_loss, evaluate: As for `shrink`. A metric also ranks the candidates.
        dimensions: Any of "width", "heads", "depth" and "resolution"; by default the first two.
        quiet: Show no progress.

    Raises:
        InputError: Before any training, for anything wrong with the arguments or the folder.
        TrainingDiverged: When the loss stops being finite.
    """
    options = {"budget": budget, "seed": seed, "weights": weights, "retrain.uniform": baseline}
    overrides = _with_options(settings, options | {"space.dimensions": dimensions})
    request = _request(overrides, model, data, loss, metric, batch_loss, evaluate)
    folder = RunFolder(out or default_out(recipe, data))
    with reported(request.with_recipe(recipe), folder, quiet) as pipeline:
        return _stored_result(pipeline.context, pipeline.writer, pipeline.run())


@contextmanager
def reported(
    request: Request, folder: RunFolder, quiet: bool = False, must_exist: bool = False
) -> Iterator[Pipeline]:
    """A pipeline whose report is drawn at the end, unless it is still current."""
    with open_pipeline(request, folder, quiet, must_exist) as pipeline:
        yield pipeline
        if not pipeline.writer.has(REPORT):
            draw_report(pipeline.writer)


def search(
    run: PathLike,
    *,
    budget: str | float | None = None,
    front: bool = False,
    settings: Mapping[str, Any] | None = None,
    model: ModelSource | None = None,
    data: DataSource | None = None,
    loss: Metric | None = None,
    metric: Any = None,
    batch_loss: BatchLoss | None = None,
    evaluate: Evaluate | None = None,
    quiet: bool = False,
) -> dict[str, dict[str, Any]]:
    """Search a run's stages; or its first supernet again, for another `budget` or the `front`.

    Returns the networks found, by name: their widths, costs and score. `model`, `data` and
    the functions are needed again where the run was given objects of your own.
    """
    given = flatten(settings or {}) | ({} if budget is None else {"budget": budget})
    is_further = front or "budget" in given
    own = {key: given.pop(key) for key in list(given) if is_further and key.startswith(OWN_KEYS)}
    request = _request(given, model, data, loss, metric, batch_loss, evaluate)
    if is_further:
        with reported(request, RunFolder(run), quiet, must_exist=True) as pipeline:
            return pipeline.search_further(Request(own).settings(), front)
    with open_pipeline(request, RunFolder(run), quiet, must_exist=True) as pipeline:
        return {"winner": pipeline.search_stages()}


def retrain(
    run: PathLike,
    *,
    network: str | None = None,
    widths: Mapping[str, int] | PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    model: ModelSource | None = None,
    data: DataSource | None = None,
    loss: Metric | None = None,
    metric: Any = None,
    batch_loss: BatchLoss | None = None,
    evaluate: Evaluate | None = None,
    quiet: bool = False,
) -> Result:
    """Retrain one `network` of a search, or your own `widths`; by default, each budget's winner.

    `widths` is a dict or a widths file. The result is as that of `run`, and its model is the
    one that was named, or else the run's first. The other arguments are as for `search`.
    """
    request = _request(flatten(settings or {}), model, data, loss, metric, batch_loss, evaluate)
    with reported(request, RunFolder(run), quiet, must_exist=True) as pipeline:
        own = Path(widths) if isinstance(widths, str | os.PathLike) else widths
        subnets = pipeline.subnets(network, own)
        about = subnets[0].name if network or own is not None else None
        record = pipeline.retrain(subnets)
        return _stored_result(pipeline.context, pipeline.writer, record, about=about)


def load(
    run: PathLike, model: ModelSource | None = None, *, network: str = "searched"
) -> nn.Module:
    """A stored network of `shrink` or `run`, on the CPU and in eval mode.

    Args:
        run: A run folder, a safetensors export, or a folder that `save_pretrained` wrote.
        model: The original module or its factory, where the class is your own. Left unchanged.
        network: "searched" (the first result), "uniform", a size such as "25%", or a name such
            as "front-3".
    """
    path, folder = user_path(run), RunFolder(run)
    if folder.exists() or not (path.is_file() or is_saved_folder(path)):
        return Exportable.read(folder, network, model).handed_out()
    if network != "searched":
        raise InputError(f"{path} holds one network, so {network!r} would go unused.")
    if path.is_file():
        return Exportable.without_calls(*load_network(path, model), model).handed_out()
    given = model if model is None or isinstance(model, nn.Module) else build_model(model)
    return pretrained(str(path), given)


def export(
    run: PathLike | nn.Module,
    path: PathLike,
    *,
    model: ModelSource | None = None,
    network: str = "searched",
    example: Any = None,
    quantize: str | None = None,
    data: Any = None,
    loss: Metric | None = None,
    metric: Any = None,
    batch_loss: BatchLoss | None = None,
    evaluate: Evaluate | None = None,
) -> Export:
    """Write a stored network to a file, and check that file against PyTorch.

    Args:
        run: The folder of `shrink` or `run`; or a module, such as a result's that you have trained.
        path: Its ending chooses the format: .onnx, .pt2 or .safetensors.
        model: As for `load`.
        network: As for `load`.
        example: Inputs to trace in place of the stored ones: a tensor, a tuple of arguments or a
            dict of keyword arguments. A module that is no result's needs them.
        quantize: "int8" for an ONNX file that is calibrated and measured on `data`. The original
            is measured beside it, if that is the `model` given.
        data: With `quantize`: a pair (train, val), or a name or a path, as `--data`. By default,
            the images of a run that read them itself.
        loss, metric, batch_loss, evaluate: With `quantize`, as for `shrink`.
    """
    path = user_path(path)
    functions = UserData(loss=loss, metric=metric, batch_loss=batch_loss, evaluate=evaluate)
    check_quantize(quantize, [path], data is not None or bool(functions.functions()))
    if not isinstance(run, nn.Module):
        exportable = Exportable.read(folder := RunFolder(run), network, model)
    elif model is not None or network != "searched":
        raise InputError("A module is exported as it is, so `model` and `network` would go unused.")
    else:
        exportable, folder = Exportable.of(run, example), None
    if not quantize:
        return export_network(exportable, path, example)
    if folder and data is None:
        data = folder.images().get("data")
    original = trained_original(folder, exportable) if folder else None
    own = Int8Data.given(data, functions, exportable)
    return export_int8(exportable, original, own, path, example)


def evaluate(
    target: PathLike,
    data: Any = None,
    *,
    model: ModelSource | None = None,
    network: str = "searched",
    loss: Metric | None = None,
    metric: Any = None,
    batch_loss: BatchLoss | None = None,
    evaluate: Evaluate | None = None,
) -> float:
    """The metric of a stored network, or of an exported file in its own runtime.

    Args:
        target: The folder of `shrink` or `run`, or an export.
        data: Batches, as `val` of `shrink`; or a name or a path, as `--data`. By default, the test
            images of a run that read them itself.
        model: As for `load`. Batches without labels are measured against this trained module.
        network: As for `load`.
        loss, metric, batch_loss, evaluate: As for `shrink`.
    """
    given = UserData(val=data, loss=loss, metric=metric, batch_loss=batch_loss, evaluate=evaluate)
    return measure(user_path(target), given, model, network).value


def _request(given: Flat, model: ModelSource | None, data: Any, *functions: Any) -> Request:
    if isinstance(data, str | os.PathLike):
        given, data = given | {"data": os.fspath(data)}, None
    own, images = own_or_images(data, UserData(None, None, None, *functions))
    return Request(given, "run", model, images, own)


def _stored_result(
    context: Context,
    writer: RunWriter,
    record: ResultFile,
    device: torch.device | str = "cpu",
    about: str | None = None,
) -> Result:
    """Read at once, since only the first rank has the folder, and the folder may go."""
    original = context.sources.model
    networks = {"base": Exportable(original, context.card, context.calls, original)}
    source = original if is_users_code(context.card.model) else None
    for name in ("base", *record.network_names):
        if writer.has_network(name):
            network, card = writer.load_network(name, source)
            card = card.model_copy(update={"outputs": context.card.outputs})
            networks[name] = Exportable(network.to(device), card, context.calls, original)
    return Result(record, networks.__getitem__, _int8_data(context), about)


def _int8_data(context: Context) -> Int8Data:
    task, target = context.task, Target(runtime="onnxruntime")
    latency = context.profile.target if context.profile else context.recipe.latency
    if latency.device == "cpu":
        target = target.model_copy(update=latency.model_dump(include={"batch_size", "threads"}))
    calls = calibration_calls(task.calibration, partial(task.inputs, task.model))
    functions = replace(context.sources.own, train=None, test=None, optimizer=None)
    # Unlike the user's own loader, its source keeps no workers alive.
    return Int8Data(calls, replace(functions, val=task.val.source), target)


def _with_options(settings: Mapping[str, Any] | None, options: Flat) -> Flat:
    given = {key: value for key, value in options.items() if value is not None}
    return flatten(settings or {}) | flatten(given)
